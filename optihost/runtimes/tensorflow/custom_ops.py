"""Running ops that TensorFlow does not ship: by a library's kernels, or else by what a plugin has declared."""

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from optihost.errors import InputError, OptihostError, OptimizerError
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array
from optihost.ir.graph import references
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ops.custom import CustomOp
from optihost.pipeline import plugins
from optihost.pipeline.plan import Plan
from optihost.pipeline.task import Task
from optihost.pipeline.workers import abi
from optihost.runtimes import as_array
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.subjects import Subject

_MAX_NESTING = 32


@functools.cache
def load_library(path: str) -> None:
    """Register a library's ops and kernels for the life of the process. A Grappler plugin in it stays unregistered."""
    if not Path(path).is_file():
        raise InputError(f"op library {path}: no such file")
    tf = runtime.tensorflow()
    for library in abi.libraries():
        ctypes.CDLL(library._name, ctypes.RTLD_GLOBAL)  # a library need not be linked to them
    try:
        tf.load_op_library(path)
    except tf.errors.OpError as error:
        raise InputError(f"op library {path} cannot be loaded: {error.message.removeprefix(f'{path}: ')}") from None
    if register := getattr(ctypes.CDLL(path), "TF_InitKernel", None):  # for kernels that use the C interface
        register()


class CustomOps:
    """What one run knows of custom ops. Models that it has made runnable need it to stay alive."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._of_graphs: dict[str, CustomOp] = {}
        self._evaluators: list[Any] = []
        self.notes: list[str] = []

    @property
    def has_evaluators(self) -> bool:
        """Whether a Python function runs in the place of a kernel. It has no gradient."""
        return bool(self._evaluators)

    def learn(self, graph: Graph) -> None:
        self._of_graphs |= graph._store.custom_ops

    @functools.cached_property
    def _plan(self) -> Plan:
        return self._task.plan

    def runnable(self, subject: Subject) -> Subject:
        """The model, with standard ops in place of each custom op that has no kernel here but a way to do without."""
        for path in self._task.checks.op_libraries:
            load_library(os.path.abspath(path))
        if not _lacking(subject.meta.graph_def, self._of_graphs):
            return subject
        declared = self._of_graphs or {op.name: op for op in self._plan.custom_ops()}
        for path in filter(plugins.is_native, self._task.pipeline.plugins):
            load_library(os.path.abspath(path))
        lacking = _lacking(subject.meta.graph_def, declared)
        if not lacking & declared.keys():
            return subject
        graph = Graph(subject.meta.graph_def.SerializeToString(), declared.values())
        names = [name for name in declared if not _has_kernel(name)]
        for _ in range(_MAX_NESTING):  # a reference may use other custom ops
            if not [node for node in graph.nodes(*names) if self._substitute(node, declared[node.op])]:
                return subject.with_graph(graph)
        raise OptimizerError(graph.nodes(*names)[0].op, "its reference is built from itself")

    def _substitute(self, node: Node, op: CustomOp) -> bool:
        graph, inputs, types = node.graph, node.inputs, tuple(value.dtype for value in node.outputs)
        attrs, cleared = dict(node.attrs), dict.fromkeys(node.stored_attrs)
        signature = {"Tin": tuple(value.dtype for value in inputs), "Tout": types}
        if op.reference is not None:
            build = graph.builder(node)
            if inputs and node.control_inputs:
                inputs = build.node("IdentityN", inputs, after=node.control_inputs).outputs
            with _blamed(op, node):
                values = references.outputs_of(op, build, attrs, inputs)
                if (given := tuple(value.dtype for value in values)) != types:
                    raise TypeError(f"it gives ({', '.join(map(str, given))}), not ({', '.join(map(str, types))})")
            graph.update(node, op="IdentityN", inputs=values, attrs=cleared | {"T": types}, same_values=True)
            means = "its reference"
        elif op.region is not None:
            called = cleared | signature | {"f": attrs[op.region]}
            graph.update(node, op="StatefulPartitionedCall", attrs=called, same_values=True)
            means = "the region that it holds"
        elif op.evaluate is not None:
            token = self._register(op, attrs)
            graph.update(node, op="PyFuncStateless", attrs=cleared | signature | {"token": token}, same_values=True)
            means = "its evaluate function"
        else:
            return False
        if (note := f"{op.name} has no kernel here, so {means} ran in its place") not in self.notes:
            self.notes.append(note)
        return True

    def _register(self, op: CustomOp, attrs: dict[str, Any]) -> str:
        """The token by which a PyFunc node calls the op's `evaluate`."""

        def evaluate(*arrays: Array) -> Any:
            assert op.evaluate is not None
            with np.errstate(all="ignore"):  # hard inputs overflow, as they do in a kernel
                return op.evaluate(attrs, *map(as_array, arrays))

        tf = runtime.tensorflow()
        with tf.Graph().as_default() as holder:  # the token is valid for as long as this graph lives
            tf.numpy_function(evaluate, [], tf.float32)
        self._evaluators.append(holder)
        token: str = holder.get_operations()[-1].get_attr("token").decode()
        return token


@contextlib.contextmanager
def _blamed(op: CustomOp, node: Node) -> Iterator[None]:
    try:
        yield
    except OptimizerError:
        raise
    except Exception as error:
        reason = f"the reference of the custom op {op.name} fails at {node.name!r}: {plugins.explain(error)}"
        raise OptihostError(reason) from error


def _has_kernel(op: str) -> bool:
    kernels = importlib.import_module("tensorflow.python.framework.kernels")
    return any(kernel.device_type == "CPU" for kernel in kernels.get_registered_kernels_for_op(op).kernel)


def _lacking(graph_def: Message, declared: Collection[str]) -> set[str]:
    """The ops of a graph that TensorFlow does not know, and the declared ones that it knows but cannot run."""
    registry = importlib.import_module("tensorflow.python.framework.op_def_registry")
    functions = graph_def.library.function
    ops = {node.op for nodes in (graph_def.node, *(function.node_def for function in functions)) for node in nodes}
    ops -= {function.signature.name for function in functions}
    return {op for op in ops if registry.get(op) is None or (op in declared and not _has_kernel(op))}
