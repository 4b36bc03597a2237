"""Large models are joined by several threads, whose shares begin and end inside pieces."""

import numpy as np
import pytest

from optihost.io.formats.joining import join


@pytest.mark.parametrize(
    "sizes", [[], [5, 0, 7], [9 << 20], [0, 3, 5 << 20, 0, 0, 40_000, 1, 4 << 20, 0], [999] * 9001]
)
def test_join_gives_what_bytes_join_does(sizes):
    random = np.random.default_rng(0)
    pieces = [(bytes, memoryview)[index % 2](random.bytes(size)) for index, size in enumerate(sizes)]
    joined = join(pieces)
    assert type(joined) is bytes
    assert joined == b"".join(pieces)
