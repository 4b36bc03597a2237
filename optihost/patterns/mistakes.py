"""Finds the parts of a pattern that can never match: an unknown op or attribute, or a wrong number of inputs."""

from collections.abc import Iterator

from optihost.errors import suggest
from optihost.ir.graph.graph import Graph
from optihost.ops import signatures
from optihost.ops.signatures import Signature
from optihost.patterns.syntax import Op, Pattern, Rest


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
    count = sum(not isinstance(part, Rest) for part in pattern.inputs)
    is_open = count < len(pattern.inputs)
    if not any(_takes(signature, count, is_open) for signature in found):
        names = [each.name + "..." * bool(each.number_attr or each.type_list_attr) for each in found[0].inputs]
        hint = " Write `...` for the inputs that do not matter." if count < len(names) else ""
        yield f"{found[0].name} takes the inputs ({', '.join(names)}), and the pattern gives it {count}.{hint}"


def _takes(signature: Signature, count: int, is_open: bool) -> bool:
    """Whether a node can have this many inputs, or more if the pattern `is_open`."""
    least = {attr.name: attr.minimum for attr in signature.proto.attr}
    lists = [name for each in signature.inputs if (name := each.number_attr or each.type_list_attr)]
    fewest = len(signature.inputs) - len(lists) + sum(least.get(name, 0) for name in lists)
    return (is_open or count >= fewest) and (bool(lists) or count <= fewest)
