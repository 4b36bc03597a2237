"""Mutated inputs for every parser that optihost has of its own. run.py is the long form."""
