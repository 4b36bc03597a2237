"""Everything that a caller can ask of one run. Each option is declared here, once, in the record of the step that reads it.

Its keyword, its flag, its key in a settings file and its line in docs/cli.md all come from that declaration.
"""

# ruff: noqa: RUF009
# `option` returns a dataclass field.

import dataclasses
import enum
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optihost.errors import InputError, suggest

TARGETS = ("portable", "tensorflow", "onnx", "tflite", "tfjs", "opencv")
"""The built-in ones, for `--help`, which imports no profile. A plugin may add others."""
RUN_BY_TENSORFLOW = ("portable", "tensorflow")
"""The targets whose result TensorFlow itself may run."""
SERVING = "serving"
"""Not a target that plugins see: it is short for the target tensorflow, frozen, with its weights in the checkpoint."""
SETTINGS_VERSION = 1
"""The version of the settings files that hold options."""


class Type(enum.Enum):
    """What an option takes, in the words of a settings file."""

    NAMES = "a list of names"
    FILES = "a list of files"
    CODE = "a list of files or modules"
    SWITCH = "true or false"
    TEXT = "text"
    PATH = "a path"
    NUMBER = "a number"
    COUNT = "a whole number"
    COUNTS = "a list of whole numbers"
    PAIRS = "a table"
    SHAPES = "a table of shapes, such as {x = [1, -1]}"
    PYTHON = "a keyword that has no flag and no key"


class Declaration(NamedTuple):
    type: Type
    meaning: str
    """In Markdown. `--help` shows it without the links."""
    metavar: str | None
    flag: str | None
    """None if the flag is the option's name, with dashes."""
    choices: Sequence[str]


def option(
    type: Type,
    default: Any,
    meaning: str,
    metavar: str | None = None,
    *,
    flag: str | None = None,
    choices: Sequence[str] = (),
) -> Any:
    declared = {
        Declaration: Declaration(type, meaning, metavar or ("A,B" if type is Type.NAMES else None), flag, choices)
    }
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=declared)
    return dataclasses.field(default=default, metadata=declared)


def declarations(record: Any) -> dict[str, Declaration]:
    """Those of a record's options, by name."""
    return {each.name: each.metadata[Declaration] for each in dataclasses.fields(record)}


def flag_of(name: str) -> str:
    return declarations(Options)[name].flag or f"--{name.replace('_', '-')}"


class _Record:
    def __post_init__(self) -> None:
        for name, declared in declarations(self).items():
            object.__setattr__(
                self, name, _normalized(name, declared, getattr(self, name), getattr(type(self), name, {}))
            )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Source(_Record):
    """Reading the model"""

    checkpoint: str | os.PathLike[str] | None = option(
        Type.PATH, None, "The checkpoint of a `.meta` file or a GraphDef.", "PREFIX"
    )
    follow_links: bool = option(
        Type.SWITCH, False, "Copy what a [link in the model](storage.md#links) points to, even from outside it."
    )
    allow_code: bool = option(
        Type.SWITCH, False, "Let a [Keras file](convert.md#keras-files) run its own code, such as a Lambda layer's."
    )
    custom_objects: Sequence[str] = option(
        Type.CODE, (), "Where a Keras file's own layers and functions are defined.", "FILE_OR_MODULE"
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selection(_Record):
    """The model's interface"""

    inputs: Sequence[str] = option(
        Type.NAMES, (), "Tensors that will be fed, as `x` or `x:1`. The graph is cut at them."
    )
    outputs: Sequence[str] = option(
        Type.NAMES, (), "Tensors that will be fetched. Default: every terminal node of a GraphDef."
    )
    preserve: Sequence[str] = option(Type.NAMES, (), "Other nodes to keep as they are, such as an initializer.")
    input_shapes: Mapping[str, Sequence[int | None]] = option(
        Type.SHAPES,
        {},
        "Fix (pin) or [change](surgery.md#changing-a-size) an input's shape. -1 leaves a size open, or opens it.",
        "NAME=1,224,224,3",
        flag="--input-shape",
    )
    input_values: Mapping[str, Any] = option(
        Type.PAIRS,
        {},
        "Turn an input into a constant, such as `is_training=false`, `keep=0.5` or `sizes=[1,2]`.",
        "NAME=VALUE",
        flag="--input-value",
    )
    rename: Mapping[str, str] = option(
        Type.PAIRS,
        {},
        "[Rename](surgery.md#renaming) an input or an output. Other options use the old name.",
        "OLD=NEW",
    )
    tags: Sequence[str] | None = option(Type.NAMES, None, "Keep only the meta graph with these tags.")
    signatures: Sequence[str] = option(Type.NAMES, (), "Keep only these signatures.", flag="--signature")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Pipeline(_Record):
    """What runs"""

    target: str = option(
        Type.TEXT,
        "portable",
        "[What will read the result](targets.md). [`serving`](serving.md) is `tensorflow`, made ready for a server.",
        choices=(*TARGETS, SERVING),
    )
    freeze: bool = option(
        Type.SWITCH, False, "Turn the variables that no kept signature writes [into constants](export.md#freezing)."
    )
    weights: str | None = option(
        Type.TEXT,
        None,
        "Where a frozen SavedModel [keeps large constants](serving.md#weights-in-the-checkpoint). `checkpoint` freezes.",
        choices=("graph", "checkpoint"),
    )
    servable: bool = option(
        Type.SWITCH,
        False,
        "Give a SavedModel the [signature and tag](serving.md#what-is-repaired) that a server needs.",
    )
    warmup_requests: bool = option(
        Type.SWITCH,
        False,
        "Write a SavedModel's [warm-up file](serving.md#warm-up-requests) from the inputs.",
    )
    passes: Sequence[str] | None = option(
        Type.NAMES, None, "Run only these optimizers, [in this order](hooks.md#phase)."
    )
    enable: Sequence[str] = option(Type.NAMES, (), "Run these optimizers too.")
    disable: Sequence[str] = option(Type.NAMES, (), "Leave these optimizers out.")
    settings: Mapping[str, Any] = option(
        Type.PAIRS, {}, "Set an [optimizer's option](optimizers.md).", "OPTIMIZER.OPTION=VALUE", flag="--set"
    )
    plugins: Sequence[Any] = option(
        Type.CODE,
        (),
        "[Load a plugin](hooks.md#finding-and-naming-plugins) and run it.",
        "FILE_OR_MODULE",
        flag="--plugin",
    )
    fast_math: bool = option(Type.SWITCH, False, "Allow rewrites that differ in rounding, or for NaN and infinity.")
    device_type: str = option(Type.TEXT, "CPU", "What nodes without a device will run on.", "TYPE")
    isolate: bool = option(Type.SWITCH, False, "Run plugins [in a worker process](native.md#isolating-python-plugins).")
    keep_going: bool = option(Type.SWITCH, False, "Roll back an optimizer that fails, with a warning.")
    serialize_each: bool = option(Type.SWITCH, False, "Write the graph and parse it again between all optimizers.")
    max_rounds: int = option(Type.COUNT, 12, "The most times that one optimizer is repeated.", "N")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Conversion(_Record):
    """[Converting](convert.md)"""

    opset: int | None = option(Type.COUNT, None, "ONNX: the version of its ops. Default: 18.", "N")
    channels_first: Sequence[str] = option(
        Type.NAMES, (), "ONNX: inputs and outputs whose last axis moves to second place, as from NHWC to NCHW."
    )
    onnxruntime_ops: bool = option(Type.SWITCH, False, "ONNX: write attention as ONNX Runtime's own op.")
    integer_ends: str | None = option(
        Type.TEXT, None, "TFLite: the type of an 8-bit model's inputs and outputs.", choices=("int8", "uint8")
    )
    tensorflow_ops: bool = option(Type.SWITCH, False, "TFLite: keep TensorFlow's op where there is no builtin.")
    fused_lstm: bool = option(Type.SWITCH, False, "TFLite: write an LSTM as one op, which keeps its state.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Checks(_Record):
    """Checks and limits"""

    verify: bool | None = option(
        Type.SWITCH, None, "[Run both models](verification.md) and compare their outputs before writing."
    )
    verify_inputs: str | os.PathLike[str] | Mapping[str, Any] | None = option(
        Type.PATH,
        None,
        "The [inputs](verification.md#inputs) to run on: `.npz`, `.npy`, JSON requests or TFRecord. Default: drawn.",
        "FILE",
    )
    tolerance: float | None = option(
        Type.NUMBER, None, "The [error](verification.md#tolerance) allowed, as a fraction of an output's scale.", "X"
    )
    op_libraries: Sequence[str | os.PathLike[str]] = option(
        Type.FILES,
        (),
        "Load the kernels of [custom ops](verification.md#custom-ops), for whatever runs the model.",
        "LIB.so",
        flag="--op-library",
    )
    dump: str | os.PathLike[str] | None = option(
        Type.PATH,
        None,
        "Save `000-input.pb`, then `001-NAME.pb` and so on for each pass that changes the graph or fails a check.",
        "DIR",
    )
    dump_text: bool = option(Type.SWITCH, False, "Dump [the text form](#the-text-form) with its shapes, as `.graph`.")
    illustrate: bool = option(Type.PYTHON, False, "Keep a before-and-after example of each rule, for an HTML report.")
    deadline: float | None = option(Type.NUMBER, None, "Stop with exit status 1 after this long.", "SECONDS")
    cancel: threading.Event | None = option(Type.PYTHON, None, "A `threading.Event` that any thread may set to stop.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Measuring(_Record):
    """Only for [`tune`](tune.md) and [`profile`](profile.md)"""

    budget: float = option(Type.NUMBER, 120, "How long `tune` searches.", "SECONDS")
    threads: int = option(Type.COUNT, 1, "How many threads the model runs on.", "N")
    batch_sizes: Sequence[int] = option(
        Type.COUNTS, (), "Measure at each of these batch sizes. Default: that of the inputs.", "1,32,128"
    )
    min_speedup: float | None = option(
        Type.NUMBER, None, "Fail unless the result, or the second model, is this many times as fast at each size.", "X"
    )
    max_memory: float | None = option(
        Type.NUMBER, None, "The most memory that a tuned result may take. Default: 1.5 times the original's.", "MB"
    )
    metric: str | os.PathLike[str] | Callable[[Any], float] | None = option(
        Type.PATH, None, "A Python file that [scores the answers](tune.md#your-own-metric), for `tune`.", "FILE"
    )
    max_loss: float | None = option(
        Type.NUMBER, None, "How far below the original's a tuned result's score may be. Default: 0.", "X"
    )

    @property
    def _batches(self) -> Sequence[int | None]:
        """The sizes to measure at. None stands for that of the inputs."""
        return list[int | None](self.batch_sizes) or [None]


RECORDS = (Source, Selection, Pipeline, Conversion, Checks, Measuring)


@dataclass(frozen=True, kw_only=True)
class Options(Measuring, Checks, Conversion, Pipeline, Selection, Source):
    """The keywords of `optimize` and of the other functions that run a model, as a frozen dataclass.

    - A flag that takes pairs is a dict, and a list of names may also be one string with commas.
    - With `passes=[]`, no built-in optimizer runs.
    - In `input_shapes`, None leaves a size open, as -1 does.
    - `settings` is `{"name.option": value}` or `{"name": {"option": value}}`.
    - `plugins` are files, module names, modules, objects, functions or rules.
    - `verify_inputs` is a path, or a dict of arrays.
    - `deadline` is checked between passes and at each edit, and raises `Cancelled`.

    Unlike the command, `optimize` does not know the name of the output yet. Three switches tell it the format in
    advance, so that the plugins and the report see the model that you save. Without them, `Result.save` takes the
    result through the built-in optimizers and the verification again, with the same options. Plugins and edits do not
    run twice, unless they have `Role.IDEMPOTENT`.

    - `as_graph` makes a GraphDef of one signature.
    - `as_saved_model` makes a SavedModel, even of a GraphDef or a `.meta` file.
    - `convert` makes the ONNX or TFLite file of the target. It implies `freeze` and `as_graph`.
    """

    as_graph: bool = option(Type.PYTHON, False, "Make a GraphDef of one signature.")
    as_saved_model: bool = option(Type.PYTHON, False, "Make a SavedModel, even of a GraphDef or a `.meta` file.")
    convert: bool = option(Type.PYTHON, False, "Make the file that the target's converter writes.")

    def __post_init__(self) -> None:
        super().__post_init__()
        is_serving = self.target == SERVING
        object.__setattr__(self, "target", "tensorflow" if is_serving else self.target)
        object.__setattr__(self, "weights", self.weights or ("checkpoint" if is_serving else "graph"))
        object.__setattr__(self, "servable", self.servable or is_serving)
        object.__setattr__(self, "freeze", self.freeze or is_serving or self.weights == "checkpoint")
        if not isinstance(self.rename, Mapping) or not all(
            isinstance(name, str) and name for pair in self.rename.items() for name in pair
        ):
            raise InputError("rename takes a new name for each old one, as in --rename OLD=NEW")
        if self.dump_text and not self.dump:
            raise InputError("--dump-text needs a folder. Add --dump DIR.")
        if self.as_saved_model and (self.as_graph or self.convert):
            raise InputError("as_graph and as_saved_model exclude each other")

    @classmethod
    def _of(cls, keywords: Mapping[str, Any]) -> "Options":
        names = declarations(cls)
        for key in keywords:
            if key not in names:
                raise InputError(f"there is no option {key!r}.{suggest(key, names)}")
        return cls(**keywords)


def _normalized(name: str, declared: Declaration, value: Any, default: Any) -> Any:
    if value is None and default is None:
        return None
    if declared.choices and name != "target" and value not in declared.choices:
        raise InputError(f"there is no {name} {value!r}. Choose one of: {', '.join(declared.choices)}.")
    if declared.type is Type.COUNT and value < 1:
        raise InputError(f"{name} must be at least 1")
    if declared.type is Type.COUNTS:
        parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
        texts = [each.strip() for part in parts for each in str(part).split(",")]
        if not all(re.fullmatch("[1-9][0-9]{0,8}", each) for each in texts):
            raise InputError(f"{name} takes whole numbers of at least 1, as in 1,32,128")
        return tuple(dict.fromkeys(map(int, texts)))
    if declared.type is Type.NAMES:
        items = [value] if isinstance(value, str) else list(value or ())
        if not all(isinstance(item, str) for item in items):
            raise InputError(f"{name} takes names, as strings")
        return tuple(each.strip() for item in items for each in item.split(",") if each.strip())
    if declared.type in (Type.FILES, Type.CODE) and (isinstance(value, str) or not isinstance(value, Sequence)):
        return () if value is None else (value,)
    return value
