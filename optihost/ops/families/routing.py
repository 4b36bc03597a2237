"""Ops that hand a tensor on unchanged, and those of control flow."""

import functools

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ops.facts import Fact, Shape, common
from optihost.ops.guards import require
from optihost.ops.registry import Attrs, declare, evaluator, keeps_shape, shape_rule
from optihost.ops.traits import Trait

_COPIES = ("Identity", "StopGradient", "PreventGradient")

declare(Trait.IDENTITY, "Identity", "StopGradient", "PreventGradient", "Snapshot")
declare(Trait.MOVES_DATA, "IdentityN")
declare(Trait.STOPS_GRADIENT, "StopGradient")
declare(Trait.DEBUG, "CheckNumerics", "CheckNumericsV2", "Print")
declare(Trait.DEBUG, "DebugIdentity", "DebugIdentityV2", "DebugIdentityV3", "DebugGradientIdentity")
declare(Trait.ROUTES | Trait.SWITCH, "Switch", "RefSwitch", "_SwitchN")
declare(Trait.ROUTES | Trait.MERGE, "Merge", "RefMerge", "_XlaMerge")
declare(Trait.ROUTES | Trait.ENTER, "Enter", "RefEnter")
declare(Trait.ROUTES | Trait.NEXT_ITERATION, "NextIteration", "RefNextIteration")
declare(Trait.ROUTES | Trait.EXIT, "Exit", "RefExit")
declare(Trait.ROUTES, "LoopCond", "ControlTrigger")
declare(Trait.PLACEHOLDER, "Placeholder", "PlaceholderV2")
declare(Trait.WHILE, "While", "StatelessWhile")
declare(Trait.CONDITIONAL, "If", "StatelessIf", "Case", "StatelessCase")


@shape_rule(*_COPIES, "Snapshot", "Enter", "Exit", "NextIteration", "LoopCond", "RefIdentity", "RefEnter", "RefExit")
def _same(attrs: Attrs, x: Fact) -> Fact:
    return x


@evaluator(*_COPIES)
def _copy(attrs: Attrs, x: Array) -> Array:
    return x


@evaluator("Snapshot")
def _snapshot(attrs: Attrs, x: Array) -> Array:
    require(attrs["T"] is not DType.string)
    return x


keeps_shape("CheckNumerics", "CheckNumericsV2", "Print", "GuaranteeConst", "DeepCopy")


@shape_rule("IdentityN")
def _all_same(attrs: Attrs, *inputs: Fact) -> list[Fact]:
    return list(inputs)


@evaluator("IdentityN")
def _copy_all(attrs: Attrs, *inputs: Array) -> list[Array]:
    return list(inputs)


@shape_rule("EnsureShape")
def _ensured(attrs: Attrs, x: Fact) -> Fact | Shape:
    promised: Shape = attrs["shape"].dims
    if promised is None or x.shape is None:
        return x if promised is None else promised
    return tuple(dim if size is None else size for dim, size in zip(x.shape, promised, strict=True))


@shape_rule("Switch", "RefSwitch")
def _switch(attrs: Attrs, data: Fact, predicate: Fact) -> list[Fact]:
    return [data, data]


@shape_rule("Merge")
def _merge(attrs: Attrs, *inputs: Fact) -> list[Fact | Shape]:
    return [functools.reduce(common, inputs), ()]
