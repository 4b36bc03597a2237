"""What the whole pipeline keeps of checks, shared memory, unenforced shapes and gradients."""

import numpy as np
import pytest
from support import check, tf_run

import optihost

HEAD = "x = Placeholder(dtype=float32, shape=<?>)\ni = Placeholder(dtype=int32, shape=<>)\nv = Pack(i)\n"
FEEDS = {"x": np.float32([1, 2, 3])}

# Each with a value of `i` for which it raises.
CHECKS = {
    "StridedSlice(x, v, v, int32[1]{1}, shrink_axis_mask=1)": 5,
    "Slice(x, v, int32[1]{1})": 5,
    "Reshape(x, v)": 5,
    "BroadcastTo(x, v)": 5,
    "TopKV2(x, i)": 5,
    "Range(0, 4, i)": 0,
    "Fill(v, 1.0)": -1,
    "Tile(x, v)": -1,
    "Sum(x, i)": 5,
    "Split(i, x, num_split=1)": 5,
    "ExpandDims(x, i)": 5,
    "OneHot(v, i, 1.0, 0.0)": -1,
    "InvertPermutation(v)": 5,
    "FloorDiv(1, i)": 0,
    "UnsortedSegmentSum(x, int32[3]{0, 1, 2}, i)": 1,
    "Squeeze(x, squeeze_dims=[0])": 0,
    "AddV2(x, float32[2]{1, 2})": 0,
    "Reshape(v, v)": 5,
}


def optimized(text, inputs=("x", "i")):
    return optihost.optimize(optihost.Graph.parse(text).to_bytes(), inputs=list(inputs), outputs=["y"])


@pytest.mark.parametrize("call", CHECKS)
@pytest.mark.parametrize("awaited", ["a", "copy"])
def test_an_awaited_op_still_raises(call, awaited):
    import tensorflow as tf

    text = f"{HEAD}a = {call}\ncopy = Identity(a)\ny = Neg(x, ^{awaited})"
    for graph in (text, optimized(text)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf_run(graph, FEEDS | {"i": np.int32(CHECKS[call])}, ["y"])


@pytest.mark.parametrize(
    "call",
    ["Tanh(x)", "Reshape(x, int32[2]{-1, 1})", "Sum(x, 0)", "Mul(x, 2.0)", "ConcatV2(x, x, 0)", "FloorDiv(i, 2)"],
)
def test_an_awaited_op_that_cannot_raise_goes(call):
    graph = optimized(f"{HEAD}a = {call}\ncopy = Neg(a)\ny = Neg(x, ^copy)").graph
    assert {node.name for node in graph} == {"x", "i", "y"}


@pytest.mark.parametrize(
    "view",
    [
        "Transpose(read, int32[2]{1, 0})",
        "Pack(read)",
        "AddN(read)",
        "Cast(read, DstT=float32)",
        "Sum(read, 0)",
        "Tile(read, int32[2]{1, 1})",
        "Pad(read, int32[2, 2]{0, 0, 0, 0})",
        "BroadcastTo(read, int32[3]{1, 1, 2})",
    ],
)
def test_a_copy_of_a_view_of_a_variable_stays(view):
    text = f"""x = Placeholder(dtype=float32, shape=<1, 2>)
v = VariableV2(dtype=float32, shape=<1, 2>)
init = Assign(v, float32[1, 2]{{1, 2}})
read = Identity(v)
view = {view}
copy = Mul(view, 1.0)
write = AssignAdd(v, x, ^copy)
y = Neg(copy, ^write)"""
    check(text, {"x": np.float32([[10, 20]])}, targets=["init"])


@pytest.mark.parametrize(
    "nodes",
    [
        "d = PlaceholderWithDefault(x, shape=<2>); y = Shape(d)",
        "a = TensorArrayV3(2, dtype=float32); y = Rank(a)",
        'a = TensorArrayV3(2, dtype=float32); g = TensorArrayGradV3(a, a:1, source="g"); y = Rank(g)',
        """r = Reshape(float32[8]{1}, int32[4]{1, 2, 2, 2}); m = Mul(r, 2.0);
        p = MaxPool(m, ksize=[1, 1, 1, 2], strides=[1, 2, 2, 2], padding="VALID"); y = Shape(p)""",
        """d = TensorDataset(x, output_shapes=[<3>]); it = AnonymousIteratorV3(output_shapes=[<3>], output_types=[float32]);
        m = MakeIterator(d, it); o = IteratorGetNextAsOptional(it, ^m, output_shapes=[<3>], output_types=[float32]);
        y = Size(o)""",
    ],
)
def test_shapes_are_those_of_the_kernel(nodes):
    check(f"x: float32; {nodes}", FEEDS)


def test_a_gradient_override_goes_once_nothing_can_be_trained():
    graph = optimized(HEAD + 'a = Identity(x, _gradient_op_type="Neg")\ny = Tanh(a)').graph
    assert graph["y"].inputs == [graph["x"].output]


def test_a_model_that_can_be_trained_keeps_its_gradients(tmp_path):
    import tensorflow as tf

    def overridden(op, gradient, function, x):
        with tf.compat.v1.get_default_graph().gradient_override_map({op: gradient}):
            return function(x)

    bodies = [
        lambda x, w: overridden("Identity", "Neg", tf.identity, x * w) * 3,
        lambda x, w: -overridden("Neg", "Identity", tf.negative, x * w),
        lambda x, w: overridden("Mul", "Add", lambda x: x * 1.0, x * w),
        lambda x, w: tf.round(overridden("Round", "Identity", tf.round, x)) + w,
        lambda x, w: tf.where(True, x, w),
        lambda x, w: tf.concat([x, w], 0)[:3],
        lambda x, w: tf.unstack(tf.stack([x, w]))[1],
        lambda x, w: tf.cast(tf.cast(x, tf.int32), tf.float32) * w,
    ]
    module = tf.Module()
    module.w = tf.Variable([2.0, 3.0, 4.0])

    def traced(body):
        return tf.function(lambda x: body(x, module.w), input_signature=[tf.TensorSpec([3])], autograph=False)

    module.functions = [traced(body) for body in bodies]
    tf.saved_model.save(
        module, tmp_path / "in", options=tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )
    optihost.optimize(tmp_path / "in").save(tmp_path / "out")

    def gradients(folder):
        model, x = tf.saved_model.load(tmp_path / folder), tf.constant([1.0, -2.0, 7.0])
        for function in model.functions:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            yield [None if each is None else each.numpy().tolist() for each in tape.gradient(y, [x, model.w])]

    assert list(gradients("out")) == list(gradients("in"))
