"""Optimizers of what training leaves in a model: dropout and batch statistics."""
