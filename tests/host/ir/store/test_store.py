"""Reading and writing: everything survives, in both kernel modes."""

import numpy as np
import pytest
import support
import tensorflow as tf
from google.protobuf import text_format

import optihost
from optihost import Graph, GraphDef, InputError
from optihost.api import demo_model
from optihost.io.formats import wire

UNKNOWN = wire.field(99, b"future") + wire.varint(98 << 3) + b"\x07"


def traced():
    """A GraphDef with nested functions, lists of outputs, a loop and shape hints."""

    @tf.function
    def inner(x):
        values, indices = tf.math.top_k(x, 2)
        first, second = tf.unstack(values, axis=1)
        return second - first + tf.cast(indices[:, 0], tf.float32)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def outer(x):
        total = inner(x)
        for _ in tf.range(3):
            total = tf.cond(tf.reduce_sum(total) > 0, lambda t=total: t * 2, lambda t=total: t - 1)
        return tf.identity(total, name="y")

    return outer.get_concrete_function().graph.as_graph_def(add_shapes=True).SerializeToString()


def by_name(data):
    graph = GraphDef.FromString(data)
    found = {("", node.name): node for node in graph.node}
    for node in graph.node:
        node.input[:] = [name.removesuffix(":0") for name in node.input]
    for function in graph.library.function:
        found |= {(function.signature.name, node.name): node for node in function.node_def}
        function = type(function).FromString(function.SerializeToString())
        del function.node_def[:]
        found[function.signature.name] = function
    return found, graph.versions


@pytest.mark.parametrize("make", [demo_model, traced])
def test_round_trip_changes_nothing_and_is_stable(make):
    data = make()
    written = Graph(data).to_bytes()
    assert by_name(written) == by_name(data)
    assert Graph(written).to_bytes() == written


@pytest.mark.parametrize("make", [demo_model, traced])
def test_compiled_and_interpreted_kernels_give_the_same_bytes(make, monkeypatch):
    data, results = make(), []
    for mode in ("never", "always"):
        monkeypatch.setenv("OPTIHOST_JIT", mode)
        results.append(optihost.optimize(data).to_bytes())
    assert results[0] == results[1]
    assert len(results[0]) < len(data)


@pytest.mark.parametrize("case", support.corpus_cases("graphdef"))
def test_public_models_round_trip_and_agree_between_modes(case, monkeypatch):
    data = case["path"].read_bytes()
    assert by_name(Graph(data).to_bytes()) == by_name(data)
    names = {"inputs": [spec["name"] for spec in case["inputs"]], "outputs": case["outputs"]}
    results = []
    for mode in ("never", "always"):
        monkeypatch.setenv("OPTIHOST_JIT", mode)
        results.append(optihost.optimize(data, serialize_each=mode == "always", **names).to_bytes())
    assert results[0] == results[1]
    assert optihost.optimize(results[0], **names).to_bytes() == results[0]


def test_unknown_fields_attributes_and_ops_survive_optimization():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32)
        copy = Identity(x)
        odd = Identity(copy, from_the_future=3)
        custom = Frobnicate(odd, mode="fast")
        again = Frobnicate(odd, mode="fast")
        y = AddV2(custom:2, again, T=float32)
    """).to_proto()
    graph.node[-1].MergeFromString(UNKNOWN)
    graph.MergeFromString(UNKNOWN)
    graph.library.MergeFromString(UNKNOWN)
    result = optihost.optimize(graph.SerializeToString(), outputs=["y"])
    assert result.to_bytes().count(UNKNOWN) == 3
    assert support.lines(result.graph)[1:] == [
        "odd = Identity(x, from_the_future=3)",
        'custom = Frobnicate(odd, mode="fast")',
        'again = Frobnicate(odd, mode="fast")',
        "y = AddV2(custom:2, again, T=float32)",
    ]


def test_text_output_refuses_to_lose_unknown_fields(tmp_path):
    with pytest.raises(InputError, match="text would lose them"):
        Graph(demo_model() + UNKNOWN).save(tmp_path / "out.pbtxt")
    assert not list(tmp_path.iterdir())


def test_outputs_of_unknown_ops_keep_their_labels_in_functions():
    text = """
        x = Placeholder(dtype=float32)
        y = f(x)
        def f(a: float32):
            copy = Identity(a)
            pair = Frobnicate(copy)
            total = AddV2(pair:"left:0", pair:"right:1", T=float32)
            return total
    """
    result = optihost.optimize(Graph.parse(text), passes=["remove_identities"]).to_proto()
    assert [list(node.input) for node in result.library.function[0].node_def] == [
        ["a"],
        ["pair:left:0", "pair:right:1"],
    ]


def test_generic_functions_are_left_whole():
    graph = text_format.Parse(
        """
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "Twice" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
        library { function {
          signature { name: "Twice" input_arg { name: "a" type_attr: "T" } output_arg { name: "b" type_attr: "T" }
                      attr { name: "T" type: "type" } }
          node_def { name: "copy" op: "Identity" input: "a" attr { key: "T" value { placeholder: "T" } } }
          node_def { name: "sum" op: "AddV2" input: "copy:output" input: "a" attr { key: "T" value { placeholder: "T" } } }
          ret { key: "b" value: "sum:z:0" }
        } }""",
        GraphDef(),
    )
    assert optihost.optimize(graph).to_proto().library == graph.library


def test_unusual_encodings_read_as_protobuf_reads_them():
    def attr(key, value):
        return wire.field(5, wire.field(1, key) + wire.field(2, value))

    reversed_entry = wire.field(5, wire.field(2, b"\x30\x03") + wire.field(1, b"dtype"))
    node = wire.field(1, b"old") + attr(b"dtype", b"\x30\x01") + wire.field(2, b"Placeholder") + wire.field(1, b"x")
    graph = Graph(wire.field(1, node + reversed_entry))
    assert support.lines(graph) == ["x = Placeholder(dtype=int32)"]


def test_nodes_in_any_order_and_v1_loops_are_sorted():
    with tf.Graph().as_default() as graph:
        tf.compat.v1.disable_control_flow_v2()
        try:
            x = tf.compat.v1.placeholder(tf.float32, name="x")
            tf.identity(tf.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v * 2.0), [0, x])[1], name="y")
        finally:
            tf.compat.v1.enable_control_flow_v2()
    backwards = tf.compat.v1.GraphDef(node=reversed(graph.as_graph_def().node))
    result = support.check(backwards, {"x": np.float32(1)})
    for node in result:
        assert all(v.node.position < node.position or v.node.op == "NextIteration" for v in node.inputs)


def test_a_deep_chain_needs_no_recursion():
    graph = GraphDef()
    graph.node.add(name="n0", op="Placeholder").attr["dtype"].type = 1
    for index in range(1, 3000):
        graph.node.add(name=f"n{index}", op="Identity" if index % 2 else "Tanh", input=[f"n{index - 1}"]).attr[
            "T"
        ].type = 1
    assert len(optihost.optimize(GraphDef(node=reversed(graph.node))).graph) == 1501


def test_text_form_reads_back():
    graph = Graph.parse("""
        "odd name" = Placeholder(dtype=string, shape=<*>) @ "/cpu:0"
        c = Const(complex64[2]{1+2j, -0.5j})
        s = Const(string[2]{"a\\n", ""})
        n = Const(float32[3]{-inf, nan, 1e-07})
        y = Case(0, n, branches=[&f, &f], _class=["loc:@c"], ^s)
        def f(a: float32):
            p = LeakyRelu(a, alpha=0.25)
            return p, ^p
    """)
    assert Graph.parse(graph.to_text()).to_text() == graph.to_text()
    assert graph["c"].tensor.numpy().tolist() == [1 + 2j, -0.5j]
    assert graph["s"].tensor.numpy().tolist() == [b"a\n", b""]


def test_a_graph_with_large_weights_is_written_whole():
    weights = np.arange(9 << 20, dtype=np.int32)
    data = optihost.Graph.parse("y = Neg(weights)", weights=weights).to_bytes()
    assert type(data) is bytes
    assert np.array_equal(optihost.Graph(data)["weights"].output.constant, weights)


def test_the_short_forms_give_the_same_graph():
    short = 'x: float32<?, 2> @ "/cpu:0"; n: int32;; y = CheckNumerics(x, message=";")  # a comment; to the end'
    long = """x = Placeholder(dtype=float32, shape=<?, 2>) @ "/cpu:0"
        n = Placeholder(dtype=int32)
        y = CheckNumerics(x, message=";")"""
    assert Graph.parse(short).to_bytes() == Graph.parse(long).to_bytes()


def test_graphs_that_share_a_form_do_not_see_what_is_done_to_the_other():
    text = "x: float32<2, 2>; y = MatMul(x, x, transpose_a=true)"
    stored = Graph.parse(text)["y"].stored_attrs
    stored["transpose_a"].b = False
    stored["unheard_of"].i = 1
    other = Graph.parse(text)
    other.update(other["y"], attrs={"transpose_b": True})
    assert dict(other["y"].attrs) == dict(Graph.parse(text.replace("true", "true, transpose_b=true"))["y"].attrs)
    assert other["y"].attrs["transpose_a"] and "unheard_of" not in other["y"].attrs
