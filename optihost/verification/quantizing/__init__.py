"""Choosing the layers that compute in 8 bits: one search, for TensorFlow and for each converter's own quantizer."""
