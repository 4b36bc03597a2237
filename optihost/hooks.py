"""How a plugin marks its hooks and describes its optimizer. pipeline/hookspecs.py lists the hooks."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from optihost.ops.traits import Trait

hookimpl = pluggy.HookimplMarker("optihost")
"""A decorator that marks a function as a hook."""


class Phase(enum.StrEnum):
    """When an optimizer runs."""

    PREPARE = "prepare"
    """Once, before all others."""
    SIMPLIFY = "simplify"
    """Again and again, until none of this phase changes the graph."""
    REWRITE = "rewrite"
    """Once, on the simplified graph, before any op is fused or lowered. What it changes is simplified again."""
    LOWER = "lower"
    """On the simplified graph, to fuse ops or suit a target. If that changes it, this and SIMPLIFY repeat."""
    FINISH = "finish"
    """Once, after all others."""


class Role(enum.StrEnum):
    """A job for which the host looks for optimizers."""

    PRUNES = enum.auto()
    """It removes what no output needs, and changes nothing else. It runs even where no other optimizer may."""
    INLINES = enum.auto()
    """It inlines calls, and all of them with the option `all`. It runs before a cut inside a function."""
    DECIDES_BRANCHES = enum.auto()
    """It finds a predicate's value or removes what that rules out, and loses no digits. It runs in turn with freezing."""
    READS_UPDATES = enum.auto()
    """It needs the updates of variables, so it also runs before freezing drops them."""
    REMOVES_CHECKS = enum.auto()
    """It is suggested when a converter would lose a model's checks."""
    MAY_LOSE_CHECKS = enum.auto()
    """Its job may remove a model's checks. Without this role, or REMOVES_CHECKS, a lost check fails the verification."""
    CHECKS_TARGET = enum.auto()
    """It guesses what the reader will refuse, so it is left out when the converter itself will say."""
    CALIBRATES = enum.auto()
    """It marks the ranges of activations, from which a converter makes integer arithmetic."""
    QUANTIZES = enum.auto()
    """It asks a converter for 8-bit arithmetic, in all layers but those that match a glob of its option `exclude`."""
    KEEPS_STATE = enum.auto()
    """It is suggested when a converter writes a layer that keeps state from call to call, which it permits."""
    IDEMPOTENT = enum.auto()
    """It leaves its own work alone, so it runs again when `Result.save` makes a graph or converts.

    It then sees what is new, such as weights that are frozen only at that point.
    """


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """What `optihost_describe` returns. An optimizer is named if the user lists it in `--enable` or `--passes`."""

    name: str | None = None
    """Its name in flags, reports and errors. By default, that of its file or module."""
    summary: str | None = None
    """What `optihost list` shows. By default, the first line of its docstring."""
    phase: Phase | None = None
    """By default REWRITE, or FINISH if it takes `graph_buf`. It decides how often it runs, wherever it is placed."""
    order: int = 1000
    """Within a phase, lower goes first. The built-ins are all below the default."""
    options: type | None = None
    """A dataclass with a default for each field. `--set NAME.FIELD=VALUE` fills it, and the hook gets it as `options`."""
    default: bool = True
    """If false, it runs only when named, even though it is loaded."""
    targets: Sequence[str] = ()
    """If not empty, it runs without being named only for these targets."""
    fast_math: bool = False
    """Whether it runs without being named only under `--fast-math`."""
    device_type: str | None = None
    """Such as "GPU". If no node is on such a device, it is skipped with a warning."""
    disables: Sequence[str] = ()
    """Optimizers to leave out when this one runs, unless the user names them."""
    before: Sequence[str] = ()
    """Optimizers that it must run before, if they run.

    It moves no further than necessary, into another phase if need be. An order given with `--passes` takes precedence.
    """
    after: Sequence[str] = ()
    """The same for optimizers that it must run after."""
    requires: Sequence[str] = ()
    """Optimizers that run whenever it does, and before it unless `before` names them too. They cannot be disabled."""
    within_profile: bool = False
    """Whether its safe edits are held to the target's profile, and in a model that can be trained, to its gradients."""
    checks_nodes: bool = False
    """If true, the host does not check its nodes' attributes and shapes, as when a later step repairs them."""
    wakes_on: "Sequence[str | Trait]" = ()
    """If not empty, it is called only for a graph that has one of these ops or traits, or "functions"."""
    tolerance: float | None = None
    """If it is lossy, the error that verification allows by default when it runs."""
    roles: Sequence[str] = ()
    """Each `Role` that it has, and the fields of TP_OptimizerConfigs with which a native plugin turns it off."""
    module: str | None = None
    """In a bundle: the module that has its `optihost_optimize` and any class `Options`.

    That is imported only when the optimizer is called, is given a setting or names no phase.
    """


@dataclass(frozen=True)
class Alternative:
    """What `optihost_alternatives` offers: a change to a run's options, which `tune` keeps if the model gets faster."""

    name: str
    """Its name in the table that `tune` prints."""
    _: KW_ONLY
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Optimizers' options, as {"name.option": value}. A list adds to that of an alternative that has been kept."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Values for `weights` and `fast_math`."""
    lossy: bool = False
    """Whether it is tried only if the user gives a tolerance or a metric."""
    needs: str = ""
    """What a machine must have to run the result, such as "the kernels in libmine.so"."""
    order: int = 0
    """Lower is tried first. The built-in ones are above the default."""

    def __post_init__(self) -> None:
        for name in ("enable", "disable"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))


@dataclass(frozen=True)
class Quantization:
    """What `Item.quantize` takes: one way to make layers compute with fewer bits."""

    name: str
    layers: Mapping[str, float]
    """The name and the rough work of each layer that it can rewrite, in the order in which they run."""
    unsuited: Mapping[str, str]
    """Other layers that stay in float, each with the reason, for the report."""
    rewrite: Callable[[Any, Any, frozenset[str]], None]
    """Takes the graph or a copy of it, its `Item`, and the names of the layers to rewrite."""
