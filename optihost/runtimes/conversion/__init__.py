"""From Keras files, and to ONNX and TFLite. The formats' own libraries do the work, in a worker process."""
