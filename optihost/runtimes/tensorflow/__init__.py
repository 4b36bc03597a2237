"""Running a GraphDef, a meta graph or a SavedModel in TensorFlow."""
