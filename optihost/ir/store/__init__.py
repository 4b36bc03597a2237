"""A graph's bytes and the flat index over them: reading, keeping in order, and writing."""
