"""Optimizers that compute constants and sizes ahead of time."""
