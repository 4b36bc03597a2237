"""How two outputs are compared, and the record of all comparisons."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from optihost.errors import OptihostError, printable
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.pipeline.reporting.figures import plain

FORMAT_VERSION = 1
TOLERANCES = {
    DType.float64: 1e-9,
    DType.complex128: 1e-9,
    DType.float32: 1e-4,
    DType.complex64: 1e-4,
    DType.float16: 1e-2,
    DType.bfloat16: 5e-2,
}
_SHOWN_OUTPUTS = 40


@dataclass(frozen=True, kw_only=True)
class OutputCheck:
    name: str
    status: Literal["passed", "failed", "unchecked"]
    error: float | None = None
    """For floats, the largest difference over the output's scale. For others, the share of elements that differ."""
    tolerance: float | None = None
    detail: str = ""
    """What is wrong, or why it was not checked."""
    where: str = ""
    """The signature and the loader, if the model has any."""

    def line(self) -> str:
        allowed = "no limit" if self.tolerance == np.inf else f"allowed {self.tolerance or 0:.2g}"
        parts = [f"error {self.error:.2g} ({allowed})"] if self.error is not None else []
        place = f" [{self.where}]" if self.where else ""
        status = "FAILED" if self.status == "failed" else self.status
        return printable(f"  {status:9} {self.name}{place}: {'; '.join(filter(None, [*parts, self.detail]))}")


@dataclass(frozen=True, kw_only=True)
class Latency:
    """The median seconds of one call, with TensorFlow's own optimization off."""

    where: str
    before: float
    after: float

    def line(self) -> str:
        place = f" [{self.where}]" if self.where else ""
        return printable(f"  latency{place}: {self.before * 1e3:.3g} ms before, {self.after * 1e3:.3g} ms after")


@dataclass(kw_only=True)
class Verification:
    """The outcome of comparing two models."""

    outputs: list[OutputCheck] = field(default_factory=list)
    """A record for each output, with its `name`, `status`, measured `error` and `tolerance`.

    Its `detail` says what is wrong or why it was not checked, and `where` names the signature and the loader.
    """
    latencies: list[Latency] = field(default_factory=list)
    """A record for each `where`, with the median seconds of a call `before` and `after`."""
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[OutputCheck]:
        """The records of the outputs that failed."""
        return [output for output in self.outputs if output.status == "failed"]

    @property
    def checked(self) -> bool:
        """Whether the values of any output were compared."""
        return any(output.status != "unchecked" for output in self.outputs)

    @property
    def status(self) -> Literal["passed", "failed", "unchecked"]:
        """The verdict: "passed", "failed", or "unchecked" if no output could be compared."""
        return "failed" if self.failures else "passed" if self.checked else "unchecked"

    def _extend(self, other: "Verification") -> None:
        self.outputs += other.outputs
        self.latencies += other.latencies
        self.notes += other.notes

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, as a report holds it."""
        return {"status": self.status, **plain(self), "notes": list(dict.fromkeys(self.notes))}

    def to_json(self) -> str:
        return json.dumps({"format": "optihost-verification", "version": FORMAT_VERSION, **self.to_dict()}, indent=1)

    def lines(self) -> list[str]:
        """A verdict, then a line for each output, latency and note."""
        statuses = [output.status for output in self.outputs]
        counts = ", ".join(f"{statuses.count(s)} {s}" for s in ("failed", "passed", "unchecked") if s in statuses)
        verdict = {"failed": "verification failed", "passed": "verified", "unchecked": "nothing was verified"}[
            self.status
        ]
        shown = self.outputs
        if len(shown) > _SHOWN_OUTPUTS:
            shown = sorted(shown, key=lambda o: (o.status != "failed", o.status == "passed", -(o.error or 0)))
        return [
            f"{verdict}: {counts or 'the model has no outputs'}",
            *(output.line() for output in shown[:_SHOWN_OUTPUTS]),
            *([f"  and {len(shown) - _SHOWN_OUTPUTS:,} more"] if len(shown) > _SHOWN_OUTPUTS else []),
            *(latency.line() for latency in self.latencies),
            *(f"  {printable(note)}" for note in dict.fromkeys(self.notes)),
        ]


class VerificationError(OptihostError):
    """Two models differ, or nothing of them could be compared. `verification` has each output's result."""

    def __init__(self, verification: Verification) -> None:
        super().__init__(verification)
        self.verification = verification

    def __str__(self) -> str:
        return "\n".join(self.verification.lines())


def is_inexact(array: Array) -> bool:
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def describe(array: Array) -> str:
    return f"{DType.of(array.dtype)}{list(array.shape)}"


def difference(
    expected: Array, actual: Array, tolerance: float, scale: Array | None = None, noise: Array | None = None
) -> tuple[float | None, str]:
    """The error, and what is wrong if anything is. There is no error if types, shapes, NaN or infinity disagree.

    `scale` is what each element's difference is a share of, by default the largest expected magnitude.
    `noise` is the part of each element's difference that does not count.
    """
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return None, f"it is {describe(actual)}, not {describe(expected)}"
    if not expected.size:
        return 0.0, ""
    if noise is not None:
        actual = np.where(np.isinf(noise), expected, actual)
    if not is_inexact(expected):
        unequal = np.asarray(expected != actual)
        share = float(unequal.mean())
        counted = f"{int(unequal.sum()):,} of {unequal.size:,} elements differ, and "
        return share, counted + _element(expected, actual, unequal) if share > tolerance else ""
    want, got = _components(expected), _components(actual)
    finite = np.isfinite(want)
    misplaced = np.where(finite, ~np.isfinite(got), (want != got) & ~(np.isnan(want) & np.isnan(got)))
    if misplaced.any():
        return None, _element(expected, actual, np.asarray(misplaced.any(axis=0)))
    want, got = np.where(finite, want, 0), np.where(finite, got, 0)
    with np.errstate(over="ignore"):
        gaps = np.abs(want - got).max(axis=0)
        if noise is not None:
            gaps = np.maximum(gaps - noise, 0)
        gaps = gaps / ((np.abs(want).max() or 1.0) if scale is None else scale)
    error = float(gaps.max())
    return error, _element(expected, actual, gaps) if error > tolerance else ""


def _components(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.stack([array.real, array.imag] if array.dtype.kind == "c" else [array]).astype(np.float64)


def _element(expected: Array, actual: Array, badness: Array) -> str:
    index = tuple(map(int, np.unravel_index(np.argmax(badness), expected.shape)))
    which = f"element {list(index)}" if index else "it"
    return f"{which} is {actual[index]!s:.60}, not {expected[index]!s:.60}"
