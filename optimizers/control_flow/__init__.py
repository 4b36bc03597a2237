"""Optimizers of branches and loops."""
