"""Many small chains of ops, one for each feature of a model."""
