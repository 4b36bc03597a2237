"""Optimizers of what training leaves in a model: dropout, batch statistics and updates of frozen variables."""
