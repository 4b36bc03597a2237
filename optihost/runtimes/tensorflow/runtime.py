"""TensorFlow, imported without its log noise and run without its own optimization."""

import contextlib
import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from optihost.errors import InputError
from optihost.pipeline.workers.importing import HOW_TO_INSTALL, no_stderr, require_tensorflow
from optihost.pipeline.workers.process_state import no_log, no_warnings, shared_by_threads
from optihost.runtimes import Refusal as Refusal

TIMEOUT = 120
"""Seconds after which one run of a model counts as a hang."""


def require() -> None:
    require_tensorflow("running a model")


def tensorflow() -> Any:
    """The `tensorflow` module, or an InputError that says how to get it."""
    if sys.modules.get("tensorflow") is None:
        require()
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # oneDNN rewrites graphs too, whatever the session says
        try:
            with no_stderr(), no_warnings():
                importlib.import_module("tensorflow")
        except ImportError as error:
            raise InputError(f"TensorFlow cannot be imported ({error}). {HOW_TO_INSTALL}") from None
    return importlib.import_module("tensorflow")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the deprecation notices and advice of TensorFlow's Python side."""
    with no_log(tensorflow().get_logger()), no_log(logging.getLogger("absl")), no_warnings():
        yield


def session(graph: Any, **fields: Any) -> Any:
    """A new session, so with new state, that runs a `tf.Graph` exactly as it is written."""
    v1 = tensorflow().compat.v1
    config = v1.ConfigProto(**{"allow_soft_placement": True, "operation_timeout_in_ms": TIMEOUT * 1000} | fields)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)


def serving_session(graph: Any, threads: int) -> Any:
    """A new session as serving has it, with Grappler on. The first one in a process sets the number of its threads."""
    v1 = tensorflow().compat.v1
    counts = {"intra_op_parallelism_threads": threads, "inter_op_parallelism_threads": threads}
    return v1.Session(graph=graph, config=v1.ConfigProto(allow_soft_placement=True, **counts))


def plain_calls(graph_def: Any) -> Any:
    """Turn Grappler off in a GraphDef's calls. Each has a configuration of its own, and ignores the session's."""
    v1 = tensorflow().compat.v1
    bodies = (node for function in graph_def.library.function for node in function.node_def)
    for node in (*graph_def.node, *bodies):
        if node.op in ("PartitionedCall", "StatefulPartitionedCall"):
            config = v1.ConfigProto.FromString(node.attr["config_proto"].s)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            node.attr["config_proto"].s, node.attr["config"].s = config.SerializeToString(), b""
    return graph_def


@shared_by_threads
def plain_functions() -> Iterator[None]:
    """Turn Grappler off for the `tf.function`s that are first called in the block."""
    optimizer = tensorflow().config.optimizer
    before = optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        # False would leave a mark in the configuration of every call that is traced later.
        optimizer.set_experimental_options({"disable_meta_optimizer": before or None})


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """TensorFlow's loaders raise nearly every type there is. Turn them all into `Refusal`."""
    errors = tensorflow().errors
    try:
        yield
    except Exception as error:
        if isinstance(error, Refusal | MemoryError) or type(error).__module__.startswith("optihost"):
            raise
        cause: BaseException = error
        while isinstance(cause.__context__, errors.OpError):  # the first has no Python stack pasted into it
            cause = cause.__context__
        text = str(getattr(cause, "message", None) or cause)
        text = re.sub(r"(?s)Detected at node .*?\n\n(?=\S)(?!  File)|Graph execution error:", "", text)
        text = " ".join(re.sub(r"\[\[\{\{node (.*?)\}\}\]\]", r"(at \1)", text).split())
        reason = f"{type(cause).__name__}: {text if len(text) < 400 else f'{text[:200]} ... {text[-200:]}'}"
        hopeless = (errors.DeadlineExceededError, errors.FailedPreconditionError, errors.NotFoundError)
        raise Refusal(reason, not isinstance(cause, hopeless)) from None
