"""Optimizers of the ops that only move data: concats, slices and transposes."""
