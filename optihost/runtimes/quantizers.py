"""What a format's own quantizer gives to the search for the layers that compute in 8 bits.

A `Converter` names a function `quantizers(request, float_file, samples)`. It is called in the converters' worker, once the
float file has been verified, with the request that the file was made from and the samples to calibrate on. It returns a
`Quantizer` for each way to quantize that is worth a try. What they all need, such as ranges, should be computed once.
The folder of the float file is theirs to write in.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from optihost.runtimes import Arrays


class Sample(NamedTuple):
    """One call of the float file, as `Program.run` takes it."""

    signature: str | None
    values: Arrays


class Quantizer(Protocol):
    name: str
    """The way in which it quantizes, for the summary, such as "calibrated ranges"."""
    layers: Mapping[str, float]
    """Those that can be in 8 bits or in float, in the order in which they run, each with its rough work (or with 1)."""
    unsuited: Mapping[str, str]
    """Other layers that always stay in float, each with the reason."""

    def write(self, chosen: Collection[str], path: Path) -> None:
        """Write the file in which only these layers, at least one, are in 8 bits. It is called up to a dozen times."""
