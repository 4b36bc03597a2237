"""The host's contract with plugins: loading, planning, checking and stopping."""

import dataclasses
import json
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pytest
from support import cli, lines

import optihost
from optihost import CustomOp, Graph, InputError, OptihostWarning, Optimizer, OptimizerError, Phase
from optihost.patterns import op, rule, var

GRAPH = Graph.parse("""
    x = Placeholder(dtype=float32)
    a = Sin(x)
    b = Identity(a)
    y = Tanh(b)
""")

FILE = """
    import optihost

    @optihost.hookimpl
    def optihost_optimize(graph_buf):
        return graph_buf.replace(b"Sin", b"Cos")
"""


def plugin(name, optimize=lambda: None, /, **description):
    module = types.ModuleType(name)
    module.optihost_optimize, module.optihost_describe = optimize, lambda: Optimizer(**description)
    return module


def run(*plugins, graph=GRAPH, **options):
    return optihost.optimize(graph, plugins=plugins, **{"outputs": ["y"]} | options)


def ran(*plugins, **options):
    return [record.name for record in run(*plugins, **options).report.passes]


def to_cos(graph):
    for node in graph.nodes("Sin"):
        graph.replace(node, graph.builder(node).Cos(node.inputs[0]), rule="to_cos")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    GRAPH.save("in.pb")

    def write(name, text=FILE):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
        return name

    return write


# Hooks and the ways to give a plugin


def test_both_hook_forms_give_the_same_graph():
    in_place, raw = run(to_cos), run(plugin("raw", lambda graph_buf: graph_buf.replace(b"Sin", b"Cos")))
    assert lines(in_place.graph) == lines(raw.graph) == ["x = Placeholder(dtype=float32)", "a = Cos(x)", "y = Tanh(a)"]
    rewrites = [
        each.rewrites for result in (in_place, raw) for each in result.report.passes if each.name in ("to_cos", "raw")
    ]
    assert rewrites == [{"to_cos": 1}, {"raw": 1}]
    assert run(to_cos, serialize_each=True).to_bytes() == in_place.to_bytes()


@pytest.mark.parametrize(
    "optimize",
    [
        lambda graph_buf: None,
        lambda graph_buf: graph_buf,
        lambda graph_buf: optihost.GraphDef.FromString(graph_buf).SerializeToString(),
        lambda graph: None,
    ],
)
def test_doing_nothing_is_no_change(optimize):
    assert [record.status for record in run(plugin("idle", optimize), passes=[]).report.passes] == ["unchanged"]


def test_the_item():
    items = []
    graph = Graph.parse(GRAPH.to_text() + "\ndef f(v: float32):\n    r = Neg(v)\n    return r")
    options = {"inputs": ["x:0"], "outputs": ["y:0"], "preserve": ["b"], "target": "onnx", "passes": []}
    run(plugin("look", lambda item: items.append(item)), graph=graph, **options)
    [item] = items
    assert (item.feed, item.fetch, set(item.nodes_to_preserve)) == (("x",), ("y",), {"x", "y", "b"})
    assert (item.target, item.device_types) == ("onnx", {"CPU"})
    assert [item.lookup(name).inputs[0].name for name in ("Tanh", "f")] == ["x", "v"]
    assert item.lookup("Absent") is None


def test_every_way_to_give_a_plugin(write):
    class Thing:
        def optihost_optimize(self, graph):
            to_cos(graph)

    @rule(op.Sin(var.x))
    def a_rule(build, x):
        return build.Cos(x)

    bundle = types.ModuleType("bundle")
    bundle.optihost_plugins = lambda: [to_cos, plugin("optional", default=False)]
    write("given_by_name.py"), write("folder/__init__.py")
    ways = {
        "file": write("file.py"),
        "json": Path(write("sub/json.py")),
        "folder": "./folder",
        "given_by_name": "given_by_name",
        "declared": plugin("module", to_cos, name="declared"),
        "Thing": Thing(),
        "a_rule": a_rule,
        "to_cos": bundle,
    }
    for name, given in [*ways.items(), ("to_cos", to_cos)]:
        result = run(given, passes=[])
        assert [record.name for record in result.report.passes] == [name]
        assert result.graph["a"].op == "Cos"
    assert sys.modules["json"] is json


def test_an_installed_plugin_is_listed_and_runs_once_named(write):
    write("site/theirs.py")
    write("site/theirs-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    write("site/theirs-1.dist-info/entry_points.txt", "[optihost]\ncosine = theirs\nbroken = absent\n")
    script = """
        import sys; sys.path.append("site")
        import optihost
        from optihost.pipeline import plugins
        for options in ({}, {"enable": "cosine"}, {"passes": "cosine"}, {"plugins": "cosine"}):
            print(optihost.optimize("in.pb", **options).graph["a"].op, "theirs" in sys.modules)
        found, problems = plugins.third_party()
        print("cosine" in [each.name for each in found], "broken of package theirs" in "".join(problems))
    """
    done = subprocess.run([sys.executable, write("script.py", script)], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Sin False", *["Cos True"] * 3, "True True"], done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def broken(:", "cannot be imported: SyntaxError"),
        ("import sys\nsys.exit(0)", r"cannot be imported: SystemExit.*line 2"),
        ("x = 1", "implements no hook"),
        ("def optihost_optimise(graph): ...", "Did you mean 'optihost_optimize'"),
        ("def optihost_optimize(grph): ...", "grph"),
        ("def optihost_describe(): return 3", "must return an optihost.Optimizer"),
        ("def optihost_describe(): 1 / 0", "optihost_describe raised ZeroDivisionError"),
        ("def optihost_ops(): return 3", "must return optihost.CustomOp"),
        *(
            (f"import optihost\ndef optihost_describe(): return optihost.Optimizer({field})", message)
            for field, message in [
                ("phase='late'", "valid phase"),
                ("name=3", "name"),
                ("order='first'", "order"),
                ("targets=['onx']", "Did you mean 'onnx'"),
                ("options=dict", "must be a dataclass"),
                ("disables=['prun']", "'bad' disables.*Did you mean 'prune'"),
            ]
        ),
    ],
)
def test_a_plugin_that_cannot_be_loaded_is_bad_input(write, text, message):
    with pytest.raises(InputError, match=message):
        run(write("bad.py", text))


def test_unknown_and_duplicate_names_are_errors_with_suggestions(write):
    write("mine.py")
    for options, message in [
        ({"plugins": ["mnie.py"]}, "no such file. Did you mean 'mine.py'"),
        ({"plugins": ["mines"]}, "neither a file nor a module. Did you mean 'mine'"),
        ({"plugins": [dict]}, "is a class"),
        ({"passes": ["prun"]}, "Did you mean 'prune'"),
        ({"plugins": ["mine.py"], "disable": ["min"]}, "Did you mean 'mine'"),
        ({"settings": {"prun.x": 1}}, "Did you mean 'prune'"),
        ({"enable": ["prune"], "disable": ["prune"]}, "both enabled and disabled"),
        ({"plugins": [write("prune.py")]}, "two optimizers are named 'prune'.*my_prune"),
        ({"plugins": ["mine.py", write("other/mine.py")]}, "two optimizers are named 'mine'"),
    ]:
        with pytest.raises(InputError, match=message):
            optihost.optimize(GRAPH, **options)


# Options, phases and conditions


@dataclasses.dataclass(frozen=True)
class Knobs:
    size: int = 1
    fast: bool = False
    mode: Literal["a", "b"] = "a"
    names: tuple[str, ...] = ()
    limit: float | None = None


def test_options_are_typed():
    seen = []
    tuned = plugin("tuned", lambda options: seen.append(options), options=Knobs)
    run(tuned)
    run(tuned, settings={"tuned.size": "3", "tuned.fast": "yes", "tuned.names": "p,q", "tuned.limit": "0.5"})
    run(tuned, settings={"tuned": {"mode": "b"}})
    assert seen == [Knobs(), Knobs(3, True, "a", ("p", "q"), 0.5), Knobs(mode="b")]
    for key, value, message in [
        ("sise", 1, "Did you mean 'size'"),
        ("size", "x", "an integer"),
        ("mode", "c", "a or b"),
    ]:
        with pytest.raises(InputError, match=message):
            run(tuned, settings={f"tuned.{key}": value})
    with pytest.warns(OptihostWarning, match="has settings but does not run"):
        run(tuned, settings={"tuned.size": 2}, disable=["tuned"])


def test_phases_and_order():
    given = [
        plugin("last", phase=Phase.FINISH),
        plugin("before_last", phase=Phase.FINISH, order=999),
        plugin("lower", phase=Phase.LOWER),
        plugin("simplify", phase=Phase.SIMPLIFY),
        plugin("prepare", phase="prepare"),
    ]
    names = ran(*given)
    firsts = [names.index(name) for name in ("prepare", "prune", "simplify", "lower", "before_last", "last")]
    assert firsts == sorted(firsts)
    assert ran(*given[:2], passes=["last", "prune", "before_last"]) == ["last", "prune", "before_last"]


def grower(limit):
    def grow(graph):
        if len(graph.nodes("Exp")) < limit:
            graph.reroute(graph["a"].output, graph.builder(graph["a"]).Exp(graph["a"].output))

    return plugin("grow", grow, phase=Phase.SIMPLIFY)


def test_a_phase_repeats_to_a_fixed_point_within_a_bound():
    settled, endless = run(grower(3), passes=[]), run(grower(99), passes=[], max_rounds=5)
    assert [record.status for record in settled.report.passes] == ["changed"] * 3 + ["unchanged"]
    assert settled.report.notes == []
    assert endless.graph.op_counts()["Exp"] == 5
    assert endless.report.notes == ["No fixed point within 5 rounds of: grow"]


def test_targets_and_fast_math():
    given = [plugin("onnx_only", targets=["onnx"]), plugin("loose", fast_math=True)]
    assert ran(*given, passes=[]) == []
    assert ran(*given, passes=[], target="onnx", fast_math=True) == ["onnx_only", "loose"]
    assert ran(*given, passes=["onnx_only"]) == ["onnx_only"]


def test_a_device_type_limits_an_optimizer_and_its_wishes():
    gpu = plugin("gpu", device_type="GPU", disables=["remove_identities"])
    with pytest.warns(OptihostWarning, match="'gpu' was skipped"):
        assert {"gpu", "remove_identities"} & {*ran(gpu)} == {"remove_identities"}
    placed = Graph.parse(GRAPH.to_text().replace("Sin(x)", 'Sin(x) @ "/gpu:0"'))
    for options in ({"device_type": "gpu"}, {"graph": placed}):
        assert {"gpu", "remove_identities"} & {*ran(gpu, **options)} == {"gpu"}


@pytest.mark.parametrize("disables", [["prune"], "prune"])
def test_the_users_choice_wins_over_a_plugins_wish(disables):
    picky = plugin("picky", disables=disables)
    assert "prune" not in ran(picky)
    for options in ({"enable": ["prune"]}, {"passes": ["prune"]}, {"disable": ["picky"]}):
        assert "prune" in ran(picky, **options)


# Observers and custom ops


def test_an_observer_sees_each_pass_and_may_change_nothing():
    seen = []

    class Observer:
        def optihost_before_pass(self, name, graph):
            seen.append((name, graph["a"].op))

        def optihost_after_pass(self, record, graph):
            seen.append((record.status, graph["a"].op))

    class Meddler:
        def optihost_before_pass(self, graph):
            to_cos(graph)

    class Clumsy:
        def optihost_after_pass(self):
            raise ValueError("oops")

    run(Observer(), to_cos, passes=[])
    assert seen == [("to_cos", "Sin"), ("changed", "Cos")]
    with pytest.raises(OptimizerError, match=r"'Meddler' failed: .*changed the graph"):
        run(Meddler())
    with pytest.raises(OptimizerError, match=r"'Clumsy' failed: .*oops"):
        run(Clumsy())
    with pytest.warns(OptihostWarning, match="oops"):
        assert run(Clumsy(), to_cos, keep_going=True).graph["a"].op == "Cos"


def test_a_custom_op_is_opaque_until_it_is_declared_pure():
    class Declares:
        def optihost_ops(self):
            return [CustomOp("Mine", ["x: float"], ["y: float"], pure=True)]

    text = "x = Placeholder(dtype=float32)\na = Mine(x)\nb = Mine(x)\ny = Atan2(a, b)"
    graph = Graph.parse(text, custom_ops=Declares().optihost_ops()).to_bytes()
    assert run(graph=graph).graph.op_counts()["Mine"] == 2
    assert run(Declares(), graph=graph).graph.op_counts()["Mine"] == 1


# Bad results

EDIT = """
import optihost
def optihost_optimize(graph_buf):
    graph = optihost.GraphDef.FromString(graph_buf)
    x, a, *_, y = graph.node
    {}
    return graph.SerializeToString()
"""
BAD = {
    "raises": (EDIT.format("raise ValueError('oops')"), r"ValueError: oops \(bad.py, line 6\)"),
    "exits": (EDIT.format("raise SystemExit(0)"), "SystemExit"),
    "garbage": (EDIT.format("return b'\\xffjunk'"), "not a valid graph"),
    "empty": (EDIT.format("return b''"), "lost the preserved node 'y'"),
    "wrong type": (EDIT.format("return graph"), "returned a GraphDef"),
    "lost node": (EDIT.format("y.name = 'z'"), "lost the preserved node 'y'"),
    "lost port": (EDIT.format("y.op = 'NoOp'; y.ClearField('input'); y.ClearField('attr')"), "lost its output 0"),
    "changed type": (EDIT.format("y.attr['T'].type = 2"), "changed the type of 'y:0' from float32 to float64"),
    "dangling": (EDIT.format("a.input[0] = 'absent'"), "'absent'"),
    "duplicate": (EDIT.format("graph.node.append(a)"), "'a'"),
    "cycle": (EDIT.format("a.input[0] = 'y'"), "cycle"),
    "missing function": (EDIT.format("a.attr['_f'].func.name = 'absent'"), "function 'absent' is called"),
    "edits and raises": (
        "def optihost_optimize(graph):\n    graph.update(graph['a'], op='Cos')\n    raise ValueError('late')",
        "late",
    ),
    "cycle in place": (
        "def optihost_optimize(graph):\n    graph.update(graph['a'], inputs=[graph['y'].output])",
        "cycle",
    ),
}


@pytest.mark.parametrize(("text", "reason"), BAD.values(), ids=BAD)
def test_a_bad_result_stops_the_run_or_is_rolled_back(write, text, reason):
    write("bad.py", text)
    with pytest.raises(OptimizerError, match=f"optimizer 'bad' failed: .*{reason}") as caught:
        run("bad.py")
    assert caught.value.exit_status == 1
    with pytest.warns(OptihostWarning, match=f"{reason}.*rolled back"):
        result = run("bad.py", to_cos, keep_going=True)
    assert result.to_bytes() == run(to_cos).to_bytes()
    statuses = {record.name: record.status for record in result.report.passes}
    assert (statuses["bad"], statuses["to_cos"]) == ("rolled back", "changed")


def test_a_failure_on_the_command_line_leaves_the_output_as_it_was(write):
    command = ("optimize", "in.pb", "-o", write("out.pb", "old"), "--plugin", write("bad.py", BAD["garbage"][0]))
    done = cli(*command)
    assert (done.returncode, Path("out.pb").read_text(), len(done.stderr.splitlines())) == (1, "old", 1)
    assert "optimizer 'bad' failed" in done.stderr
    done = cli(*command, "--keep-going")
    assert (done.returncode, Graph.load("out.pb")["a"].op) == (0, "Sin")
    assert "warning: optimizer 'bad' failed" in done.stderr


# Stopping, and threads


def test_the_deadline_and_the_cancel_token_stop_even_a_run_that_keeps_going():
    cancel = threading.Event()

    def edits_for_ever(graph):
        cancel.set()
        while True:
            graph.update(graph["a"], op="Cos")

    with pytest.raises(optihost.Cancelled, match="cancelled"):
        run(edits_for_ever, cancel=cancel, keep_going=True)
    with pytest.raises(optihost.Cancelled, match=r"deadline of 0\.2 s"):
        run(edits_for_ever, deadline=0.2, keep_going=True)


SPINS = """
    def optihost_optimize():
        print("started", flush=True)
        while True:
            pass
"""


def test_the_commands_deadline_ends_a_plugin_that_never_looks(write):
    done = cli("optimize", "in.pb", "-o", "out.pb", "--plugin", write("spins.py", SPINS), "--deadline", 1, timeout=120)
    assert (done.returncode, Path("out.pb").exists()) == (1, False)
    assert done.stderr == "error: the run passed its deadline of 1 s\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_stops_cleanly(write):
    arguments = ["optimize", "in.pb", "-o", "out.pb", "--keep-going", "--plugin", write("spins.py", SPINS)]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "optihost", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as host:
        assert host.stdout.readline() == "started\n"
        host.send_signal(signal.SIGINT)
        assert host.stderr.read() == "interrupted\n"
    assert (host.returncode, Path("out.pb").exists()) == (130, False)


def test_calls_from_several_threads_do_not_mix(write):
    def dawdle(graph):
        time.sleep(0.001)

    def job(index):
        graph = Graph.parse(GRAPH.to_text() + f"\nz = Mul(y, {index + 2}.0)")
        return run(dawdle, "shared.py", graph=graph, outputs=["z"]).to_bytes()

    write("shared.py")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(job, range(24))) == list(map(job, range(24)))
