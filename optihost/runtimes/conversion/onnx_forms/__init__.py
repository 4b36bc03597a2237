"""The forms that ONNX Runtime is fast on, and that tf2onnx does not write. These modules are imported only in the worker.

They change the converter's own copy of the graph. The file is verified against the graph as it was before.
"""
