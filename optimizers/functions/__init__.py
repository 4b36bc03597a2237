"""Optimizers of the function library and of calls."""
