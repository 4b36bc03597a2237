"""Loops over sequences: LSTMs, GRUs and the like."""
