"""TensorFlow reads its settings once, so `support` must set them before any test file imports it.

Otherwise newer CPUs get oneDNN, whose kernels answer differently and abort on some of the inputs that the tests try.
"""

import support  # noqa: F401
