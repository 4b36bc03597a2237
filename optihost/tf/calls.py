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

from optihost.tf.fusion import Fusion

_ANY_SIZE = -1  # by default Grappler skips a graph of fewer than four nodes
_last = threading.local()


def intercept(
    current: Callable[[], tuple[int, ...]], fusion: Callable[[tuple[int, ...]], Fusion]
) -> contextlib.ExitStack:
    """Until the stack is closed, tag function calls with the numbers of the `current` blocks, and hold back `fusion`."""
    as_attrs, start_session = context.FunctionCallOptions.as_attrs, session.BaseSession.__init__

    def tagged_attrs(self: Any) -> Any:
        attrs = as_attrs(self)
        if tf.executing_eagerly():  # in a trace, the tag would be kept in the graph
            _last.blocks = blocks = current()
            caller = sys._getframe(1)
            is_call = caller.f_code is context.Context.call_function.__code__
            name, _last.postponed = tf.compat.as_str(caller.f_locals["name"]) if blocks and is_call else "", None
            if blocks and not (name and _has(name, _is_seeded)):
                config, wanted = attrs["config_proto"], fusion(blocks)
                # Grappler leaves unfused what is yet to be differentiated, and does not tell a plugin which that is.
                if wanted is Fusion.AFTERWARDS and name and _fuses(config) and not _has(name, _differentiates):
                    _last.postponed = config
                attrs["config_proto"] = _tagged(config, blocks, wanted is Fusion.NEVER or _last.postponed is not None)
        return attrs

    def start_any_size(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        if config is None or isinstance(config, tf.compat.v1.ConfigProto):
            serialized = (context.context().config if config is None else config).SerializeToString()
            config = _adjusted(serialized, fusion(current()) is Fusion.NEVER)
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


def postponed_fusion() -> bytes | None:
    """The configuration of this thread's last function call, if Grappler has been kept from fusing for the time being."""
    return getattr(_last, "postponed", None)


def _is_seeded(node: Any) -> bool:
    return any(key in node.attr and node.attr[key].i for key in ("seed", "seed2"))


def _differentiates(node: Any) -> bool:
    return bool(node.op == "SymbolicGradient")


@functools.lru_cache(maxsize=4096)
def _has(name: str, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether a function, or one that it calls, has such a node. No two functions get the same name."""
    runtime = context.context()
    if not runtime.has_function(name):
        return False
    callees = set()
    for node in runtime.get_function_def(name).node_def:
        if is_wanted(node):
            return True
        callees |= {node.op, *(each.name for attr in node.attr.values() for each in (attr.func, *attr.list.func))}
    return any(_has(callee, is_wanted) for callee in callees - {name, ""})


@functools.lru_cache(maxsize=64)
def _fuses(serialized: bytes) -> bool:
    rewriter = tf.compat.v1.ConfigProto.FromString(serialized).graph_options.rewrite_options
    return rewriter.remapping != rewriter.OFF and not rewriter.optimizers


def _adjusted(serialized: bytes, stays_unfused: bool) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    rewriter = config.graph_options.rewrite_options
    rewriter.min_graph_nodes = rewriter.min_graph_nodes or _ANY_SIZE
    if stays_unfused:
        rewriter.remapping = rewriter.OFF
    return config


@functools.lru_cache(maxsize=64)
def _tagged(serialized: bytes, blocks: tuple[int, ...], stays_unfused: bool) -> Any:
    config = _adjusted(serialized, stays_unfused)
    # Grappler passes over a custom optimizer that it does not know.
    config.graph_options.rewrite_options.custom_optimizers.add(name=f"optihost{list(blocks)}")
    return config.SerializeToString(deterministic=True)
