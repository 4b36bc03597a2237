"""What a server needs of a SavedModel, and its exporter has left out."""
