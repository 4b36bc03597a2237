"""The graph in memory: its store, the handles and the editor over it, and what can be worked out about it."""
