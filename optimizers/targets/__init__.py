"""Optimizers that write the forms that one reader needs."""
