"""Showing what optimizers did: differences between graphs, dumps, and the HTML page."""
