"""The attributes that have XLA compile a node or a function."""

XLA_MARKS = ("_XlaMustCompile", "_XlaCompile", "jit_compile")
WITHOUT_XLA_MARKS = dict.fromkeys((*XLA_MARKS, "_noinline"))
"""As the `attrs` of an update, this removes them, and the `_noinline` that tf.function adds beside them."""
