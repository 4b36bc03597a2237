"""`tune` keeps what is right and clearly faster, and nothing else. Every margin here is several times over."""

import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import own_messages

import optihost
from optihost import Alternative, Graph
from optihost.cli import cli
from optihost.measuring.tuning.race import race
from optihost.runtimes.tensorflow import runtime

PLANTED = """
import dataclasses, os, time
import numpy as np
import optihost

@dataclasses.dataclass
class Options:
    how: tuple[str, ...] = ()

def optihost_describe():
    return optihost.Optimizer(options=Options, default=False)

def optihost_ops():
    unary = {"inputs": ["x: float"], "outputs": ["y: float"], "pure": True}
    return [
        optihost.CustomOp("Crash", **unary, evaluate=lambda attrs, x: os.abort()),
        optihost.CustomOp("Hang", **unary, evaluate=lambda attrs, x: time.sleep(600)),
    ]

def optihost_alternatives():
    for how in os.environ["PLANTED"].split():
        settings = {"planted.how": [how]}
        yield optihost.Alternative(how, enable="planted", settings=settings, lossy=how == "rough", needs="luck")

def optihost_optimize(graph, options):
    x, y, build = graph["x"].output, graph["y"], graph.builder()
    value = y.inputs[0]
    for how in options.how:
        if how == "slower":
            for _ in range(40):
                value = build.MatMul(value, graph["eye"].output)
        elif how == "flat":  # its cost does not depend on the batch
            eye = build.AddV2(graph["eye"].output, build.Min(build.Sub(x, x), [0, 1]))
            for _ in range(6):
                eye = build.MatMul(eye, eye)
            value = build.MatMul(x, eye)
        elif how == "greedy":
            size = build.Mul(build.Size(x), 8000)
            zeros = build.Fill(build.Pack([size]), build.Min(build.Sub(x, x), [0, 1]))
            value = build.AddV2(x, build.Min(build.Abs(zeros), 0))
        elif how != "idle":
            value = {
                "right": lambda: x, "wrong": lambda: build.Neg(x), "rough": lambda: build.Mul(x, 1.001),
                "crashes": lambda: build.Crash(value), "hangs": lambda: build.Hang(value),
                "raises": lambda: 1 / 0,
            }[how]()
    graph.update(y, inputs=[value])
    needed = graph.upstream([y])
    graph.delete([node for node in graph if node not in needed])
"""
ONLY_PLANTED = {"plugins": ["planted.py"], "disable": ["use_onednn"], "outputs": "y"}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """A model that wastes its time on products by the identity matrix, and a plugin that offers the named things."""
    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text(PLANTED)
    products = "".join(f"x{index + 1} = MatMul(x{index or ''}, eye)\n" for index in range(8))
    text = f"x = Placeholder(dtype=float32, shape=<?, 256>)\n{products}y = Neg(x8)"
    Graph.parse(text, eye=np.eye(256, dtype="float32")).save("in.pb")
    np.savez("in.npz", x=np.random.default_rng(0).normal(size=(64, 256)).astype("float32"))
    return lambda names: monkeypatch.setenv("PLANTED", names)


def outcomes(result):
    return {attempt.name: attempt for attempt in result.tuning.attempts}


def test_only_the_alternative_that_is_right_and_faster_is_kept(plant):
    plant("wrong slower crashes raises greedy idle rough right")
    result = optihost.tune("in.pb", verify_inputs="in.npz", **ONLY_PLANTED)
    tried = outcomes(result)
    assert {name: attempt.status for name, attempt in list(tried.items())[2:9]} == {
        "wrong": "differs",
        "slower": "slower",
        "idle": "no change",
        "right": "kept",
        **dict.fromkeys(("crashes", "raises", "greedy"), "failed"),
    }
    assert "SIGABRT" in tried["crashes"].detail and "ZeroDivisionError" in tried["raises"].detail
    assert sys.platform != "linux" or "MB of memory" in tried["greedy"].detail
    assert result.graph.op_counts() == {"Neg": 1, "Placeholder": 1}
    assert result.tuning.gain > 3 and result.tuning.needs == ["luck"] and result.verification.status == "passed"
    assert optihost.optimize("in.pb", **result.tuning.options).to_bytes() == result.to_bytes()


def test_a_choice_must_not_lose_at_any_batch_size(plant):
    plant("flat right")
    result = optihost.tune("in.pb", batch_sizes=[1, 1024], max_memory=1000, **ONLY_PLANTED)
    tried = outcomes(result)
    assert (tried["flat"].status, tried["right"].status) == ("slower", "kept")
    small, large = (float(part.split()[0]) for part in tried["flat"].detail.split(", "))
    assert small < 1 < large and any("at a batch of 1024" in note for note in result.report.notes)


def test_a_tuned_result_gets_its_warmup_requests_and_must_reach_the_gate(plant):
    plant("")
    options = {"budget": 0, "as_saved_model": True, "outputs": "y"}
    optihost.tune("in.pb", warmup_requests=True, **options).save("out")
    assert Path("out/assets.extra/tf_serving_warmup_requests").stat().st_size
    with pytest.raises(optihost.OptihostError, match="asks for 1000"):
        optihost.tune("in.pb", min_speedup=1000, **options)


def test_the_report_quotes_no_answer_to_a_sample(plant):
    plant("wrong")
    report = optihost.tune("in.pb", verify_inputs="in.npz", **ONLY_PLANTED).report
    assert "differs: y" in report.to_json() and "element [" not in report.to_json()


def test_a_lossy_alternative_needs_a_tolerance_that_it_meets(plant):
    plant("rough")
    for tolerance, status in ((1e-2, "kept"), (1e-5, "differs")):
        result = optihost.tune("in.pb", verify_inputs="in.npz", tolerance=tolerance, **ONLY_PLANTED)
        assert outcomes(result)["rough"].status == status


def test_the_budget_ends_a_candidate_that_hangs_and_the_search(plant):
    plant("hangs right")
    tried = outcomes(optihost.tune("in.pb", budget=0, **ONLY_PLANTED))
    assert (tried["--target serving"].status, tried["hangs"].status) == ("kept", "not tried")
    tried = outcomes(optihost.tune("in.pb", budget=4, **ONLY_PLANTED))
    assert tried["right"].status == "not tried"
    assert tried["hangs"].detail in ("it ran out of time", "the budget is spent")


def test_the_command_saves_settings_from_which_optimize_makes_the_same_bytes(plant):
    plant("right")
    Path("conf").mkdir()
    flags = "--plugin planted.py --disable use_onednn --verify-inputs in.npz --input-shape x=-1,256"
    words = f"tune in.pb -o out.pb {flags} --isolate --save-settings conf/tuned.toml --report report.json"
    Path("in.pb").chmod(0o600)
    done = CliRunner().invoke(cli, words.split())
    assert done.exit_code == 0, done.output
    assert not any(Path(name).stat().st_mode & 0o077 for name in ("out.pb", "report.json"))
    assert "times as fast" in done.stdout and "The result needs luck" in done.stdout and not own_messages(done.stderr)
    assert json.loads(Path("report.json").read_text())["figures"]["Tuning"][2]["candidate"] == "right"
    script = "import sys; sys.modules['tensorflow'] = None; from optihost.cli import main; main()"
    again = "optimize ../in.pb -o ../again.pb --config tuned.toml"
    subprocess.run([sys.executable, "-c", script, *again.split()], check=True, cwd="conf")
    assert Path("again.pb").read_bytes() == Path("out.pb").read_bytes()


def test_a_model_is_tuned_under_its_new_names(plant):
    plant("")
    result = optihost.tune("in.pb", budget=0, outputs="y", rename={"x": "features"}, verify=True)
    assert "features" in result.graph and result.verification.status == "passed"


def test_xla_is_tried_only_when_named_and_its_cost_is_given():
    chain = "".join(f"x{index + 1} = {('Abs', 'Sqrt')[index % 2]}(x{index})\n" for index in range(60))
    graph = Graph.parse(f"x0 = Placeholder(dtype=float32, shape=<?>)\n{chain}")
    options = {"passes": ["prune"], "verify_inputs": {"x0": [0.5, 2.0]}}
    assert "XLA for small ops" not in outcomes(optihost.tune(graph, budget=0, input_shapes={"x0": [2]}, **options))
    result = optihost.tune(graph, enable="compile_xla", **options)
    attempt = outcomes(result)["XLA for small ops"]
    assert attempt.gain, attempt  # it ran and verified. Whether it wins depends on the machine.
    assert any("s to compile" in note for note in result.report.notes) == (attempt.status == "kept")


def test_an_interrupt_writes_nothing(plant):
    plant("right")
    Path("stop.py").write_text("def optihost_alternatives():\n    raise KeyboardInterrupt")
    before = set(Path().iterdir())
    done = CliRunner().invoke(cli, ["tune", "in.pb", "-o", "out.pb", "--plugin", "stop.py", "--save-settings", "s"])
    assert done.exit_code == 130 and set(Path().iterdir()) == before
    cancel = threading.Event()
    with pytest.raises(optihost.Cancelled):
        optihost.tune(
            "in.pb", cancel=cancel, plugins=[type("Stop", (), {"optihost_alternatives": lambda _: cancel.set()})()]
        )


def test_verify_means_what_it_does_for_optimize(monkeypatch):
    def clip(graph):
        graph.update(graph["y"], op="Relu6")

    monkeypatch.setattr("optihost.measuring.tuning.search.race", lambda *_: race(lambda: 1.0, lambda: 1.0))
    x = "x = Placeholder(dtype=float32, shape=<?, 4>)\n"
    with pytest.raises(optihost.VerificationError, match="with large inputs"):
        optihost.tune(Graph.parse(x + "y = Relu(x)").to_bytes(), plugins=[clip], budget=0, verify=True)
    random = Graph.parse(x + "r = RandomUniform(int32[1]{4}, dtype=float32)\ny = Sub(r, x)")
    with pytest.raises(optihost.VerificationError, match="nothing was verified"):
        optihost.tune(random.to_bytes(), budget=0, verify=True)


def test_what_the_user_asked_for_must_be_right_and_no_slower(plant):
    plant("")
    with pytest.raises(optihost.VerificationError):
        optihost.tune("in.pb", enable="planted", settings={"planted.how": "wrong"}, **ONLY_PLANTED)
    with pytest.raises(optihost.OptihostError, match=r"dropped \(slower\)"):
        options = {"enable": "planted", "settings": {"planted.how": "slower"}, "verify_inputs": "in.npz"}
        optihost.tune("in.pb", budget=0, **options, **ONLY_PLANTED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "onnx"}, "measures in TensorFlow"),
        ({"threads": 0}, "at least 1"),
        (
            {"plugins": [type("Odd", (), {"optihost_alternatives": lambda _: ["x"]})()]},
            "must return optihost.Alternative",
        ),
        (
            {
                "plugins": [
                    type("Odd", (), {"optihost_alternatives": lambda _: [Alternative("x", options={"outputs": "x"})]})()
                ]
            },
            "not outputs",
        ),
    ],
)
def test_bad_usage(plant, options, message):
    with pytest.raises(optihost.InputError, match=message):
        optihost.tune("in.pb", **options)


def test_export_tunes_a_saved_model_with_the_built_in_alternatives(tmp_path):
    tf = runtime.tensorflow()
    module = tf.Module()
    module.weights = tf.Variable(np.random.default_rng(0).normal(size=(64, 64)).astype("float32"))
    module.serve = tf.function(lambda x: tf.tanh(x @ module.weights), input_signature=[tf.TensorSpec([None, 64])])
    report = optihost.export(module, tmp_path / "out", tune=True)
    tried = {row["candidate"]: row["result"] for row in report.figures["Tuning"]}
    assert {"oneDNN for products", "weights as constants"} <= tried.keys() and "fast math" not in tried
    assert not [result for result in tried.values() if result.startswith(("differs", "failed"))]
    x = np.ones((3, 64), "float32")
    np.testing.assert_allclose(tf.saved_model.load(tmp_path / "out").serve(x), module.serve(x), atol=1e-5)


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ([0.9], "faster"),
        ([1.1], "slower"),
        ([0.99], "no clear gain"),
        ([0.5, 0.6, 1.4, 0.7, 1.5], "no clear gain"),
        ([0.8] * 7 + [5.0], "faster"),
    ],
)
def test_a_win_must_be_outside_the_noise(times, verdict):
    assert race(lambda: 1.0, itertools.cycle(times).__next__).verdict == verdict
