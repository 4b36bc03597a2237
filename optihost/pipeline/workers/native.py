"""The host's side of what runs on TensorFlow in a worker: `TF_InitGraph` libraries, and Grappler's own passes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optihost.errors import InputError, OptimizerError, suggest
from optihost.hooks import Optimizer
from optihost.io.formats import protos
from optihost.ops.custom import CustomOp, DefinedOp
from optihost.pipeline.workers.importing import require_tensorflow
from optihost.pipeline.workers.process import Crashed, Worker

if TYPE_CHECKING:
    from optihost.pipeline.item import Item

_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2"}
_IDLE_SECONDS = 60


@functools.cache
def _worker(library: str = "", version: tuple[int, ...] = ()) -> Worker:
    """TensorFlow takes seconds to load and one plugin for each device type, so each build of a library has a worker."""
    return Worker(_QUIET, _IDLE_SECONDS)


def _optimize(worker: Worker, name: str, graph_buf: bytes, item: "Item", **request: Any) -> bytes | None:
    request |= {
        "graph_buf": graph_buf,
        "feeds": item._input_types(),
        "fetch": item.fetch,
        "preserve": item.nodes_to_preserve,
        "device_type": item._options.device_type.upper(),
    }
    try:
        answer, failure = worker.call(item.check_cancelled, "optihost.pipeline.workers.engine:optimize", request)
    except Crashed as crash:
        answer, failure = None, str(crash)
    if failure:
        raise OptimizerError(name, failure)
    result: bytes | None = answer
    return result


def run_grappler(
    graph_buf: bytes, item: "Item", passes: Sequence[str] = (), config: Mapping[str, Any] | None = None
) -> bytes | None:
    """Let a plugin run TensorFlow's own Grappler in a worker process, and return the new bytes.

    It runs the named passes, or else Grappler's default ones. `config` sets further fields of the RewriterConfig.
    """
    require_tensorflow("running Grappler")
    rewriter = {"optimizers": list(passes), "use_plugin_optimizers": "OFF", **(config or {})}
    return _optimize(_worker(), "grappler", graph_buf, item, rewriter=rewriter, lowers=item.target == "tensorflow")


class Library:
    """A native Grappler plugin."""

    def __init__(self, path: Path, name: str, builtins: Sequence[Optimizer], check: Callable[[], None]) -> None:
        if not path.is_file():
            near = suggest(path.name, (other.name for other in path.parent.glob("*")))
            raise InputError(f"plugin {path}: no such file.{near}")
        require_tensorflow(f"the native plugin {path}")
        status = path.stat()
        self._name, self._path = name, str(path.resolve())
        self._worker = _worker(self._path, (status.st_ino, status.st_mtime_ns, status.st_size))
        try:
            device_type, unwanted, ops = self._worker.call(
                check, "optihost.pipeline.workers.engine:register", self._path
            )
        except InputError as error:
            self._worker.close()
            raise InputError(f"plugin {path} {error}") from None
        except Crashed as crash:
            raise OptimizerError(name, f"while it was being loaded, {crash}") from None
        disables = [str(each.name) for each in builtins if not set(unwanted).isdisjoint(each.roles)]
        self._description = Optimizer(device_type=device_type, disables=disables)
        self._ops: list[CustomOp] = [DefinedOp(protos.OpDef.FromString(op).name, op_def=op) for op in ops]

    def optihost_ops(self) -> list[CustomOp]:
        return self._ops

    def optihost_describe(self) -> Optimizer:
        return self._description

    def optihost_optimize(self, graph_buf: bytes, item: "Item") -> bytes | None:
        # Naming a pass that does not exist leaves the registered plugin as the only one.
        rewriter = {"optimizers": ["none"], "meta_optimizer_iterations": "ONE"}
        return _optimize(self._worker, self._name, graph_buf, item, rewriter=rewriter, library=self._path)
