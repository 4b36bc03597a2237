"""Makes a SavedModel of a GraphDef or a .meta file, with a signature of its inputs and outputs."""

from optihost.errors import InputError
from optihost.io.formats.checkpoint import Bundle, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.ir.graph.interface import Interface, release, split_name
from optihost.models import collections, signatures
from optihost.models.base import Model
from optihost.models.extraction import RESTORE
from optihost.models.freezing import VARIABLE_OPS
from optihost.models.freezing.reach import Reach
from optihost.models.meta_graph import MetaGraph, MetaGraphDef
from optihost.models.meta_model import MetaModel
from optihost.models.saved import SavedModel
from optihost.models.serving.entry import add_signature, placeholders
from optihost.models.tables import table_initializers
from optihost.models.wording import listed
from optihost.pipeline.task import Task

_MAIN_OP = "saved_model_main_op"


def as_saved_model(model: Model, task: Task) -> SavedModel:
    """Takes a prepared model, and uses it up."""
    graph = model.graph.copy()
    release(graph)
    if isinstance(model, MetaModel):
        meta, checkpoint, ends = MetaGraph(model.only().proto, graph), _leftovers(model), model.only().named
    else:
        meta, checkpoint, ends = MetaGraph(MetaGraphDef(), graph), None, model.interface
    meta.warnings = [line for part in model.parts for line in part.warnings]
    meta.is_altered = model.parts[0].is_altered
    meta.notes = [note for note in model.notes if not note.startswith(("Before first use", "Restore what was not"))]
    meta.proto.meta_info_def.tags[:] = meta.tags or ["serve"]
    if ends.outputs or not meta.signatures:
        with graph._trusting_variables():
            add_signature(meta, ends)
    served = meta.served()
    _check_values(meta, served, checkpoint)
    _add_main_op(meta, served)
    meta.named = Interface(preserve=tuple(task.selection.preserve))
    meta.derive_interface(trainable=model.interface.trainable)
    wrapped = SavedModel.around(meta, checkpoint)
    wrapped.original_bytes = model.original_bytes
    return wrapped


def _leftovers(model: MetaModel) -> Revision | None:
    """All that the saver still restores."""
    checkpoint = model.checkpoint
    if checkpoint is None or model.restored_keys == frozenset():
        return None
    if not isinstance(checkpoint, Bundle | Revision) and not len(model.graph.rows("RestoreV2")):
        raise InputError(f"the checkpoint {checkpoint.prefix} is in a format too old for a SavedModel. Add --freeze.")
    return Revision(checkpoint, model.restored_keys or checkpoint.types, {})


def _check_values(meta: MetaGraph, served: Interface, checkpoint: Checkpoint | None) -> None:
    variables = Reach(meta.graph, served.outputs).nodes(*VARIABLE_OPS)
    if variables and checkpoint is None and RESTORE not in meta.graph:
        names = listed([node.name for node in variables], 5)
        raise InputError(
            f"the variables {names} have no values for a SavedModel. Name their checkpoint with --checkpoint."
        )


def _add_main_op(meta: MetaGraph, served: Interface) -> None:
    """A loader runs this one op, where the user of a GraphDef would have run each initializer."""
    graph = meta.graph
    if signatures.INIT_KEY in meta.proto.signature_def or collections.nodes(
        meta.proto, graph, _MAIN_OP, "legacy_init_op"
    ):
        return
    names = [*meta.initializers(), *table_initializers(graph, served), *meta.present([RESTORE])]
    steps = [graph[split_name(name)[0]] for name in dict.fromkeys(names)]
    if paths := [node.name for node in placeholders(steps, set())]:
        raise InputError(
            f"its tables are filled from {listed(paths)}, which no loader feeds. Pin that with --input-value."
        )
    if steps:
        main = graph.builder().node("NoOp", name="main_op", after=steps)
        meta.proto.collection_def[_MAIN_OP].node_list.value.append(main.name)
