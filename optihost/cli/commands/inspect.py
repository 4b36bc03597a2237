"""`optihost inspect`."""

import json
from typing import TYPE_CHECKING, Any

import click

from optihost.cli import helping
from optihost.errors import InputError

if TYPE_CHECKING:
    from optihost import Graph, Node
    from optihost.models.meta_graph import MetaGraph

FORMAT_VERSION = 1
_SHOWN = 40


@click.command("inspect", cls=helping.Command)
@click.argument("source", metavar="MODEL")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option("--text", "as_text", is_flag=True, help="Print the whole graph, one node to a line.")
@click.option("--shapes", "with_shapes", is_flag=True, help="The same, with each node's inferred types and shapes.")
@click.option("--tags", metavar="A,B", help="Show the meta graph with these tags. Default: the first one.")
@click.option("--verify-inputs", metavar="FILE", help="Give the cost for the shapes of these inputs.")
def command(
    source: str, tags: str | None, verify_inputs: str | None, as_json: bool, as_text: bool, with_shapes: bool
) -> None:
    """Show a model's signatures or its likely inputs and outputs, and its ops, parameters, functions and cost."""
    from optihost.ir.graph import text
    from optihost.models import model as models
    from optihost.models.meta_model import MetaModel
    from optihost.pipeline.options import Selection
    from optihost.runtimes.fetching import fetch_model

    as_text |= with_shapes
    if as_json and as_text:
        raise click.UsageError("--json and --text cannot be combined")
    with fetch_model(source) as local:
        model = models.read(local)
    metas = [] if not isinstance(model, MetaModel) else model.parts
    if tags is not None:
        if not isinstance(model, MetaModel):
            raise click.UsageError("--tags does not apply to a GraphDef")
        model.select(Selection(tags=tags))
        metas = model.parts
    graph, shapes = model.graph, {}
    if verify_inputs:
        from optihost.verification.inputs.shapes import of_model

        if not (shapes := of_model(verify_inputs, model)):
            raise InputError(f"{verify_inputs} has a value for none of the model's inputs")
    if as_text:
        for line in text.lines(graph, as_file=True, shapes=with_shapes):
            print(line)
    elif as_json:
        print(json.dumps(_describe(graph, metas, model.main_outputs(), shapes), indent=1))
    else:
        _show(_describe(graph, metas, model.main_outputs(), shapes), bool(shapes))


def _describe(
    graph: "Graph", metas: "list[MetaGraph]", outputs: list[str] | None, shapes: dict[str, Any]
) -> dict[str, Any]:
    from optihost.ir.graph.interface import terminal_nodes
    from optihost.models.serving import jax

    feeds = graph.nodes("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "IteratorGetNext", top_level=True)
    ends = [node for node in terminal_nodes(graph) if node.outputs and not node.gives_reference and node.inputs]
    tensors = [node.tensor for node in graph.nodes("Const") if node.tensor is not None]
    return {
        "format": "optihost-inspect",
        "version": FORMAT_VERSION,
        "nodes": len(graph),
        "producer": graph.producer,
        "meta_graphs": [{"tags": list(meta.tags), "signatures": _signatures(meta)} for meta in metas],
        "inputs": list(map(_tensor, feeds)),
        "outputs": list(map(_tensor, ends)),
        "parameters": sum(max(tensor.size, 0) for tensor in tensors),
        "parameter_bytes": sum(tensor.stored_bytes for tensor in tensors),
        "variables": len(graph.rows("Variable", "VariableV2", "VarHandleOp")),
        "cost": graph.cost(outputs, shapes=shapes).to_dict(),
        "ops": graph.op_counts(),
        "unknown_ops": [op for op in graph.op_counts() if graph.signature(op) is None],
        "notes": jax.remarks(graph),
        "functions": [
            {"name": name, "arguments": len(f.arguments), "results": len(f.results), "nodes": len(f.nodes())}
            for name, f in graph.functions.items()
        ],
    }


def _signatures(meta: "MetaGraph") -> dict[str, Any]:
    return {
        name: {
            side: {
                key: {"name": spec.name, "dtype": str(spec.dtype), "shape": spec.shape} for key, spec in specs.items()
            }
            for side, specs in (("inputs", signature.inputs), ("outputs", signature.outputs))
        }
        for name, signature in meta.signatures.items()
    }


def _tensor(node: "Node") -> dict[str, Any]:
    shape = node.output.shape
    dims = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
    return {"name": node.name, "op": node.op, "dtype": str(node.output.dtype), "shape": dims}


def _show(found: dict[str, Any], has_inputs: bool) -> None:
    from optihost.cli import display

    def section(headings: tuple[str, ...], rows: list[Any], numeric: tuple[int, ...] = ()) -> None:
        if rows:
            display.line("")
            display.table(headings, rows[:_SHOWN], numeric=numeric)
        if len(rows) > _SHOWN:
            display.line(f"and {len(rows) - _SHOWN:,} more, which --json lists")

    display.line(
        f"{found['nodes']:,} nodes, {len(found['functions']):,} functions, {found['variables']:,} variables, "
        f"{found['parameters']:,} parameters in constants ({found['parameter_bytes']:,} bytes)"
    )
    cost, run = found["cost"], "on the supplied inputs" if has_inputs else "with a batch of one where that is open"
    display.line(
        f"one run, {run}: {'' if cost['is_exact'] else 'roughly '}{cost['flops']:,} flops, "
        f"{cost['bytes']:,} bytes moved, {cost['peak_bytes']:,} bytes at the peak, {cost['weight_bytes']:,} in weights"
    )
    for note in found["notes"]:
        display.line(note)
    for meta in found["meta_graphs"]:
        display.line(f"meta graph with the tags: {','.join(meta['tags']) or '(none)'}")
        rows: list[Any] = [
            (name, side[:-1], key, each["name"], each["dtype"], display.shape(each["shape"]))
            for name, signature in meta["signatures"].items()
            for side, tensors in signature.items()
            for key, each in tensors.items()
        ]
        section(("signature", "side", "key", "tensor", "type", "shape"), rows)
    for side in () if any(meta["signatures"] for meta in found["meta_graphs"]) else ("inputs", "outputs"):
        rows = [(each["name"], each["op"], each["dtype"], display.shape(each["shape"])) for each in found[side]]
        section((f"likely {side}", "op", "type", "shape"), rows)
    unknown = found["unknown_ops"]
    section(("op", "nodes"), [(op + " (unknown)" * (op in unknown), n) for op, n in found["ops"].items()], (1,))
    section(("function", "arguments", "results", "nodes"), [tuple(f.values()) for f in found["functions"]], (1, 2, 3))
