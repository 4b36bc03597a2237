"""TensorFlow reads its settings once, so `support` must set them before any test file imports it.

Otherwise newer CPUs get oneDNN, whose kernels answer differently and abort on some of the inputs that the tests try.
"""

import pytest
import support  # noqa: F401


@pytest.fixture
def eight_bits_win(monkeypatch):
    """Both models are still timed, but 8 bits win whatever the processor and its load. test_layer_search.py has the race."""

    def speed(original, candidate):
        assert original.seconds() > 0 and candidate.seconds() > 0
        return 2.0

    monkeypatch.setattr("optihost.verification.quantizing.search._speed", speed)
