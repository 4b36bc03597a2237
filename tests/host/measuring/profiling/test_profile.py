"""A profile puts the time and the arithmetic on the right nodes, and its page works in a real browser."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from support.manual import page as manual_page

import optihost
from optihost import Graph, Profile, Share
from optihost.cli import cli
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()
WIDTH, STEPS = 256, 5
PRODUCT = 2 * 64 * WIDTH * WIDTH


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A fused layer, then a loop of products that takes most of the time."""
    module = tf.Module()
    module.weights = tf.Variable(np.eye(WIDTH, dtype="float32"))
    module.bias = tf.Variable(np.ones(WIDTH, "float32"))

    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH], name="x")])
    def serve(x):
        with tf.name_scope("dense"):
            x = tf.nn.relu(tf.nn.bias_add(x @ module.weights, module.bias))
        with tf.name_scope("loop"):
            return tf.while_loop(lambda i, x: i < STEPS, lambda i, x: (i + 1, x @ module.weights), (0, x))[1]

    tf.saved_model.save(module, str(path := tmp_path_factory.mktemp("profile") / "model"), serve)
    return path


@pytest.fixture(scope="module")
def compared(saved):
    return optihost.profile(saved, optihost.optimize(saved, target="serving"), input_shapes={"x": [64, WIDTH]})


def test_time_and_arithmetic_meet_on_the_same_nodes_ops_and_layers(compared):
    for profile in (compared, compared.other):
        dearest = profile.by_node()[0]
        assert (dearest.name.lower(), dearest.flops) == ("loop/while/matmul", STEPS * PRODUCT)
        ops = {share.name: share for share in profile.by_op()}
        assert ops["_FusedMatMul"].flops >= PRODUCT and ops["_FusedMatMul"].seconds > 0
        assert profile.by_layer()[0].name.startswith("loop")
        assert profile.input_shapes == {"x": [64, WIDTH]} and profile.weight_bytes >= 4 * WIDTH * WIDTH
        assert min(profile.seconds, profile.load_seconds, profile.first_answer_seconds) > 0
        assert sys.platform != "linux" or profile.peak_bytes > 0


def test_a_fused_op_is_matched_to_what_it_was(compared):
    [by_grappler], [by_us] = ([node for node in side.nodes if node.was] for side in (compared, compared.other))
    assert by_grappler.op == by_us.op == "_FusedMatMul" and by_grappler.was.startswith("MatMul + BiasAdd")
    assert by_us.was == "MatMul + BiasAdd + Relu"
    for side, profile in enumerate((compared, compared.other)):
        total = sum(node.seconds or 0 for node in profile.nodes)
        assert sum(each.seconds[side] for each in compared._matches) == pytest.approx(total)


def test_a_fused_op_counts_for_the_layer_of_its_main_part(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    text = 'x: float32<4, 8>; "one/p" = MatMul(x, w); s = BiasAdd("one/p", b); "two/r" = Relu(s); y = Tanh("two/r")'
    graph = Graph.parse(text, w=np.arange(64, dtype="float32").reshape(8, 8), b=np.arange(8, dtype="float32"))
    found = optihost.profile(graph, optihost.optimize(graph, target="tensorflow"))
    assert found._matches[0].ops == ("MatMul + BiasAdd + Relu", "_FusedMatMul")
    assert found.by_layer()[0].name == found.other.by_layer()[0].name == "one"


def test_the_json_is_as_documented(compared):
    data = json.loads(compared.to_json())
    assert (data["format"], data["version"], len(data["models"])) == ("optihost-profile", 1, 2)
    model = data["models"][0]
    assert sum(share["flops"] for share in model["by_layer"]) == model["flops"]
    for key in (*model, *model["by_op"][0], *model["by_node"][0]):
        assert f"`{key}`" in manual_page("profile.md")


def test_without_tensorflow_the_command_gives_the_static_part_and_says_so(saved, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    words = ["profile", str(saved), "--input-shape", f"x=64,{WIDTH}"]
    done = CliRunner().invoke(cli, [*words, "--report", str(tmp_path / "page.html")])
    assert done.exit_code == 0 and "only the static costs" in done.stdout, done.output
    assert "41.9 MFLOP" in done.stdout and "request" not in done.stdout and (tmp_path / "page.html").exists()
    [first, second] = json.loads(CliRunner().invoke(cli, [*words, str(saved), "--json"]).stdout)["models"]
    assert first == second and first["seconds"] is None and first["by_op"][0]["flops"] == (STEPS + 1) * PRODUCT
    assert CliRunner().invoke(cli, [*words, "--report", str(saved / "page.html")]).exit_code == 2


def test_a_model_that_does_not_run_is_named():
    head = "x = Placeholder(dtype=float32, shape=<?, 3>)\n"
    with pytest.raises(optihost.InputError, match=r"cannot profile the other model.*Reshape"):
        optihost.profile(Graph.parse(head + "y = Neg(x)"), Graph.parse(head + "y = Reshape(x, [7])"))


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    page, troubles, requests = browser.new_page(), [], []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(profile):
        profile.save(tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri(), timeout=0)
        return page

    yield open_page
    page.close()
    assert not troubles and len(requests) == 1


def labels(page):
    return page.locator("#graph g text:first-of-type").all_text_contents()


def test_the_page_opens_scope_by_scope_and_compares(compared, show):
    page = show(compared)
    assert "loop" in page.inner_text("#path") and "MatMul" in page.inner_text("#details")
    page.locator("#path button").first.click()
    assert {"x", "dense", "loop"} <= set(labels(page)) and "of B" in page.inner_text("#cards")
    widths = [page.locator(f"#flame div[title^='{name} ']").first.bounding_box()["width"] for name in ("dense", "loop")]
    assert 0 < widths[0] < widths[1]
    page.locator("#graph g", has_text="dense").click()
    assert labels(page) == ["matmul", "BiasAdd", "Relu", "x"] and page.locator("#graph .outside").count() == 1
    page.check("#weights")
    assert len(labels(page)) > 4
    page.get_by_role("button", name="B: the other model").click()
    assert "of A" in page.inner_text("#cards") and "_FusedMatMul" in page.inner_text("#table")


def chain(names):
    nodes = [Share(name, "Tanh", flops=1, _inputs=[0, index - 1] if index else []) for index, name in enumerate(names)]
    totals = dict.fromkeys(("flops", "bytes", "live_bytes", "weight_bytes"), len(nodes))
    return Profile(model=names[0], signature=None, input_shapes={}, nodes=nodes, **totals)


def test_a_hundred_thousand_nodes_are_never_all_drawn(show):
    """Half are in small scopes and half in none, and every one reads the first."""
    page = show(chain([f"model/block_{n // 10}/" * (n < 50_000) + f"node_{n}" for n in range(100_000)]))
    page.fill("#search", "node_77777 tanh")
    assert page.inner_text("#found small") == "1 found" and page.locator("body *").count() < 5000
    page.press("#search", "Enter")
    assert page.locator("#graph .chosen text").first.text_content() == "node_77777"
    frame, chosen = (page.locator(part).bounding_box() for part in ("#canvas", "#graph .chosen"))
    assert frame["y"] < chosen["y"] < frame["y"] + frame["height"] and page.locator("body *").count() < 5000


def test_names_stay_text(show):
    evil = "<img src=x onerror=alert(1)>"
    page = show(chain([f"</script>{evil}", f"{evil}/__proto__/constructor", "<!--<script>"]))
    page.fill("#search", "img")
    assert page.locator("img").count() == 0 and page.inner_text("#found").count(evil) == 2


def test_the_gate_holds_at_each_batch_size(saved, tmp_path):
    words = ["profile", str(saved), str(saved), "--batch-sizes", "1,16", "--report", str(report := tmp_path / "p.json")]
    done = CliRunner().invoke(cli, [*words, "--min-speedup", "1000"])
    assert done.exit_code == 1 and "at a batch of 16, and --min-speedup asks for 1000" in done.stderr, done.output
    batches = json.loads(report.read_text())["batches"]
    assert [each["models"][1]["input_shapes"]["x"] for each in batches] == [[1, WIDTH], [16, WIDTH]]
    assert all(each["speedup"] == each["models"][0]["seconds"] / each["models"][1]["seconds"] for each in batches)
    assert CliRunner().invoke(cli, [*words[:2], "--min-speedup", "2"]).exit_code == 2
    with pytest.raises(optihost.InputError, match="first size is open"):
        optihost.profile(Graph.parse("x = Placeholder(dtype=float32, shape=<3>)\ny = Neg(x)"), batch_sizes=8)


def test_the_gate_passes_only_what_reaches_it(compared):
    compared._require_speedup(compared.speedup)
    with pytest.raises(optihost.OptihostError, match="the other model is"):
        compared._require_speedup(compared.speedup * 1.01)


def test_every_static_cost_has_the_shapes_of_supplied_inputs(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    np.savez(given := tmp_path / "in.npz", x=np.ones((64, WIDTH), "float32"))
    inspected = CliRunner().invoke(cli, ["inspect", str(saved), "--json", "--verify-inputs", str(given)]).stdout
    cost, profile = (
        optihost.optimize(saved, verify_inputs=given).report.cost,
        optihost.profile(saved, verify_inputs=given),
    )
    for flops in (
        json.loads(inspected)["cost"]["flops"],
        cost["before"]["flops"],
        cost["after"]["flops"],
        profile.flops,
    ):
        assert flops == pytest.approx((STEPS + 1) * PRODUCT, rel=0.01)
    assert optihost.profile(saved, batch_sizes=[1, 64]).batches[1].flops == profile.flops
    with pytest.raises(optihost.InputError, match="needs a measurement"):
        optihost.profile(saved, saved, min_speedup=1)


def test_an_input_that_nothing_uses_is_no_obstacle():
    profile = optihost.profile(Graph.parse("unused: float32<2>; x: float32<2>; y = Tanh(x)"))
    assert profile.by_op()[0].name == "Tanh" and profile.seconds > 0


def test_the_page_of_an_empty_graph(show):
    page = show(dataclasses.replace(chain(["only"]), nodes=[]))
    assert page.inner_text("#details") == "the whole model · 0 nodes"
