"""What optihost changes in its caller's process is put back, in whatever order threads end."""

import os
import threading
import warnings

import pytest

from optihost.pipeline.workers.importing import no_stderr
from optihost.pipeline.workers.process_state import no_warnings
from optihost.runtimes import Refusal, onnx
from optihost.runtimes.tensorflow import runtime


def state():
    tf = runtime.tensorflow()
    logger, options = tf.get_logger(), tf.config.optimizer.get_experimental_options()
    return os.fstat(2).st_ino, list(warnings.filters), logger.level, list(logger.filters), options


@pytest.mark.parametrize("change", [no_stderr, runtime.quiet, runtime.plain_functions])
def test_the_first_to_enter_may_be_the_first_to_leave(change):
    before, first, second = state(), change(), change()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    during = state()
    second.__exit__(None, None, None)
    assert during != before == state()


def test_another_threads_warnings_still_show():
    with warnings.catch_warnings(record=True, action="always") as shown, no_warnings():
        warnings.warn("ours", stacklevel=1)
        (thread := threading.Thread(target=warnings.warn, args=["theirs"])).start()
        thread.join()
    assert [str(each.message) for each in shown] == ["theirs"]


@pytest.mark.parametrize("chosen", [None, "0"])
def test_onnx_runtimes_telemetry_is_off_unless_the_user_has_chosen(tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": chosen} if chosen else {})
    (tmp_path / "empty.onnx").touch()
    with pytest.raises(Refusal):
        onnx.load(tmp_path / "empty.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == (chosen or "1")
