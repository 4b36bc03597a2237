"""The formats that a result can be written in. Each is described here, once, and OUT's name picks one.

Functions are named as "module:function", so that a format costs nothing until it is used.
"""

import enum
import os
import re
from pathlib import Path
from typing import NamedTuple

from optihost.errors import InputError
from optihost.io.formats.files import TEXT_SUFFIXES
from optihost.io.formats.saved_folder import SAVED_FILES

_NEVER_WRITTEN = re.compile(r"(?i)\.(keras|h5|hdf5|zip|tar|tgz|gz|bz2|xz)$")


class Holds(enum.Enum):
    """What a model has to become before it is optimized for a format."""

    ANY_MODEL = enum.auto()
    GRAPH = enum.auto()
    """One signature as a flat graph, with no checkpoint."""
    SAVED_MODEL = enum.auto()


class Converter(NamedTuple):
    """How to make a file for another runtime. The graph is frozen first, and the file is verified by default."""

    target: str
    """The target to optimize for."""
    modules: tuple[str, ...]
    extra: str
    """The one of optihost's extras that installs those modules."""
    convert: str
    """Called in a worker with a `GraphRequest` or a `SavedRequest` and a path. Returns whether the file has state."""
    load: str
    """Makes a `Program` of the file's path."""
    options: tuple[str, ...] = ()
    """The fields of `Conversion` that it reads. It finds them in its request."""
    quantizers: str | None = None
    """Gives the runtime's own quantizers for a float file, as runtimes/quantizers.py describes."""
    holds_variables: bool = False
    holds_signatures: bool = False
    """Whether one file may have several."""
    has_own_names: bool = False
    """Whether an input and an output may have one name without being one tensor."""


class Format(NamedTuple):
    name: str
    endings: tuple[str, ...]
    """Of the names that ask for it, in lower case."""
    holds: Holds
    encode: str | None = None
    """Takes the optimized `Model`, and returns the file's content as a list of bytes. optihost writes it safely."""
    converter: Converter | None = None

    @property
    def suffix(self) -> str:
        return self.endings[0] if self.endings else ""


AS_READ = Format("the kind of model that was read", (), Holds.ANY_MODEL)
SAVED_MODEL = Format("SavedModel", (), Holds.SAVED_MODEL)
GRAPH = Format("GraphDef", (".pb",), Holds.GRAPH, "optihost.models.encoding:graph_def")
GRAPH_TEXT = Format("text GraphDef", TEXT_SUFFIXES, Holds.GRAPH, "optihost.models.encoding:graph_def_text")
TEXT_FORM = Format("text form", (".graph",), Holds.GRAPH, "optihost.models.text_form:write")
TEXT_FORM_WITH_SHAPES = TEXT_FORM._replace(encode="optihost.models.text_form:write_with_shapes")
META = Format("MetaGraphDef", (".meta",), Holds.ANY_MODEL, "optihost.models.encoding:meta_graph")
META_TEXT = Format(
    "text MetaGraphDef",
    tuple(f".meta{suffix}" for suffix in TEXT_SUFFIXES),
    Holds.ANY_MODEL,
    "optihost.models.encoding:meta_graph_text",
)
_ONNX = Converter(
    "onnx",
    ("tensorflow", "tf2onnx", "onnxruntime"),
    "onnx",
    "optihost.runtimes.conversion.to_onnx:convert",
    "optihost.runtimes.onnx:load",
    options=("opset", "channels_first", "onnxruntime_ops"),
    quantizers="optihost.runtimes.conversion.onnx_forms.eight_bits:quantizers",
)
_TFLITE = Converter(
    "tflite",
    ("tensorflow",),
    "tflite",
    "optihost.runtimes.conversion.to_tflite:convert",
    "optihost.runtimes.litert:load",
    options=("integer_ends", "tensorflow_ops", "fused_lstm"),
    quantizers="optihost.runtimes.conversion.tflite.quantizers:quantizers",
    holds_variables=True,
    holds_signatures=True,
    has_own_names=True,
)
FORMATS = [
    GRAPH,
    GRAPH_TEXT,
    TEXT_FORM,
    META,
    META_TEXT,
    Format("ONNX", (".onnx",), Holds.GRAPH, converter=_ONNX),
    Format("TFLite", (".tflite",), Holds.GRAPH, converter=_TFLITE),
]


def of_name(path: str | os.PathLike[str]) -> Format:
    """The format that a file's name stands for: the one with the longest ending that fits."""
    name = Path(path).name
    if name in SAVED_FILES:
        return SAVED_MODEL
    fitting = {ending: each for each in FORMATS for ending in each.endings if name.lower().endswith(ending)}
    return fitting[max(fitting, key=len)] if fitting else AS_READ


def for_destination(path: str | os.PathLike[str]) -> Format:
    """Raises InputError for a name that promises what cannot be written there."""
    if os.path.isdir(path):
        if of_name(path).converter:
            raise InputError(f"cannot write {path}: it is a folder")
        return AS_READ
    if match := _NEVER_WRITTEN.search(os.fspath(path)):
        raise InputError(f"cannot write {path}: optihost writes no {match[0]} files. Name a folder or a .pb file.")
    return of_name(path)


def converted_for(target: str) -> Format:
    converted = {each.converter.target: each for each in FORMATS if each.converter}
    if target not in converted:
        raise InputError(f"convert needs the target {' or '.join(converted)}, not {target}")
    return converted[target]
