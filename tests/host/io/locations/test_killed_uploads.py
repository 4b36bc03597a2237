"""A killed upload never leaves a mix of two models that loads, and the next run completes it."""

import itertools
import os
from pathlib import Path

import pytest
from support.saved_folders import held, model_files, put

from optihost.io import locations

fsspec = pytest.importorskip("fsspec")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

OLD = model_files("Sin", ["old.txt", "both.txt"]) | {"variables/variables.index": b"old", "model.tflite": b"old"}
NEW = model_files("Cos", ["new.txt", "both.txt"]) | {"variables/variables.index": b"new"}


class Store(fsspec.get_filesystem_class("file")):
    """A folder that stands for a bucket. The process dies when it has made `left` changes."""

    protocol, local_file, left = "dying", False, -1

    @classmethod
    def _strip_protocol(cls, path):
        return os.path.abspath(os.fspath(path).removeprefix("dying://"))

    def count(self):
        Store.left -= 1
        if not Store.left:
            os._exit(9)

    def cp_file(self, *arguments, **keywords):
        super().cp_file(*arguments, **keywords)
        self.count()

    def rm_file(self, path):
        super().rm_file(path)
        self.count()


@pytest.mark.parametrize("old", [OLD, {}], ids=["over a model", "the first"])
def test_a_kill_after_any_change(tmp_path, old):
    fsspec.register_implementation("dying", Store, clobber=True)
    without_a_model = 0
    for changes in itertools.count(1):
        out = put(tmp_path / str(changes) / "out", old)
        if not (pid := os.fork()):
            try:
                Store.left = changes
                locations.publish(lambda path: put(Path(path), NEW), f"dying://{out}")
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert held(out) in (old, NEW) or "saved_model.pb" not in held(out), changes
        without_a_model += held(out) not in (old, NEW)
        locations.check_destination(f"dying://{out}")
        assert held(out) in (old, NEW), changes
        if status != 9:
            break
    assert not status and without_a_model and os.listdir(out.parent) == ["out"]
