"""Plugins that take `model`, and change its inputs, outputs and variables."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from click.testing import CliRunner
from support import tf_run
from support.saved_models import answer, ops, saved_shapes, spec, v1, weights

import optihost
from optihost.cli import cli
from optihost.io.formats import warmup_requests
from optihost.patterns import op, rule, scalar, var, variable

X, W, B = weights(2, 3), weights(3, 4), weights(4)
Y = np.maximum(X @ W + B, 0)
PLAIN = "x = Placeholder(dtype=float32, shape=<?, 3>)\nm = MatMul(x, w)\nh = BiasAdd(m, b)\ny = Relu(h)"


def module_of(body, *specs):
    m = tf.Module()
    m.w, m.b = tf.Variable(W, name="w"), tf.Variable(B, name="b")
    m.f = tf.function(lambda x: {"y": body(m, x)}, input_signature=specs or [spec(None, 3)], autograph=False)
    return m


def dense(m, x):
    return tf.nn.relu(tf.nn.bias_add(x @ m.w, m.b))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The same layer as each kind of SavedModel."""
    folder = tmp_path_factory.mktemp("editing")
    tf.saved_model.save(m := module_of(dense), folder / "module", m.f)

    m = module_of(lambda m, x: tf.cond(x[0, 0] < 99, lambda: dense(m, x), lambda: tf.zeros_like(dense(m, x))))
    tf.saved_model.save(m, folder / "branch", m.f)

    layers = [tf_keras.Input((3,), name="x"), tf_keras.layers.Dense(4), tf_keras.layers.ReLU(name="y")]
    (old := tf_keras.Sequential(layers)).set_weights([W, B])
    old.compile("adam", "mse")
    old.save(folder / "tf-keras")

    for name, is_resource in ("v1", False), ("v1 resources", True):
        with tf.Graph().as_default(), v1.Session() as session:
            m, x = tf.Module(), v1.placeholder(tf.float32, (None, 3), "x")
            m.w, m.b = (v1.Variable(each, name=n, use_resource=is_resource) for n, each in (("w", W), ("b", B)))
            y = dense(m, x)
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(folder / name), {"x": x}, {"y": y})
    return folder


KINDS = pytest.mark.parametrize("kind", ["module", "branch", "tf-keras", "v1", "v1 resources"])


def run(source, plugin, out, **options):
    result = optihost.optimize(source, plugins=[plugin], **options)
    result.save(out)
    return result


def new_ends(graph, model):
    """Retypes x, adds an input, renames y and adds an output. The new keys sort in another order than they come."""
    for signature in model.signatures.values():
        build = signature.build
        signature.inputs["whole"] = whole = build.Placeholder(dtype=optihost.DType.int32, shape=(None, 3))
        signature.inputs["by"] = by = build.Placeholder(dtype=optihost.DType.float32, shape=())
        graph.reroute(signature.inputs.pop("x"), build.Mul(build.Cast(whole, DstT=optihost.DType.float32), by))
        signature.outputs["scores"] = signature.outputs.pop("y")
        signature.outputs["best"] = build.ArgMax(signature.outputs["scores"], 1)


NEW_INPUTS = {"whole": np.int32([[1, -2, 3], [4, 0, -1]]), "by": np.float32(0.5)}
NEW_SCORES = np.maximum(NEW_INPUTS["whole"] * 0.5 @ W + B, 0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("module", {"verify": True}),
        ("module", {"passes": [], "serialize_each": True}),
        ("tf-keras", {"target": "serving"}),
        ("v1", {}),
    ],
)
def test_inputs_and_outputs_change_for_both_loaders(models, tmp_path, kind, options):
    result = run(models / kind, new_ends, tmp_path / "out", **options)
    got = answer(tmp_path / "out", **NEW_INPUTS)
    assert got.keys() == {"scores", "best"} and got["best"].tolist() == NEW_SCORES.argmax(1).tolist()
    np.testing.assert_allclose(got["scores"], NEW_SCORES, atol=1e-5)
    assert "The signature serving_default now takes whole, by and gives scores, best." in result.report.notes


def test_a_plain_graph_names_its_nodes_by_the_new_keys():
    result = optihost.optimize(optihost.Graph.parse(PLAIN, w=W, b=B), plugins=[new_ends], verify=True)
    assert (result.report.inputs, result.report.outputs) == (["whole", "by"], ["scores", "best"])
    assert "x" not in result.graph
    np.testing.assert_allclose(tf_run(result.graph, NEW_INPUTS, ["scores"])[0], NEW_SCORES, atol=1e-5)


def test_a_converted_file_has_the_new_interface(models, tmp_path):
    import onnxruntime

    run(models / "module", new_ends, tmp_path / "out.onnx", verify=True)
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    feeds = {key: np.asarray(value) for key, value in NEW_INPUTS.items()}
    np.testing.assert_allclose(session.run(["scores"], feeds)[0], NEW_SCORES, atol=1e-5)


def test_an_inner_value_becomes_an_output_and_has_its_gradient(models, tmp_path):
    def expose(model):
        signature = model.signatures["serving_default"]
        signature.outputs["logits"] = next(node for node in signature.inline() if node.op == "BiasAdd").output

    run(models / "module", expose, tmp_path / "out")
    np.testing.assert_allclose(answer(tmp_path / "out", x=X)["logits"], X @ W + B, atol=1e-5)
    loaded = tf.saved_model.load(tmp_path / "out")
    assert loaded.signatures["serving_default"].structured_outputs["logits"].shape.as_list() == [None, 4]
    with tf.GradientTape() as tape:
        logits = loaded.signatures["serving_default"](x=tf.constant(X))["logits"]
    assert tape.gradient(logits, loaded.b).numpy().tolist() == [2] * 4


def test_a_table_and_its_asset_stay_with_a_changed_signature(tmp_path):
    (words := tmp_path / "words.txt").write_text("a\nb")
    m = module_of(lambda m, x: tf.gather(m.b, m.table.lookup(x)), spec(None, dtype=tf.string))
    m.table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), 3)
    tf.saved_model.save(m, tmp_path / "in", m.f)

    def lower(graph, model):
        signature = model.signatures["serving_default"]
        graph.reroute(signature.inputs["x"], signature.build.StringLower(signature.inputs["x"]))

    for target in "portable", "serving":
        run(tmp_path / "in", lower, tmp_path / target, target=target)
        assert answer(tmp_path / target, x=np.array([b"B", b"?"], object))["y"].tolist() == [B[1], B[3]]


@KINDS
def test_a_variable_gives_way_to_a_new_one(models, tmp_path, kind):
    def doubled(graph, model):
        for node in graph.nodes("BiasAdd"):
            old = node.inputs[1].variable
            new = model.add_variable("twice", 2 * old.numpy(), beside=node)
            graph.update(node, inputs=[node.inputs[0], new])
        assert not old.is_read
        model.remove_variable(old)

    run(models / kind, doubled, out := tmp_path / "out")
    np.testing.assert_allclose(answer(out, x=X)["y"], np.maximum(X @ W + 2 * B, 0), atol=1e-5)
    assert [shape for shape in saved_shapes(out) if shape] == [(3, 4), (4,)]
    assert not (out / "keras_metadata.pb").exists()

    loaded = tf.saved_model.load(out)
    signature = loaded.signatures["serving_default"]
    [twice] = [each for each in signature.trainable_variables if each.name == "twice:0"]
    with tf.GradientTape() as tape:
        y = signature(x=tf.constant(X))["y"]
    assert tape.gradient(y, twice).numpy().tolist() == (y.numpy() > 0).sum(0).tolist()

    # The model's own saver writes a checkpoint that both loaders can read.
    shutil.copytree(out, again := tmp_path / "again", ignore=shutil.ignore_patterns("variables.*"))
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.saved_model.load(session, ["serve"], str(out)).saver_def
        session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(again / "variables/variables")})
    np.testing.assert_array_equal(answer(again, x=X)["y"], y)


def test_a_variable_that_is_added_in_a_loop_gets_its_gradient(tmp_path):
    m = module_of(lambda m, x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + x @ m.w), (0, x @ W))[1])
    tf.saved_model.save(m, tmp_path / "in", m.f)

    def renew(graph, model):
        for read in graph.variables["w"].users:
            graph.replace(read, model.add_variable("new", W, beside=read))
        model.remove_variable(graph.variables["w"])

    run(tmp_path / "in", renew, tmp_path / "out")
    loaded = tf.saved_model.load(tmp_path / "out")
    with tf.GradientTape() as tape:
        y = loaded.f(X)["y"]
    [gradient] = tape.gradient(y, loaded.signatures["serving_default"].trainable_variables)
    np.testing.assert_allclose(gradient, 3 * X.T @ np.ones((2, 4)), atol=1e-6)


@KINDS
def test_resized_variables_give_an_output_another_width(models, tmp_path, kind):
    def narrow(graph, model):
        for each in graph.variables.values():
            if each.shape:
                model.resize_variable(each, each.numpy()[..., :2])

    run(models / kind, narrow, out := tmp_path / "out", verify=kind == "module")
    np.testing.assert_allclose(answer(out, x=X)["y"], Y[:, :2], atol=1e-5)
    [declared] = tf.saved_model.load(out).signatures["serving_default"].structured_outputs.values()
    assert declared.shape.is_compatible_with([2, 2])


@KINDS
def test_restoring_and_initializing_are_no_writes(models, tmp_path, kind):
    seen = {}

    def look(graph):
        seen.update({each.shape: each.is_written for each in graph.variables.values() if each.is_read})

    optihost.optimize(models / kind, plugins=[look])
    assert seen[3, 4] is seen[(4,)] is False


@pytest.mark.parametrize("trains", [False, True])
def test_an_optimizers_slots_go_with_the_old_shape(tmp_path, trains):
    m = module_of(lambda m, x: x @ m.w)
    m.adam = tf_keras.optimizers.legacy.Adam()
    m.adam.apply_gradients((tf.ones_like(each), each) for each in (m.w, m.b))
    if trains:
        m.train = tf.function(lambda: m.adam.apply_gradients([(m.w * 2, m.w)]) and None, [], autograph=False)
    tf.saved_model.save(m, tmp_path / "in", m.f)

    def shrink(graph, model):
        assert graph.variables["w"].is_written == trains
        model.resize_variable(graph.variables["w"], W[:, :2])
        model.remove_variable(graph.variables["b"])

    if trains:
        with pytest.raises(optihost.OptimizerError, match="ResourceApplyAdam uses it"):
            run(tmp_path / "in", shrink, tmp_path / "out")
    else:
        run(tmp_path / "in", shrink, tmp_path / "out")
        assert [shape for shape in saved_shapes(tmp_path / "out") if shape] == [(3, 2)]
        np.testing.assert_allclose(answer(tmp_path / "out", x=X)["y"], X @ W[:, :2], atol=1e-6)


@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_replaced_adapter_is_no_longer_computed_or_read(tmp_path, in_bulk):
    m = module_of(lambda m, x: x @ (m.w + 2.0 * (m.down @ m.up)))
    m.down, m.up = tf.Variable(weights(3, 1)), tf.Variable(weights(1, 4))
    tf.saved_model.save(m, tmp_path / "in", m.f)

    def drop(graph):
        for match in (var.w + scalar.s * op.MatMul(variable.a, variable.b)).find(graph):
            if in_bulk:
                assert graph.replace_all(np.array([match.root.row]), np.array([match["w"].node.row])).all()
            else:
                graph.replace(match.root, match["w"], same_values=False)

    result = run(tmp_path / "in", drop, tmp_path / "out")
    assert ops(tmp_path / "out")["MatMul"] == 1
    assert [node.output.variable.name for node in result.graph.nodes("ReadVariableOp") if node.function] == ["w"]


def test_so_is_one_beside_each_layer_of_a_deep_model(tmp_path):
    """Its shape arithmetic has left control edges among its nodes, and the result waits for each of its reads."""

    def layers(m, x):
        for _ in range(12):
            x = tf.tensordot(x, m.square, 1) - tf.tensordot(tf.tensordot(x, m.down, 1), m.up, 1)
        return x

    m = module_of(layers, spec(None, None, 3))
    m.square, m.down, m.up = (tf.Variable(weights(*shape)) for shape in ((3, 3), (3, 2), (2, 3)))
    tf.saved_model.save(m, tmp_path / "in", m.f)
    drop = rule(op.Sub(var.x, var._), same_values=False)(lambda x: x)
    result = optihost.optimize(tmp_path / "in", plugins=[drop])
    assert result.report.after.ops["MatMul"] == 12
    assert {node.output.variable.shape for node in result.graph.nodes("ReadVariableOp") if node.function} == {(3, 3)}


def first(model):
    return model.signatures["serving_default"]


MISTAKES = {
    "need 'x', which is not among its inputs": lambda graph, model: first(model).inputs.pop("x") and None,
    "with no output": lambda model: first(model).outputs.clear(),
    "no input 'z'.*It has: x": lambda model: first(model).inputs["z"],
    "must be a placeholder": lambda model: first(model).inputs.update(z=first(model).outputs["y"]),
    "one placeholder": lambda model: first(model).inputs.update(z=first(model).inputs["x"]),
    "needs a Python name": lambda model: first(model).inputs.update({"a b": first(model).inputs.pop("x")}),
    "inside a function": lambda graph, model: first(model).outputs.update(z=graph.nodes("Relu")[0].output),
    "'b': .*still uses its value": lambda graph, model: model.remove_variable(graph.variables["b"]),
    "another of that name": lambda model: first(model).outputs.update(z=model.add_variable("b", 1.0)),
    "do not fit this BiasAdd": lambda graph, model: model.resize_variable(graph.variables["b"], B[:2]),
    "takes a Variable": lambda model: model.remove_variable("b"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_rolled_back(models, message):
    with pytest.warns(optihost.OptihostWarning, match=message):
        result = optihost.optimize(models / "module", plugins=[MISTAKES[message]], keep_going=True)
    assert result.to_bytes() == optihost.optimize(models / "module").to_bytes()


def test_there_is_no_model_in_a_worker(models, tmp_path):
    (plugin := tmp_path / "whole.py").write_text("def optihost_optimize(model):\n    pass\n")
    with pytest.raises(optihost.OptimizerError, match="none under --isolate"):
        optihost.optimize(models / "module", plugins=[plugin], isolate=True)


@pytest.mark.parametrize("phase", ["prepare", "finish"])
def test_verification_finds_a_fault_on_either_side_of_a_new_interface(models, phase):
    class Fault:
        def optihost_describe(self):
            return optihost.Optimizer(phase=phase)

        def optihost_optimize(self, graph):
            graph.update(graph.nodes("Relu")[0], op="Tanh")

    with pytest.raises(optihost.VerificationError, match="optihost bisect"):
        optihost.optimize(models / "module", plugins=[new_ends, Fault()], verify=True)


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_plugin_that_only_adds_an_output_is_held_to_the_old_ones(models, as_graph):
    def adds(graph, model):
        first(model).outputs["negated"] = first(model).build.Neg(first(model).outputs["y"])

    def adds_and_breaks(graph, model):
        adds(graph, model)
        graph.update(graph.nodes("Relu")[0], op="Tanh")

    options = {"verify": True, "freeze": True, "as_graph": as_graph}
    checked = optihost.optimize(models / "module", plugins=[adds], **options).verification.outputs
    assert {each.name.removesuffix(":0") for each in checked} == {"y", "negated"}
    with pytest.raises(optihost.VerificationError):
        optihost.optimize(models / "module", plugins=[adds_and_breaks], **options)


PLUGINS = {
    "renames": "def optihost_optimize(model):\n"
    "    inputs = model.signatures['serving_default'].inputs\n"
    "    inputs['z'] = inputs.pop('x')",
    "squashes": "def optihost_optimize(graph):\n    graph.update(graph.nodes('Relu')[0], op='Tanh')",
    "swaps": "def optihost_optimize(graph, model):\n"
    "    [node] = graph.nodes('BiasAdd')\n"
    "    graph.update(node, inputs=[node.inputs[0], model.add_variable('ones', [1.0] * 4, node)])",
}


@pytest.mark.parametrize(
    ("names", "culprit"),
    [(["renames", "squashes"], "squashes"), (["squashes", "renames"], "squashes"), (["renames", "swaps"], "swaps")],
)
def test_bisect_searches_on_both_sides_of_a_new_interface(models, tmp_path, names, culprit):
    for name in names:
        (tmp_path / f"{name}.py").write_text(PLUGINS[name])
    flags = [f"--plugin={tmp_path / name}.py" for name in names]
    done = CliRunner().invoke(cli, ["bisect", str(models / "module"), "-o", str(tmp_path / "out"), *flags])
    assert done.exit_code == 1 and f"first wrong pass: {culprit} " in done.output, (done.output, done.exception)


def test_supplied_inputs_may_fit_either_interface_but_must_fit_one(models):
    options = {"plugins": [new_ends], "verify": True, "target": "serving"}
    for given in {"x": X}, NEW_INPUTS:
        assert optihost.optimize(models / "module", verify_inputs=given, **options).verification.status == "passed"
    with pytest.raises(optihost.InputError, match="'z', which is not an input"):
        optihost.optimize(models / "module", verify_inputs={"z": X}, **options)


def test_warm_up_requests_follow_a_new_name_and_not_a_new_input(models, tmp_path):
    def renamed(model):
        first(model).inputs["z"] = first(model).inputs.pop("x")

    def retyped(graph, model):
        build = first(model).build
        new = build.Placeholder(dtype=optihost.DType.float64, shape=(None, 3))
        graph.reroute(first(model).inputs["x"], build.Cast(new, DstT=optihost.DType.float32))
        first(model).inputs["x"] = new

    optihost.optimize(models / "module", warmup_requests=True).save(warm := tmp_path / "warm")
    run(warm, renamed, tmp_path / "renamed")
    [log] = warmup_requests.decode((tmp_path / "renamed" / warmup_requests.FILE).read_bytes(), "")
    assert list(log.predict_log.request.inputs) == ["z"]
    run(warm, retyped, tmp_path / "retyped")
    assert not (tmp_path / "retyped" / warmup_requests.FILE).exists()
