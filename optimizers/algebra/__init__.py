"""Optimizers that apply the identities of arithmetic and logic."""
