"""The graph as optimizers see it: handles on the store, and the one editor that changes it."""
