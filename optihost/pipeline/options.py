"""Everything that a caller can ask of one run."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optihost.errors import InputError, suggest

TARGETS = ("portable", "tensorflow", "onnx", "tflite", "tfjs", "opencv")
SERVING = "serving"
"""Not a target that plugins see: it is short for the target tensorflow, frozen, with its weights in the checkpoint."""
SETTINGS_VERSION = 1
"""The version of the settings files that hold options."""
WEIGHTS = ("graph", "checkpoint")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `optihost.optimize`. A list of names may also be one comma-separated string."""

    inputs: Sequence[str] = ()
    """The tensors that will be fed, as "x" or "x:0"."""
    outputs: Sequence[str] = ()
    """The tensors that will be fetched. By default, every node that nothing uses."""
    preserve: Sequence[str] = ()
    """Other nodes to keep as they are, such as an initializer."""
    input_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    """Shapes to pin inputs to. None or -1 leaves a size open, or opens it."""
    input_values: Mapping[str, Any] = field(default_factory=dict)
    """Values to pin inputs to. They become constants, and are no longer inputs."""
    rename: Mapping[str, str] = field(default_factory=dict)
    """New names for inputs and outputs. The other options use the old ones."""
    passes: Sequence[str] | None = None
    """Run these optimizers, in this order, instead of the default ones."""
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The optimizers' own options: {"name.option": value}."""
    plugins: Sequence[Any] = ()
    """Files, module names, modules, objects, functions or rules."""
    target: str = "portable"
    fast_math: bool = False
    device_type: str = "CPU"
    """What nodes without a device will run on."""
    freeze: bool = False
    """Turn the variables that no kept signature writes into constants."""
    weights: str | None = None
    """Where a frozen SavedModel keeps its large constants: "graph", or "checkpoint", which implies `freeze`."""
    tags: Sequence[str] | None = None
    """Keep only the meta graph of a SavedModel that has these tags."""
    signatures: Sequence[str] = ()
    """Keep only these signatures."""
    checkpoint: str | os.PathLike[str] | None = None
    """The checkpoint of a .meta file or a GraphDef."""
    follow_links: bool = False
    """Copy what a link in a SavedModel's folder points to, even if that lies outside the folder."""
    as_graph: bool = False
    """Make a GraphDef of one signature. Saving to a .pb does that too, but cannot optimize for that signature alone."""
    convert: bool = False
    """Also run the converter of the target, "onnx" or "tflite", so that `verify` checks the file that it makes."""
    allow_code: bool = False
    """Let a Keras file run its own code, such as a Lambda layer's."""
    custom_objects: Sequence[str] = ()
    """Python files or modules that define a Keras file's own layers and functions."""
    as_saved_model: bool = False
    """Make a SavedModel of a GraphDef or a .meta file. Saving to DIR/saved_model.pb does too, but is not verified."""
    verify: bool | None = None
    """Run both models in TensorFlow, and raise if they differ. False also skips the check of a converted file."""
    verify_inputs: str | os.PathLike[str] | Mapping[str, Any] | None = None
    """The inputs to verify on: a file, or arrays by name. By default they are drawn from a fixed seed."""
    tolerance: float | None = None
    """The error that verification allows, as a fraction of each output's largest value. The default suits its type."""
    op_libraries: Sequence[str | os.PathLike[str]] = ()
    """Shared libraries with the kernels of custom ops, for whatever runs the model."""
    budget: float = 120
    """For `tune`: the seconds after which it tries no further alternative."""
    threads: int = 1
    """For `tune` and `profile`: how many threads the model runs on."""
    max_memory: float | None = None
    """For `tune`: the megabytes that the result may take. By default, 1.5 times as many as the original."""
    dump: str | os.PathLike[str] | None = None
    """A folder to save the graph in after each pass that changed it."""
    illustrate: bool = False
    """Keep a before-and-after of each rule, for an HTML report."""
    isolate: bool = False
    """Run the `plugins` in a worker process, so that a crash or a hang is only that plugin's failure."""
    keep_going: bool = False
    """Roll a failed optimizer back with a warning, instead of raising."""
    serialize_each: bool = False
    """Write and read the graph back between optimizers, even in-place ones."""
    max_rounds: int = 12
    """The most times that one optimizer is repeated on the way to a fixed point."""
    deadline: float | None = None
    """Seconds after which the run stops with `Cancelled`."""
    cancel: threading.Event | None = None
    """Set this, from any thread, to stop the run with `Cancelled`."""

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs", "preserve", "passes", "enable", "disable", "tags", "signatures"):
            given = getattr(self, name)
            if given is not None or name not in ("passes", "tags"):
                object.__setattr__(self, name, _names(given or (), name))
        if isinstance(self.plugins, str | os.PathLike) or not isinstance(self.plugins, Sequence):
            object.__setattr__(self, "plugins", () if self.plugins is None else (self.plugins,))
        if self.weights not in (None, *WEIGHTS):
            raise InputError(f"weights cannot be in {self.weights!r}. Choose one of: {', '.join(WEIGHTS)}.")
        is_serving = self.target == SERVING
        object.__setattr__(self, "target", "tensorflow" if is_serving else self.target)
        object.__setattr__(self, "weights", self.weights or ("checkpoint" if is_serving else "graph"))
        object.__setattr__(self, "freeze", self.freeze or is_serving or self.weights == "checkpoint")
        if self.target not in TARGETS:
            raise InputError(f"there is no target {self.target!r}. Choose one of: {', '.join(TARGETS)}, {SERVING}.")
        if isinstance(self.op_libraries, str | os.PathLike):
            object.__setattr__(self, "op_libraries", (self.op_libraries,))
        if isinstance(self.custom_objects, str | os.PathLike):
            object.__setattr__(self, "custom_objects", (self.custom_objects,))
        object.__setattr__(self, "custom_objects", tuple(map(os.fspath, self.custom_objects)))
        if self.convert:
            object.__setattr__(self, "freeze", True)
            object.__setattr__(self, "as_graph", True)
        if self.threads < 1:
            raise InputError("threads must be at least 1")
        if not isinstance(self.rename, Mapping) or not all(
            isinstance(n, str) and n for p in self.rename.items() for n in p
        ):
            raise InputError("rename takes a new name for each old one, as in --rename OLD=NEW")
        if self.as_graph and self.as_saved_model:
            raise InputError("as_graph and as_saved_model exclude each other")
        if self.max_rounds < 1:
            raise InputError("max_rounds must be at least 1")

    @classmethod
    def _of(cls, keywords: Mapping[str, Any]) -> "Options":
        names = [each.name for each in dataclasses.fields(cls)]
        for key in keywords:
            if key not in names:
                raise InputError(f"there is no option {key!r}.{suggest(key, names)}")
        return cls(**keywords)


def _names(given: Any, option: str) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{option} takes names, as strings")
    return tuple(name.strip() for item in items for name in item.split(",") if name.strip())
