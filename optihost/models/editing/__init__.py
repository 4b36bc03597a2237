"""Makes the changes that an optimizer asks of a `ModelEditor`, and keeps the whole model in step with them."""

from optihost.ir.graph.model_editor import Changes
from optihost.models.base import Model, Part, Plain
from optihost.models.editing.graphs import GraphChanges
from optihost.models.editing.meta_graphs import MetaGraphChanges
from optihost.models.meta_graph import MetaGraph
from optihost.models.meta_model import MetaModel


def open_model(model: Model, part: Part, optimizer: str) -> Changes:
    if isinstance(part, Plain):
        return GraphChanges(model, part, optimizer)
    assert isinstance(model, MetaModel) and isinstance(part, MetaGraph)
    return MetaGraphChanges(model, part, optimizer)
