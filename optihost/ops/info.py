"""All that is known of an op apart from any node: its declared traits, and what TensorFlow itself has shown."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optihost.io.formats.dtypes import DType
from optihost.ops import registry
from optihost.ops.traits import CAREFUL, NO_TRAITS, Trait, satisfies

NEWEST = 2474
"""The GraphDef version of the release that the tables follow. What no older release is known to have dates from it."""

_INERT = {"raises": False, "shares": False}  # true of an op without inputs or state


@dataclass(frozen=True)
class OpInfo:
    """What is known about an op and its CPU kernels. Use it to check that TensorFlow can run a node before you build it."""

    name: str
    traits: Trait = CAREFUL
    cpu_kernels: tuple[Mapping[str, frozenset[DType]], ...] = ()
    """For each of TensorFlow's own CPU kernels, the types that it takes, by attribute."""
    max_rank: int | None = 0
    """The highest rank that its CPU kernel takes whatever the sizes are, or None if it has no limit."""
    imprecise_types: frozenset[DType] = frozenset({DType.float16, DType.bfloat16})
    """The half types in which its CPU kernel loses more digits than one rounding of the result does."""
    since: int = NEWEST
    """The GraphDef version from which every release has it."""
    attrs_since: Mapping[str, int] = field(default_factory=dict)
    """The same for each attribute that came later than the op."""

    def has(self, *traits: Trait) -> bool:
        return satisfies(self.traits, traits)

    def runs_on_cpu(self, rank: int | None = None, **attrs: Any) -> bool:
        """Whether a CPU kernel takes this rank and these type attributes, such as `T=DType.float16`."""
        if rank is not None and self.max_rank is not None and rank > self.max_rank:
            return False
        return any(
            all(attrs[name] in types for name, types in kernel.items() if isinstance(attrs.get(name), DType))
            for kernel in self.cpu_kernels
        )


@functools.cache
def _table(name: str) -> Mapping[str, Any]:
    table: Mapping[str, Any] = json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())["ops"]
    return table


def _types(names: str) -> frozenset[DType]:
    return frozenset([DType[name] for name in names.split()])


@functools.lru_cache(maxsize=4096)
def traits_of_op(name: str) -> Trait:
    probed = _INERT if name in ("Const", "NoOp") else _table("probed").get(name, {})
    raises = Trait.CAN_RAISE if probed.get("raises", True) else NO_TRAITS
    shares = Trait.SHARES_MEMORY if probed.get("shares", True) else NO_TRAITS
    return registry.declared_traits().get(name, NO_TRAITS) | raises | shares


def causes_of_errors(name: str) -> Mapping[str, str] | None:
    """For each argument whose values can make an op raise, the kinds of type for which they can. None if unknown."""
    causes: Mapping[str, str] | None = _table("probed").get(name, {}).get("raises")
    return causes


@functools.lru_cache(maxsize=4096)
def op_info(name: str) -> OpInfo:
    """The `OpInfo` of one of TensorFlow's ops. Any other op can raise, may share memory and has no CPU kernel."""
    probed, history = _table("probed").get(name, {}), _table("history").get(name, {})
    kernels = _table("cpu_kernels").get(name, ())
    return OpInfo(
        name,
        traits_of_op(name),
        tuple([{attr: _types(names) for attr, names in kernel.items()} for kernel in kernels]),
        probed.get("max_rank", OpInfo.max_rank),
        _types(probed["imprecise"]) if "imprecise" in probed else OpInfo.imprecise_types,
        history.get("", NEWEST),
        {attr: version for attr, version in history.items() if attr},
    )


@functools.lru_cache(maxsize=256)
def ops_with(*traits: Trait) -> frozenset[str]:
    """TensorFlow's ops that have all of these traits. `A | B` asks for either."""
    is_declared = any(not each & CAREFUL for each in traits)
    names = registry.declared_traits() if is_declared else _table("cpu_kernels")
    return frozenset([name for name in names if satisfies(traits_of_op(name), traits)])
