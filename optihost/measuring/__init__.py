"""Measuring a model as it runs, and choosing rewrites by those measurements."""
