"""Optimizers of convolutions and matrix products."""
