"""Rewrites a model's warm-up requests for its new signatures. One that fails would stop a server from loading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from optihost.io.formats.protos import Message, filter_list
from optihost.ir.graph.interface import split_name
from optihost.models.meta_graph import MetaGraph
from optihost.models.shape_guards import reshaped_inputs
from optihost.models.signatures import DEFAULT_KEY, dims, fits


@dataclass(frozen=True)
class Accepted:
    """What a request to one signature must keep to."""

    inputs: dict[str, tuple[int | None, ...] | None]
    optional: frozenset[str]
    outputs: frozenset[str]
    reshaped: frozenset[str] = field(compare=False)
    """The inputs whose guards take other shapes than the declared one."""


def served(metas: Sequence[MetaGraph]) -> MetaGraph:
    """The meta graph that a server loads."""
    return next((each for each in metas if each.tags == ("serve",)), metas[0])


def accepted(metas: Sequence[MetaGraph]) -> dict[str, Accepted]:
    meta = served(metas)
    reshaped = reshaped_inputs(meta.graph)
    return {
        name: Accepted(
            {key: dims(info.tensor_shape) for key, info in definition.inputs.items()},
            frozenset(definition.defaults),
            frozenset(definition.outputs),
            frozenset(key for key, info in definition.inputs.items() if split_name(info.name)[0] in reshaped),
        )
        for name, definition in meta.proto.signature_def.items()
        if name in meta.signatures
    }


@dataclass(frozen=True)
class Change:
    """How a model's signatures have changed."""

    old: Mapping[str, Accepted]
    new: Mapping[str, Accepted]
    renamed: Mapping[str, str]
    moved: Mapping[str, Mapping[str, str | None]]
    """What optimizers have then made of the inputs of some signatures."""

    def follow(self, log: Message) -> bool:
        """Rewrite a PredictionLog. False if the new model would not take it."""
        kind = log.WhichOneof("log_type")
        if kind is None:
            return False
        entry = getattr(log, kind)
        entry.ClearField("response")  # a server does not read it, and it has the old outputs
        if kind == "predict_log":
            return self._follow_predict(entry.request)
        if kind == "predict_streamed_log":
            return all(map(self._follow_predict, entry.request))
        if kind == "multi_inference_log":
            filter_list(entry.request.tasks, self._is_unchanged)
            return bool(entry.request.tasks)
        return self._is_unchanged(entry.request)

    def _is_unchanged(self, request: Message) -> bool:
        """A request of examples has no keys to rewrite: the server has fixed ones for it."""
        name = request.model_spec.signature_name or DEFAULT_KEY
        return name in self.new and name not in self.moved and self.new[name] == self.old.get(name)

    def _follow_predict(self, request: Message) -> bool:
        name = request.model_spec.signature_name or DEFAULT_KEY
        if name not in self.new or name not in self.old:
            return False
        old, new = self.old[name], self.new[name]
        values = {key: value.SerializeToString(deterministic=True) for key, value in request.inputs.items()}
        request.inputs.clear()
        for old_key, value in values.items():
            renamed = self.renamed.get(old_key, old_key)
            key = self.moved[name].get(renamed) if name in self.moved else renamed
            if key is None or key not in new.inputs:
                continue  # it was pinned to a value, or removed
            request.inputs[key].ParseFromString(value)
            is_reshaped = key in new.reshaped and new.inputs[key] == old.inputs.get(old_key)
            if not is_reshaped and not fits(dims(request.inputs[key].tensor_shape), new.inputs[key]):
                return False
        fetched = [self.renamed.get(key, key) for key in request.output_filter]
        request.output_filter[:] = [key for key in fetched if key in new.outputs]
        return new.inputs.keys() <= {*request.inputs, *new.optional}
