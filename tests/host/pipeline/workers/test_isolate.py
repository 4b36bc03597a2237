"""`--isolate`: Python plugins in a worker process."""

import importlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from pathlib import Path

import pytest
from support import cli

import optihost
from optihost import Graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")

GRAPH = Graph.parse("""
    x = Placeholder(dtype=float32, shape=<?, 3>)
    a = Sin(x)
    b = Sin(a)
    c = Sin(float32[2]{1.0, 2.0})
    s = Shape(b)
    y = Reshape(b, s)
    z = Neg(c)
""")

RICH = """
    import dataclasses, warnings
    import optihost
    from optihost.patterns import op, rule, rules, var

    @dataclasses.dataclass
    class Options:
        factor: int = 2

    def optihost_describe():
        return optihost.Optimizer(name="scaler", phase=optihost.Phase.PREPARE, options=Options)

    def optihost_ops():
        yield optihost.CustomOp(
            "Scale", ["x: T"], ["y: T"], ["T: type", "factor: int"], pure=True,
            shape=lambda attrs, x: x.shape, evaluate=lambda attrs, x: x * attrs["factor"],
        )

    @rule(op.Sin(var.x))
    def scale(build, x, options):
        return build.Scale(x, factor=options.factor)

    def optihost_optimize(graph, item, options):
        rules(scale)(graph, item, options)
        item.warn(f"careful with {item.fetch} for {item.target}")
        warnings.warn("old style", FutureWarning)

    def optihost_after_pass(record, graph, item):
        item.note(f"{record.name} left {len(graph)}")
"""

BYTES = """
    def optihost_optimize(graph_buf, item):
        print("looking up", item.lookup("Scale").name)
        return graph_buf.replace(b"Neg", b"Abs")
"""

HANG = """
    import os, pathlib, re, subprocess
    def hang():
        child = subprocess.Popen(["sleep", "600"]) if {child} else None
        pathlib.Path("pids.new").write_text(f"{{os.getpid()}} {{child.pid if child else ''}}")
        os.rename("pids.new", "pids")
        re.match("(a*)*b", "a" * 99)  # never lets go of the interpreter's lock
    {use}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    GRAPH.save("in.pb")

    def write(name, text):
        Path(name).write_text(textwrap.dedent(text))
        return name

    return write


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def is_gone(pid):
    try:
        return Path("/proc", str(pid), "stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_everything_comes_through_and_the_bytes_are_the_same(write, capsys):
    options = {"plugins": [write("rich.py", RICH), write("raw.py", BYTES)], "settings": {"scaler.factor": "3"}}
    seen = []
    for isolate in (False, True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = optihost.optimize(GRAPH, isolate=isolate, target="onnx", **options)
        report = result.report
        passes = [(each.name, each.status, each.rewrites, each.first_rewrites) for each in report.passes]
        said = [(each.category, str(each.message)) for each in caught]
        seen.append((result.to_bytes(), passes, report.warnings, report.notes, said, "".join(capsys.readouterr())))
    assert seen[0] == seen[1]
    assert ("scaler", "changed", {"scale": 3}) in [each[:3] for each in passes]
    assert (FutureWarning, "old style") in said
    # The op's shape function has removed the Reshape, and its evaluator has folded the constant.
    assert "Reshape" not in result.graph.op_counts()
    assert result.graph["z"].tensor.numpy().tolist() == [-3, -6]


def test_a_wrong_setting_or_a_broken_file_is_still_bad_input(write):
    with pytest.raises(optihost.InputError, match=r"no option 'facter'. Did you mean 'factor'"):
        optihost.optimize(GRAPH, isolate=True, plugins=[write("rich.py", RICH)], settings={"scaler.facter": 1})
    with pytest.raises(optihost.InputError, match=r"cannot be imported: ZeroDivisionError.*bad\.py, line 1"):
        optihost.optimize(GRAPH, isolate=True, plugins=[write("bad.py", "1 / 0")])


def test_modules_objects_functions_and_rules_run_in_a_worker_that_ends_with_the_run(write):
    text = """
        import os
        from optihost.patterns import op, rule, var
        def optihost_optimize(item):
            item.note(f"module {os.getpid()}")
        def function(item):
            item.note(f"function {os.getpid()}")
        class Thing:
            def optihost_optimize(self, item):
                item.note(f"{self.word} {os.getpid()}")
        @rule(op.Neg(var.x))
        def a_rule(item):
            item.note(f"rule {os.getpid()}")
    """
    write("isolated_things.py", text)
    module = importlib.import_module("isolated_things")
    thing, watched = module.Thing(), []
    thing.word = "object"

    class Observer:
        def optihost_before_pass(self, name):
            watched.append(name)

    plugins = [module, module.function, thing, module.a_rule, Observer()]
    report = optihost.optimize(GRAPH, isolate=True, plugins=plugins, passes=[], outputs="z").report
    kinds, pids = zip(*(note.split() for note in report.notes if "changed nothing" not in note), strict=True)
    assert kinds == ("module", "function", "object", "rule")
    assert watched == ["isolated_things", "function", "Thing", "a_rule"]
    assert all(map(is_gone, pids))
    with pytest.raises(optihost.InputError, match="cannot be sent to a worker process"):
        optihost.optimize(GRAPH, isolate=True, plugins=[lambda graph: None])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import ctypes\ndef optihost_optimize(graph):\n    ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("import os\nos._exit(0)", "while it was being imported, its worker process exited with status 0"),
    ],
)
def test_a_crash_is_only_that_plugins_failure(write, text, reason):
    done = cli("optimize", "in.pb", "-o", "out.pb", "--isolate", "--plugin", write("fragile.py", text))
    assert (done.returncode, Path("out.pb").exists()) == (1, False)
    assert done.stderr.startswith("error: optimizer 'fragile' failed: ")
    assert reason in done.stderr
    after = write("after.py", "def optihost_optimize(graph_buf):\n    return graph_buf.replace(b'Sin', b'Cos')")
    with pytest.warns(optihost.OptihostWarning, match=f"{reason}. It was rolled back"):
        result = optihost.optimize(GRAPH, isolate=True, keep_going=True, plugins=["fragile.py", after], passes=[])
    assert result.graph.op_counts()["Cos"] == 3


def test_an_exception_reads_the_same(write):
    plugin = write("raises.py", "def optihost_optimize(graph):\n    graph['absent']")
    messages = set()
    for isolate in (False, True):
        with pytest.raises(optihost.OptimizerError, match=r"KeyError.*raises\.py, line 2") as caught:
            optihost.optimize(GRAPH, isolate=isolate, plugins=[plugin])
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize("use", ["hang()", "optihost_optimize = hang"])
def test_cancelling_ends_a_hang_and_the_processes_that_it_started(write, use):
    plugin, cancel = write("hangs.py", HANG.format(child=True, use=use)), threading.Event()
    threading.Thread(target=lambda: (wait_until(Path("pids").exists), cancel.set())).start()
    with pytest.raises(optihost.Cancelled, match="cancelled"):
        optihost.optimize(GRAPH, isolate=True, plugins=[plugin], cancel=cancel)
    wait_until(lambda: all(map(is_gone, Path("pids").read_text().split())))


def test_the_deadline_ends_a_hang(write):
    plugin = write("hangs.py", HANG.format(child=False, use="optihost_optimize = hang"))
    with pytest.raises(optihost.Cancelled, match="deadline of 2 s"):
        optihost.optimize(GRAPH, isolate=True, plugins=[plugin], deadline=2, keep_going=True)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_worker_outlives_the_command(write, sent, status):
    plugin = write("hangs.py", HANG.format(child=False, use="optihost_optimize = hang"))
    command = [sys.executable, "-P", "-m", "optihost", "optimize", "in.pb", "-o", "out.pb", "--isolate", "--plugin"]
    with subprocess.Popen([*command, plugin], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as host:
        wait_until(Path("pids").exists)
        os.kill(host.pid, sent)
    assert (host.returncode, Path("out.pb").exists()) == (status, False)
    wait_until(lambda: is_gone(Path("pids").read_text().strip()))
