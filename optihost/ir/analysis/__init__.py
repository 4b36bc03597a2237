"""What can be worked out about a graph without running it."""
