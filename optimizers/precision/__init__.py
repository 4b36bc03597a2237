"""Optimizers that change the type in which a model computes."""
