"""Keeps the functions that TensorFlow optimizes within a block apart from those that it optimizes outside.

TensorFlow caches a function's kernel by the configuration that it is called with, so calls within a block get one of
their own. A new kernel restarts its seeded random ops, so a function that has any keeps the kernel of its first call.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.eager import context

_ANY_SIZE = -1  # by default Grappler skips a graph of fewer than four nodes
_last = threading.local()


def intercept(current: Callable[[], tuple[int, ...]]) -> contextlib.ExitStack:
    """Until the stack is closed, tag function calls with the numbers of the `current` blocks."""
    as_attrs, start_session = context.FunctionCallOptions.as_attrs, session.BaseSession.__init__

    def tagged_attrs(self: Any) -> Any:
        attrs = as_attrs(self)
        if tf.executing_eagerly():  # in a trace, the tag would be kept in the graph
            _last.blocks = blocks = current()
            caller = sys._getframe(1)
            is_call = caller.f_code is context.Context.call_function.__code__
            if blocks and not (is_call and _is_seeded(tf.compat.as_str(caller.f_locals["name"]))):
                attrs["config_proto"] = _tagged(attrs["config_proto"], blocks)
        return attrs

    def start_any_size(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        if config is None or isinstance(config, tf.compat.v1.ConfigProto):
            config = _any_size((context.context().config if config is None else config).SerializeToString())
        start_session(self, target, graph, config)

    undo = contextlib.ExitStack()
    undo.callback(setattr, context.FunctionCallOptions, "as_attrs", as_attrs)
    undo.callback(setattr, session.BaseSession, "__init__", start_session)
    context.FunctionCallOptions.as_attrs, session.BaseSession.__init__ = tagged_attrs, start_any_size
    return undo


def tag_of_this_call() -> tuple[int, ...] | None:
    """The blocks that this thread's function call began in, or None if it is in no such call."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not context.Context.call_function.__code__:
        frame = frame.f_back
    return None if frame is None else getattr(_last, "blocks", ())


@functools.lru_cache(maxsize=4096)
def _is_seeded(name: str) -> bool:
    """Whether a function, or one that it calls, has a random op with a seed. No two functions get the same name."""
    runtime = context.context()
    if not runtime.has_function(name):
        return False
    callees = set()
    for node in runtime.get_function_def(name).node_def:
        if any(key in node.attr and node.attr[key].i for key in ("seed", "seed2")):
            return True
        callees |= {node.op, *(each.name for attr in node.attr.values() for each in (attr.func, *attr.list.func))}
    return any(map(_is_seeded, callees - {name, ""}))


def _any_size(serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    rewriter = config.graph_options.rewrite_options
    rewriter.min_graph_nodes = rewriter.min_graph_nodes or _ANY_SIZE
    return config


@functools.lru_cache(maxsize=64)
def _tagged(serialized: bytes, blocks: tuple[int, ...]) -> Any:
    config = _any_size(serialized)
    # Grappler passes over a custom optimizer that it does not know.
    config.graph_options.rewrite_options.custom_optimizers.add(name=f"optihost{list(blocks)}")
    return config.SerializeToString(deterministic=True)
