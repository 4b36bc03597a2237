"""Finds the parts of a pattern that can never match: an unknown op, a wrong attribute, or a wrong number of inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

from optihost.errors import suggest
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ops import signatures
from optihost.ops.signatures import Signature
from optihost.patterns.attributes import Attr
from optihost.patterns.rules import Rule
from optihost.patterns.syntax import Op, Pattern, Rest

_WINDOWS = ("strides", "dilations", "ksize", "ksizes", "rates")
_PLAIN = {"int": (int, float), "float": (int, float), "bool": (int,), "string": (str,)}


def check_rules(given: Sequence[Any]) -> None:
    """Raises TypeError unless these arguments of `rules` are rules."""
    for each in given:
        if isinstance(each, list | tuple | set):
            raise TypeError("`rules` takes each rule as an argument: write rules(first, second), or rules(*a_list)")
        if not isinstance(each, Rule):
            name = getattr(each, "__name__", type(each).__name__)
            raise TypeError(f"{name!r} is not a rule. Put a line such as @rule(op.Relu(var.x)) above its function")


def mistakes(pattern: Pattern, graph: Graph) -> Iterator[str]:
    """A sentence for each. The graph tells which functions and custom ops there are."""
    if isinstance(pattern, Op):
        for name in pattern.kinds:
            if isinstance(name, str) and graph.signature(name) is None and not len(graph.rows(name)):
                known = [*signatures.table(), *graph._store.custom_ops, *graph.op_counts()]
                yield f"there is no op {name!r}.{suggest(name, known) or ' Declare a custom op with optihost_ops.'}"
        # Of several ops, it is enough that one can match.
        found = [signature for name in sorted(pattern.ops) if (signature := graph.signature(name))]
        if found and len(found) == len(pattern.ops):
            yield from _misfits(pattern, found)
    for part in pattern._parts():
        if isinstance(part, Pattern):
            yield from mistakes(part, graph)


def _misfits(pattern: Op, found: list[Signature]) -> Iterator[str]:
    what = " or ".join(kind if isinstance(kind, str) else f"a {kind.name} op" for kind in pattern.kinds)
    declared = {name for signature in found for name in signature.attr_types}
    for name in pattern.attrs:
        if name not in declared and not name.startswith("_"):
            hint = suggest(name, declared) or f" It has {', '.join(sorted(declared)) or 'none'}."
            yield f"{what} has no attribute {name!r}.{hint}"
        elif name in declared:
            advice = [_better(each, name, pattern.attrs[name]) for each in found if name in each.attr_types]
            if all(advice):
                yield f"no {what} has {name}={pattern.attrs[name]!r}. {advice[0]}."
    count = sum(not isinstance(part, Rest) for part in pattern.inputs)
    is_open = count < len(pattern.inputs)
    if not any(_takes(signature, count, is_open) for signature in found):
        names = [each.name + "..." * bool(each.number_attr or each.type_list_attr) for each in found[0].inputs]
        hint = " Write `...` for the inputs that do not matter." if count < len(names) else ""
        yield f"{found[0].name} takes the inputs ({', '.join(names)}), and the pattern gives it {count}.{hint}"


def _better(signature: Signature, name: str, wanted: Any) -> str | None:
    """What to write for an attribute, if no node can have this value."""
    kind = signature.attr_types[name]
    if wanted is None or callable(wanted) or isinstance(wanted, Attr):
        return None
    if isinstance(wanted, Pattern):
        return f"To capture an attribute, write {name}=attr.{name}"
    if kind == "type":
        if wanted in list(DType):
            return None
        return f"Write {name}=optihost.DType.{wanted if wanted in list(DType.__members__) else 'float32'}"
    if kind.startswith("list"):
        items = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
        rank = 5 if "3D" in signature.name or "Volume" in signature.name else 4
        if name in _WINDOWS and signature.name != "Conv" and len(items) != rank:
            inner = items if len(items) == rank - 2 else (items or [1])[:1] * (rank - 2)
            return f"It has a number for each axis, the batch and the channels too: write {name}={[1, *inner, 1]}"
        if kind == "list(string)" and any(isinstance(item, bytes) for item in items):
            return "Write its items as str, not bytes"
        return None if isinstance(wanted, list | tuple) else f"It is a list: write {name}={items}"
    allowed = [
        each.decode() for attr in signature.proto.attr if attr.name == name for each in attr.allowed_values.list.s
    ]
    if allowed and wanted not in allowed:
        text = (wanted.decode() if isinstance(wanted, bytes) else str(wanted)).upper()
        return "Write " + " or ".join(f"{name}={each!r}" for each in ([text] if text in allowed else allowed))
    if kind in _PLAIN and not isinstance(wanted, _PLAIN[kind]) and not hasattr(wanted, "dtype"):
        return f"It is of type {_PLAIN[kind][0].__name__ if kind == 'string' else kind}"
    return None


def _takes(signature: Signature, count: int, is_open: bool) -> bool:
    """Whether a node can have this many inputs, or more if the pattern `is_open`."""
    least = {attr.name: attr.minimum for attr in signature.proto.attr}
    lists = [name for each in signature.inputs if (name := each.number_attr or each.type_list_attr)]
    fewest = len(signature.inputs) - len(lists) + sum(least.get(name, 0) for name in lists)
    return (is_open or count >= fewest) and (bool(lists) or count <= fewest)
