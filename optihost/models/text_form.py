"""The readable text form as a file: telling one by its start, reading it, and writing one that holds a whole graph."""

import re
from pathlib import Path

from optihost.errors import InputError
from optihost.io.formats import files
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.models.base import Model

_START = re.compile(r"""(?:\s|#[^\n]*\n)*+(producer \d|def\s|([\w./-]+|"[^\n]*")\s*(=|:\s*[a-z]))""")
_MOST_ELEMENTS = 1_000_000


def is_text_form(path: Path) -> bool:
    """No text protobuf opens with an assignment, or with a field that holds a word."""
    head = files.decode(files.head(path, 65536))
    return "\x12" not in head and _START.match(head) is not None


def read(path: Path) -> bytes:
    """The file's graph, as a GraphDef."""
    text = files.as_text(files.read(path), str(path)) or ""
    try:
        return Graph.parse(text).to_bytes()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def write(model: Model, shapes: bool = False) -> list[Piece]:
    """Raises InputError for a graph that could not be read back."""
    from optihost.ir.graph.text import lines

    graph, advice = model.graph, "Write a .pb file, and look at it with `optihost inspect --text`."
    if sum(node.tensor.stored_bytes for node in graph.nodes("Const") if node.tensor) > 4 * _MOST_ELEMENTS:
        raise InputError(f"the text form holds at most 4 MB of constants. {advice}")
    text = "".join(f"{line}\n" for line in lines(graph, as_file=True, shapes=shapes, most=_MOST_ELEMENTS))
    try:
        if graph.to_proto().library.gradient:
            raise InputError("its functions have gradients of their own")
        Graph.parse(text, graph._custom_ops)
    except InputError as error:
        raise InputError(f"the text form cannot hold this graph: {error}. {advice}") from None
    return [text.encode()]


def write_with_shapes(model: Model) -> list[Piece]:
    return write(model, shapes=True)
