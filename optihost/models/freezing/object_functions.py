"""Which of the object graph's functions a frozen model keeps, and which variables they are passed."""

from collections import Counter
from collections.abc import Collection, Mapping

from optihost.io.formats.checkpoint import Checkpoint
from optihost.models import objects
from optihost.models.freezing.handles import Variable, variable_of
from optihost.models.freezing.saver import Origin
from optihost.models.meta_graph import MetaGraph


class ObjectFunctions:
    def __init__(self, meta: MetaGraph, checkpoint: Checkpoint | None, origins: Mapping[Variable, Origin]) -> None:
        self._objects = found = meta.objects
        self.records = (
            objects.match_checkpoint(found, objects.read_saved(checkpoint)) if found.nodes and checkpoint else {}
        )
        """What the checkpoint holds of each object."""
        by_key: dict[str, list[Variable]] = {}
        for variable, origin in origins.items():
            for place in origin.places:
                by_key.setdefault(place.key, []).append(variable)
        self.variables: dict[int, Variable] = {}
        """The variable behind each object that is one."""
        for index, record in self.records.items():
            sharing = [variable for each in record.attributes for variable in by_key.get(each.checkpoint_key, ())]
            if found.nodes[index].HasField("variable") and len(sharing) == 1:
                self.variables[index] = sharing[0]
        self.bound: dict[tuple[str, int], Variable] = {}
        """The variable that the loader passes as each argument of a function."""
        for name, function in found.concrete_functions.items():
            first = len(meta.graph.functions[name].signature.inputs) - len(function.bound_inputs)
            for index, each in enumerate(function.bound_inputs, first):
                if each in self.variables:
                    self.bound[name, index] = self.variables[each]
        self.copies = _copies(meta, checkpoint, origins, self.bound) if checkpoint else {}
        """For each second copy of a variable, that variable. `bound` has the variable in place of its copy."""
        self.bound = {place: self.copies.get(variable, variable) for place, variable in self.bound.items()}
        children = found.nodes[0].children if found.nodes else ()
        self._methods = {child.local_name: objects.functions_of(found.nodes[child.node_id]) for child in children}

    def required(self) -> list[str]:
        """The signatures' functions, and those that set up and save resources. Without a signature, every function."""
        nodes = self._objects.nodes
        ids = list(objects.signatures(self._objects).values()) or list(range(len(nodes)))
        served = [name for each in ids for name in objects.functions_of(nodes[each])]
        return sorted({*served, *objects.resource_functions(self._objects)})

    def methods(self) -> list[str]:
        """The functions that are attributes of the model itself."""
        return sorted({name for names in self._methods.values() for name in names})

    def needs_any(self, name: str, variables: Collection[Variable]) -> bool:
        bound = self._objects.concrete_functions[name].bound_inputs
        return any(self.variables.get(each) in variables for each in bound)

    def restrict(self, functions: Collection[str], gone: Collection[Variable]) -> list[str]:
        """Take out all other functions, and these variables. Returns the model's methods that are lost."""
        found = self._objects
        ids = [index for index, variable in self.variables.items() if variable in gone]
        ids += [index for index, node in enumerate(found.nodes) if node.HasField("captured_tensor")]
        objects.remove(found, ids, found.concrete_functions.keys() - set(functions))
        objects.forget_classes(found)
        for index in ids:
            self.records.pop(index, None)
        kept = set(functions)
        lost = {method: names for method, names in self._methods.items() if not kept.issuperset(names)}
        return [method if kept.isdisjoint(names) else f"some traces of {method}" for method, names in lost.items()]


def _copies(
    meta: MetaGraph,
    checkpoint: Checkpoint,
    origins: Mapping[Variable, Origin],
    bound: Mapping[tuple[str, int], Variable],
) -> dict[Variable, Variable]:
    """Older releases of Keras 3 save every weight twice.

    Python's loader gives the functions one copy. The calls at the top level, which TensorFlow Serving runs, give the other.
    """
    pairs = {
        (bound[name, index], variable_of(value.node))
        for call in (meta.graph.nodes("StatefulPartitionedCall", top_level=True) if bound else ())
        for name in call.called_functions
        for index, value in enumerate(call.inputs)
        if (name, index) in bound and value.node.op == "VarHandleOp"
    }
    counts = Counter(variable for pair in pairs for variable in pair)

    def are_equal(*pair: Variable) -> bool:
        saved = [origins[each] for each in pair if each in origins and origins[each].key in checkpoint.types]
        tensors = [checkpoint.tensor(origin.key, origin.region) for origin in saved]
        return len(tensors) == 2 and tensors[0] == tensors[1]

    return dict(pair for pair in sorted(pairs) if counts[pair[0]] == counts[pair[1]] == 1 and are_equal(*pair))
