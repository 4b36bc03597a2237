"""The inputs that the user gives: arrays, the requests that a server was sent, or the records of a TFRecord file."""

import contextlib
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import records, wire
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.tensors import Array
from optihost.io.locations import localize
from optihost.runtimes import Arrays, as_array
from optihost.runtimes.tensorflow import runtime
from optihost.verification.inputs import serving_requests
from optihost.verification.inputs.drawing import Spec

LENGTHS = ".lengths"
"""In an .npz file, the suffix of the array that says how long each string of another is. NumPy drops final NULs."""

KeyFinder: TypeAlias = Callable[[str], str | None]
_RECORDS_IN_A_BATCH = 32
_UNNAMED = re.compile(r"arr_\d+")


class Named:
    """Arrays, by signature key, node or tensor. One with no name (arr_0, for NumPy) goes to the input that it fits."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = dict(arrays)
        self.names = [name for name in arrays if not _UNNAMED.fullmatch(name)]

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def of_signature(self, signature: str | None) -> "Named":
        return self

    def keys(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> list[str]:
        """The inputs that it has values for."""
        return list(self._by_key(specs, key_for))

    def misfit(self) -> str | None:
        """What to say if it has values for no input, unless its names say that already."""
        unnamed = [as_array(array) for name, array in self._arrays.items() if name not in self.names]
        listed = ", ".join(
            f"{'string' if each.dtype.kind in 'OSU' else each.dtype}{list(each.shape)}" for each in unnamed
        )
        return f"the supplied values have no name, and as {listed} they fit no input" if unnamed else None

    def _by_key(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> dict[str, Any]:
        found = {key: each for name, each in self._arrays.items() if (key := key_for(name))}
        left = {name: each for name, each in self._arrays.items() if name not in self.names and not key_for(name)}
        while left:
            free = [spec for key, spec in specs.items() if key not in found]
            fitting = {name: _best_fits(free, as_array(each)) for name, each in left.items()}
            name = min(fitting, key=lambda name: len(fitting[name]))
            if not fitting[name]:
                return {}
            if len(fitting[name]) > 1:
                raise InputError(
                    f"a supplied value has no name, and fits each of the inputs {', '.join(fitting[name])}. "
                    'Name it, as in numpy.savez(path, NAME=array) or {"inputs": {"NAME": [...]}}.'
                )
            found[fitting[name][0]] = left.pop(name)
        return found

    def batches(self, specs: Mapping[str, Spec], key_for: KeyFinder, rows: int | None = None) -> Iterator[Arrays]:
        """The arrays in parts that the model takes. If it takes any number of rows, a part has `rows`, or all."""
        arrays = {key: _typed(specs[key], each) for key, each in self._by_key(specs, key_for).items()}
        steps = {key: _rows_per_part(specs[key], array, rows) for key, array in arrays.items()}
        counts = {-(-len(arrays[key]) // max(step, 1)) for key, step in steps.items() if step is not None}
        if len(counts) != 1:  # they are not rows that belong together
            counts, steps = {1}, dict.fromkeys(steps)
        for index in range(counts.pop()):
            yield {
                key: _checked(specs[key], _part(specs[key], array, steps[key], index)) for key, array in arrays.items()
            }

    def filler_rows(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> int:
        arrays = {key: _typed(specs[key], each) for key, each in self._by_key(specs, key_for).items()}
        steps = ((array, _rows_per_part(specs[key], array, None)) for key, array in arrays.items())
        return max((-len(array) % step for array, step in steps if step), default=0)


class Requests:
    """A server's requests. Each is a call of its own, of the signature that it names or else of any that it fits."""

    def __init__(self, bodies: list[serving_requests.Body]) -> None:
        self._bodies, self._each = bodies, [Named(body.arrays) for body in bodies]
        self.names = list(dict.fromkeys(name for each in self._each for name in each.names))

    def of_signature(self, signature: str | None) -> "Requests":
        return Requests([body for body in self._bodies if signature is None or body.signature in (None, signature)])

    def keys(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> list[str]:
        return next(filter(None, (each.keys(specs, key_for) for each in self._each)), [])

    def misfit(self) -> str:
        if signature := self._bodies[0].signature:
            return f"the requests are for the signature {signature!r}, which is not compared or does not take them"
        return self._each[0].misfit() or "the requests fit no input"

    def batches(self, specs: Mapping[str, Spec], key_for: KeyFinder, rows: int | None = None) -> Iterator[Arrays]:
        wanted = sorted(self.keys(specs, key_for))
        for each in self._each:
            keys = sorted(each.keys(specs, key_for))
            if keys != wanted and (keys or not each.names):
                problem = f"they are for {', '.join(keys)}" if keys else each.misfit()
                raise InputError(f"one request has values for {', '.join(wanted)}, but in another, {problem}")
            yield from each.batches(specs, key_for, rows) if keys else ()

    def filler_rows(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> int:
        return self._each[-1].filler_rows(specs, key_for)


class Records:
    """A TFRecord file. Its records go to a model's one string input, or their features to the inputs of those names."""

    names: tuple[str, ...] = ()

    def __init__(self, location: str | os.PathLike[str], first: bytes) -> None:
        self._location, self._first = location, first

    def of_signature(self, signature: str | None) -> "Records":
        return self

    def misfit(self) -> str:
        return "the records fit no input: a model needs one string input, or inputs that are named like their features"

    def keys(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> list[str]:
        if named := [key for name in sorted(_features(self._first)) if (key := key_for(name))]:
            return named
        texts = [key for key, spec in specs.items() if spec.dtype is DType.string]
        parsed = [key for key in texts if specs[key].demand.features is not None]
        return found if len(found := parsed or texts) == 1 else []

    def batches(self, specs: Mapping[str, Spec], key_for: KeyFinder, rows: int | None = None) -> Iterator[Arrays]:
        wanted = [specs[key] for key in self.keys(specs, key_for)]
        size = _fixed_rows(wanted)
        is_parsed_here = any(map(key_for, _features(self._first)))
        with localize(self._location) as path:
            stream, is_first = records.read(path, str(self._location)), True
            while wanted and (batch := list(itertools.islice(stream, size or rows or _RECORDS_IN_A_BATCH))):
                if size and len(batch) < size and not is_first:
                    batch = list(itertools.islice(itertools.cycle(batch), size))
                is_first = False
                parsed = [{key_for(name): each for name, each in _features(record).items()} for record in batch]
                columns = {
                    spec.key: [row.get(spec.key) for row in parsed] if is_parsed_here else [[each] for each in batch]
                    for spec in wanted
                }
                yield {spec.key: self._stacked(spec, columns[spec.key]) for spec in wanted}

    def filler_rows(self, specs: Mapping[str, Spec], key_for: KeyFinder) -> int:
        size = _fixed_rows([specs[key] for key in self.keys(specs, key_for)]) or 1
        with localize(self._location) as path:
            return -sum(1 for _ in records.read(path, str(self._location))) % size

    def _stacked(self, spec: Spec, rows: list[Any]) -> Array:
        if None in rows or len(set(map(len, rows))) > 1:
            raise InputError(f"{self._location}: the feature {spec.key!r} must be in every record, with one length")
        array = _typed(spec, rows)
        shape = [len(rows), *(-1 if size is None else size for size in (spec.shape or ())[1:])]
        with contextlib.suppress(ValueError):
            array = array.reshape(() if spec.shape == () else shape)
        return _checked(spec, array)


Supplied: TypeAlias = Named | Requests | Records


def read_supplied(given: str | os.PathLike[str] | Mapping[str, Any] | None) -> Supplied:
    if given is None or isinstance(given, Mapping):
        return Named(given or {})
    with localize(given) as path:
        try:
            if given == "-" or Path(path).is_fifo():
                raise InputError(
                    "--verify-inputs is read more than once, so it cannot be standard input or a pipe. Give it a file."
                )
            if records.is_records(path):
                return Records(given, next(records.read(path, str(given))))
            with open(path, "rb") as file:
                start = file.read(4096)
            if serving_requests.is_json(start):
                return Requests(serving_requests.read(Path(path).read_bytes()))
            if not (start.startswith(np.lib.format.MAGIC_PREFIX) or zipfile.is_zipfile(path)):
                raise InputError(
                    f"{given} is not an .npz, .npy, JSON or TFRecord file. Write one with numpy.savez(path, name=array)."
                )
            if not (arrays := _load_arrays(path)):
                raise InputError(f"{given} holds no array")
            if not any(array.size for array in arrays.values()):
                raise InputError(f"{given} holds only empty arrays, on which nothing can be compared")
            return Named(_with_lengths(arrays))
        except OSError as error:
            raise InputError(f"cannot read {given}: {error.strerror or error}") from None
        except (ValueError, EOFError, zlib.error) as error:
            hint = " Store strings with dtype 'S' or 'U', since pickles are never read." * ("pickle" in str(error))
            raise InputError(f"cannot read {given}: {str(error).rstrip('.')}.{hint}") from None


def _load_arrays(path: Path) -> dict[str, Array]:
    """Raises ValueError for any damage. NumPy reads a header as Python source, so it can fail in nearly any way."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {serving_requests.UNNAMED: loaded}
        with loaded as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (OSError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged, or too large ({error})") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"its entry {name!r} is not an array")
    return arrays


def _with_lengths(arrays: dict[str, Array]) -> dict[str, Array]:
    for name in [name for name in arrays if arrays[name].dtype.kind == "S" and name + LENGTHS in arrays]:
        texts, lengths = arrays[name], arrays.pop(name + LENGTHS)
        fits = lengths.shape == texts.shape and lengths.dtype.kind in "iu"
        if not (fits and np.all((np.char.str_len(texts) <= lengths) & (lengths <= texts.dtype.itemsize))):
            raise ValueError(f"{name}{LENGTHS} does not have the length of each string of {name}")
        pairs = zip(texts.ravel().tolist(), lengths.ravel().tolist(), strict=True)
        arrays[name] = np.array([text.ljust(length, b"\0") for text, length in pairs], object).reshape(texts.shape)
    return arrays


def _features(record: bytes) -> dict[str, list[Any]]:
    """An Example's features. Any other record has none."""
    try:
        features = runtime.tensorflow().train.Example.FromString(record).features.feature
    except DecodeError:
        return {}
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: list(getattr(features[name], kind).value) for name, kind in kinds.items() if kind}


def _fixed_rows(specs: list[Spec]) -> int | None:
    fixed = [1 if spec.shape == () else spec.shape[0] for spec in specs if spec.shape is not None]
    return min(filter(None, fixed), default=None)


def _rows_per_part(spec: Spec, array: Array, rows: int | None) -> int | None:
    """How many rows of an array make one input. 0 is one row without its axis, and None is the whole array."""
    if spec.shape is None or not array.shape or not len(array):
        return None
    if array.ndim == len(spec.shape) + 1:
        return 0
    first = spec.shape[0] if spec.shape else None
    if first is None:
        return rows
    return first if 0 < first < len(array) and (array.ndim > 1 or not len(array) % first) else None


def _part(spec: Spec, array: Array, step: int | None, index: int) -> Array:
    if not step:
        return array if step is None else array[index, ...]
    part = array[index * step : (index + 1) * step]
    is_short = len(part) < step and spec.shape and spec.shape[0] is not None
    return np.resize(part, (step, *part.shape[1:])) if is_short else part  # the last rows fill a fixed batch


def _best_fits(specs: list[Spec], array: Array) -> list[str]:
    """The inputs that take an array. Those of its own rank come first, and then those of its own kind of type."""
    ranks: dict[str, tuple[bool, bool]] = {}
    for spec in specs:
        with contextlib.suppress(InputError):
            sample = _typed(spec, array[:1] if array.ndim else array)
            _checked(spec, _part(spec, array, _rows_per_part(spec, array, None), 0))
            ranks[spec.key] = len(spec.shape or ()) == array.ndim, sample.dtype.kind == array.dtype.kind
    return [key for key, rank in ranks.items() if rank == max(ranks.values())]


def _checked(spec: Spec, array: Array) -> Array:
    if spec.shape is not None and spec.narrowed(array.shape).shape != array.shape:
        raise InputError(f"the input {spec.key!r} has the shape {list(spec.shape)}, not {list(array.shape)}")
    return array


def _typed(spec: Spec, given: Any) -> Array:
    """A user's array in the input's type, if that loses no more than a float's precision."""
    array = as_array(given)
    mismatch = InputError(f"the input {spec.key!r} takes {spec.dtype} values, not {array.dtype}")
    is_raw = array.dtype.name.startswith("void")  # how an .npz holds bfloat16, and bytes of one length
    if spec.dtype is DType.string:
        if array.dtype.kind not in "OSU" and not is_raw:
            raise mismatch
        is_cut = isinstance(given, np.ndarray) and array.dtype.kind == "S" and spec.demand.features is not None
        texts = (np.array(given, object) if isinstance(given, list | tuple) else array).ravel().tolist()
        texts = [
            each.encode() if isinstance(each, str) else _with_final_nuls(each) if is_cut else each for each in texts
        ]
        return np.array(texts, object).reshape(array.shape)
    if spec.dtype in HANDLES or array.dtype.kind in "OSU" or (is_raw and array.itemsize != spec.dtype.numpy.itemsize):
        raise mismatch
    if is_raw:
        return array.view(spec.dtype.numpy)
    with np.errstate(invalid="ignore"):
        converted = array.astype(spec.dtype.numpy, copy=False)
    if converted.dtype.kind in "iub" and (converted != array).any():
        raise InputError(f"the input {spec.key!r} takes {spec.dtype} values, and those supplied do not fit that")
    return converted


def _with_final_nuls(example: bytes) -> bytes:
    """A serialized Example with the NULs back that NumPy dropped from its end. Its one field says how long it is."""
    if not example.startswith(b"\n"):
        return example
    length, start = wire.read_varint(example[:5] + b"\0", 1)
    return example.ljust(start + length, b"\0")
