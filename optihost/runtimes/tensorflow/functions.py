"""Calling a SavedModel that has no signature: it is saved again, with a signature for each of its functions."""

import collections
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optihost.io.formats.protos import Message
from optihost.runtimes.tensorflow import runtime, subjects
from optihost.runtimes.tensorflow.subjects import Subject


def function_paths(subject: Subject) -> list[tuple[str, ...]]:
    """The attributes that lead to each traced function. Those below an object with functions are parts of these."""
    nodes = subject.meta.object_graph_def.nodes
    found, seen = [], {0}
    queue: collections.deque[tuple[Message, tuple[str, ...]]] = collections.deque([(nodes[0], ())] if nodes else [])
    while queue:
        node, path = queue.popleft()
        children = [child for child in node.children if child.node_id not in seen and child.node_id < len(nodes)]
        seen.update(child.node_id for child in children)
        own = [child.local_name for child in children if _is_traced(nodes[child.node_id])]
        if node.WhichOneof("kind") == "user_object":  # a table's functions create it and fill it
            found += [(*path, name) for name in own]
            queue += [] if own else [(nodes[child.node_id], (*path, child.local_name)) for child in children]
    return found


def _is_traced(node: Message) -> bool:
    return bool(node.function.concrete_functions) or node.HasField("bare_concrete_function")


def as_signatures(subject: Subject, paths: list[tuple[str, ...]]) -> Subject:
    """The model with a signature for each trace of those functions that it has. Raises Refusal."""
    tf = runtime.tensorflow()
    folder = Path(tempfile.mkdtemp(prefix="optihost-"))
    try:
        with runtime.plain_functions(), runtime.refusals():
            root = tf.Module()
            root.model = tf.saved_model.load(str(subject.folder), tags=subject.tags)
            signatures = {key: _flat(tf, trace) for path in paths for key, trace in _traces(tf, root.model, path)}
            tf.saved_model.save(root, str(folder), signatures)
        [saved] = subjects.load(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(saved, shutil.rmtree, folder, ignore_errors=True)
    return saved


def _traces(tf: Any, model: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    found = model
    for name in path:
        found = tf.train.TrackableView.children(found, save_type="savedmodel", cache={}).get(name)
        if found is None:
            return
    # A key that starts with two underscores is taken for one of TensorFlow's own.
    key = f"function {'.'.join(path)}"
    for index, trace in enumerate(getattr(found, "concrete_functions", [found])):
        yield f"{key} {index + 1}" if index else key, trace


def _flat(tf: Any, trace: Any) -> Any:
    """A function from named tensors to named tensors, as a signature must be."""
    structure = trace.structured_input_signature
    leaves = tf.nest.flatten(structure, expand_composites=True)
    specs = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, tf.TensorSpec)}
    names = [spec.name for spec in specs.values()]

    def call(*tensors: Any) -> dict[str, Any]:
        given = dict(zip(specs, tensors, strict=True))
        filled = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
        arguments, keywords = tf.nest.pack_sequence_as(structure, filled, expand_composites=True)
        results = tf.nest.flatten(trace(*arguments, **keywords), expand_composites=True)
        return {f"output_{index}": each for index, each in enumerate(results) if each is not None}

    named = [
        tf.TensorSpec(
            spec.shape, spec.dtype, spec.name if spec.name and names.count(spec.name) == 1 else f"input_{index}"
        )
        for index, spec in specs.items()
    ]
    return tf.function(call, autograph=False).get_concrete_function(*named)
