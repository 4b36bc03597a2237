"""Moving a frozen model's large constants into its checkpoint, as variables that only the loader writes.

TensorFlow copies a graph many times while it loads and optimizes it, and never copies a variable.
"""

from optihost.models.weights.moving import large_constants, move_to_checkpoint

__all__ = ["large_constants", "move_to_checkpoint"]
