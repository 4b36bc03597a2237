"""Seeded models from real exporters, which are optimized in every way and then run as a server would run them.

`plans.py` says how to add a motif, and `judge.py` what counts as a finding.
"""
