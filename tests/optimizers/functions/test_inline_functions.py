import numpy as np
import pytest
from support import check, tf_run

import optihost

X = {"x": np.float32([1, -2, 3])}
PASSES = ["inline_functions", "prune"]
ALL = {"inline_functions.all": True}
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


def inlined(text, feeds=X, outputs=("y",), **options):
    return check(text, feeds, outputs, passes=PASSES, **options)


def calls_in(graph):
    return sum(count for op, count in graph.op_counts().items() if op in CALLS)


def optimized(graph, **options):
    graph = optihost.Graph.parse(graph) if isinstance(graph, str) else graph
    data = graph.to_bytes() if isinstance(graph, optihost.Graph) else graph.SerializeToString()
    return optihost.optimize(data, **{"outputs": ["y"], "passes": PASSES} | options).graph


def test_nested_calls_of_each_kind_become_one_graph():
    graph = inlined("""
        x = Placeholder(dtype=float32)
        call = StatefulPartitionedCall(x, f=&outer)
        y = Exp(call)
        def outer(a: float32):
            first = PartitionedCall(a, f=&middle)
            r = Neg(first)
            return r
        def middle(a: float32):
            by_name = inner(a)
            r = Abs(by_name)
            return r
        def inner(a: float32):
            t = Tanh(a)
            s = Sin(t)
            return s
    """)
    assert graph.op_counts() == dict.fromkeys(["Abs", "Exp", "Neg", "Placeholder", "Sin", "Tanh"], 1)
    assert not graph.functions


def test_a_fetched_call_keeps_its_name_and_ports():
    text = """
        x = Placeholder(dtype=float32)
        call = PartitionedCall(x, f=&f)
        def f(a: float32):
            t = Tanh(a)
            n = Cast(a, DstT=int32)
            return t, n
    """
    assert inlined(text, outputs=["call"])["call"].op == "IdentityN"
    assert inlined(text, outputs=["call:1"]).op_counts() == {"Cast": 1, "IdentityN": 1, "Placeholder": 1}


def writing_call(call, listed):
    return f"""
        x = Placeholder(dtype=float32)
        v = VarHandleOp(dtype=float32, shape=<3>, shared_name="v")
        start = AssignVariableOp(v, x)
        call = {call}
        y = ReadVariableOp(v, ^call, dtype=float32)
        def f(handle: resource, a: float32):
            square = Square(a)
            write = AssignAddVariableOp(handle, square)
            r = Neg(a)
            return r{listed}
    """


@pytest.mark.parametrize(
    "parts", [("StatefulPartitionedCall(v, x, ^start, f=&f)", ", ^write"), ("f(v, x, ^start)", "")]
)
def test_a_write_that_no_result_needs_runs_between_its_neighbours(parts):
    graph = inlined(writing_call(*parts))
    assert not graph.functions
    assert graph["write"].inputs[0].node.control_inputs == [graph["start"]]
    assert graph["y"].control_inputs == [graph["call"]]
    assert graph["write"] in graph["call"].control_inputs


def test_a_write_that_a_partitioned_call_skips_is_not_made_to_run():
    assert calls_in(inlined(writing_call("StatefulPartitionedCall(v, x, ^start, f=&f)", ""))) == 1


def test_a_write_waits_for_the_read_that_is_an_unused_argument():
    graph = inlined(
        """
        x = Placeholder(dtype=float32)
        v = VarHandleOp(dtype=float32, shape=<3>, shared_name="v")
        start = AssignVariableOp(v, float32[3]{7.0})
        before = ReadVariableOp(v, dtype=float32)
        call = StatefulPartitionedCall(v, x, before, f=&f)
        y = Mul(call, before)
        def f(handle: resource, a: float32, unused: float32):
            write = AssignVariableOp(handle, a)
            return a, ^write
        """,
        targets=["start"],
    )
    assert graph["write"].control_inputs == [graph["before"]]


def test_nothing_runs_when_the_call_is_in_a_dead_branch():
    text = """
        x = Placeholder(dtype=float32)
        p = Placeholder(dtype=bool)
        index = Placeholder(dtype=int32)
        gate = Switch(x, p)
        call = PartitionedCall(gate:1, index, f=&f)
        y = Merge(gate, call)
        def f(unused: float32, at: int32):
            table = Const(float32[2, 3]{1.0, 2.0, 3.0, 4.0, 5.0, 6.0})
            r = GatherV2(table, at, 0)
            return r
    """
    assert not calls_in(inlined(text, [X | {"p": True, "index": 1}, X | {"p": False, "index": 9}]))


LOOP = """
    enter = Enter(a, frame_name="loop")
    merge = Merge(enter, next, T=float32)
    limit = Const(float32[]{50.0}, ^merge)
    less = Less(merge, limit)
    test = LoopCond(less)
    switch = Switch(merge, test)
    current = Identity(switch:1)
    step = STEP
    next = NextIteration(step)
    r = Exit(switch)
"""


def test_a_call_in_a_v1_loop_stays_in_its_frame():
    text = f"""
        a = Placeholder(dtype=float32)
        {LOOP.replace("STEP", "PartitionedCall(current, f=&f)")}
        def f(b: float32):
            three = Add(float32[]{{1.0}}, float32[]{{2.0}})
            s = Mul(b, three)
            return s
    """
    assert not calls_in(inlined(text, {"a": 1.0}, ["r"]))


def test_a_v1_loop_inlined_twice_gets_two_frames():
    body = "\n".join(f"    {line.strip()}" for line in LOOP.replace("STEP", "Add(current, current)").split("\n")[1:-1])
    text = "x = Placeholder(dtype=float32)\np = PartitionedCall(x, f=&f)\nq = Sqrt(p)\ny = PartitionedCall(q, f=&f)\n"
    graph = inlined(f"{text}def f(a: float32):\n{body}\n    return r", {"x": 3.0}, settings=ALL)
    assert len({node.attrs["frame_name"] for node in graph.nodes("Enter")}) == 2


def twice(body):
    return f"""
        x = Placeholder(dtype=float32)
        first = StatefulPartitionedCall(x, f=&f)
        y = StatefulPartitionedCall(first, f=&f)
        def f(a: float32):
            {body}
            t = Mul(a, n)
            s = Sin(t)
            r = Exp(s)
            return r
    """


def test_a_function_is_copied_only_if_that_is_no_larger_or_is_asked_for():
    assert calls_in(inlined(twice("n = Neg(a)"))) == 2
    assert calls_in(inlined(twice("n = Neg(a)"), settings={"inline_functions.tiny": 4})) == 0
    assert calls_in(inlined(twice("n = Neg(a)"), settings=ALL)) == 0


def test_weights_are_not_stored_twice():
    weights = ", ".join(map(str, np.arange(1.0, 100.0)))
    text = twice(f"n = Const(float32[99]{{{weights}}})")
    assert calls_in(optimized(text, settings={"inline_functions.tiny": 9})) == 2


def test_calls_keep_sharing_one_seeded_generator():
    draw = "n = RandomUniform(int32[1]{3}, dtype=float32, seed=%d)"
    assert calls_in(inlined(twice(draw % 1), settings=ALL)) == 2
    assert optimized(twice(draw % 0), settings=ALL).op_counts()["RandomUniform"] == 2


ONCE = """
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&f%s)%s
    def f(a: float32):
        t = %s
        r = Exp(a)
        return r, ^t
"""


@pytest.mark.parametrize(
    "mark", ["_XlaMustCompile", "_XlaCompile", "_noinline", "_tf_data_function", "_implements", "api_implements"]
)
def test_marked_functions_stay_whole(mark):
    proto = optihost.Graph.parse(ONCE % ("", "", "Neg(a)")).to_proto()
    assert not calls_in(optimized(proto))
    if mark.endswith("implements"):
        proto.library.function[0].attr[mark].s = b"lstm"
    else:
        proto.library.function[0].attr[mark].b = True
    assert calls_in(optimized(proto)) == 1


@pytest.mark.parametrize(
    "parts",
    [
        (", _XlaMustCompile=true", "", "Neg(a)"),
        (', executor_type="SINGLE_THREADED_EXECUTOR"', "", "Neg(a)"),
        (', config_proto="R\\u0004R\\u0002\\u0018\\u0002"', "", "Neg(a)"),
        (', config_proto="8\\u0001"', "", 'Neg(a) @ "/gpu:0"'),
        ("", ' @ "/job:worker"', 'Neg(a) @ "/cpu:0"'),
        ("", "", "Mystery(a)"),
        ("", "", "HashTableV2(key_dtype=int64, value_dtype=int64, use_node_name_sharing=true)"),
    ],
)
def test_calls_that_do_more_than_run_their_body_stay(parts):
    assert calls_in(optimized(ONCE % parts)) == 1


def test_options_that_were_set_back_to_their_defaults_do_not_keep_a_call():
    assert not calls_in(optimized(ONCE % (', config_proto="R\\u0002R\\u0000"', "", "Neg(a)")))


def test_the_body_goes_on_the_device_of_the_call():
    assert optimized(ONCE % ("", ' @ "/cpu:0"', "Neg(a)"))["r"].device == "/cpu:0"


def test_a_recursive_function_stays_and_what_it_calls_does_not():
    proto = chain(3, 1)
    proto.library.function[0].node_def[0].attr["f"].func.name = "f1"
    proto.library.function[1].node_def.add().CopyFrom(proto.library.function[0].node_def[0])
    proto.library.function[1].node_def[-1].name = "again"
    assert list(optimized(proto, settings=ALL).functions) == ["f1"]


def chain(depth, width):
    """Each function calls the next one `width` times."""
    calls = "".join(f"    c{i + 1} = PartitionedCall(c{i}, f=&NEXT, Tout=[float32])\n" for i in range(width))
    leaf = "def NEXT(c0: float32):\n    r = Neg(c0)\n    return r"
    top = "x = Placeholder(dtype=float32)\ny = PartitionedCall(x, f=&f0)\n"
    proto = optihost.Graph.parse(f"{top}def f0(c0: float32):\n{calls}    return c{width}\n{leaf}").to_proto()
    functions = {function.signature.name: function.SerializeToString() for function in proto.library.function}
    del proto.library.function[:]
    for level in range(depth):
        function = proto.library.function.add()
        function.ParseFromString(functions["f0" if level < depth - 1 else "NEXT"])
        function.signature.name = f"f{level}"
        for node in function.node_def if level < depth - 1 else ():
            node.attr["f"].func.name = f"f{level + 1}"
    return proto


def test_nesting_deeper_than_python_can_recurse_takes_one_pass():
    graph = optimized(chain(1200, 1), max_rounds=1)
    assert graph.op_counts() == {"Identity": 1, "Neg": 1, "Placeholder": 1}
    assert tf_run(graph, {"x": 2.0}, ["y"]) == [-2.0]


def test_calls_that_double_never_grow_the_model_unasked():
    proto = chain(60, 2)
    assert len(optimized(proto, passes=None)) <= len(optihost.Graph.load(proto))
    with pytest.raises(optihost.InputError, match=r"more than 1,000,000 nodes.*inline_functions\.max_nodes"):
        optimized(proto, settings=ALL)
    assert optimized(chain(4, 2), settings=ALL).op_counts()["Neg"] == 8
    with pytest.raises(optihost.InputError, match="more than 5 nodes"):
        optimized(chain(4, 2), settings=ALL | {"inline_functions.max_nodes": 5})


@pytest.mark.parametrize("target", ["tfjs", "onnx"])
def test_calls_that_double_are_refused_at_once_for_a_reader_that_wants_none(target):
    with pytest.raises(optihost.InputError, match="more than 1,000,000 nodes"):
        optimized(chain(41, 2), target=target)
    assert optimized(chain(4, 2), target=target).op_counts()["Neg"] == 8


def test_an_argument_may_come_from_an_unknown_op():
    graph = """
        x = Mystery()
        before = Mystery()
        call = PartitionedCall(x, ^before, f=&f, Tin=[float32], Tout=[float32])
        y = Exp(call)
        def f(a: float32):
            r = Tanh(a)
            return r
    """
    assert not calls_in(optimized(optihost.Graph.parse(graph).to_proto()))


MIXED_CALLS = """
    x = Placeholder(dtype=float32)
    first = pair(x, x)
    second = pair(first:1, first)
    checked = CheckNumerics(second, message="")
    guarded = pair(checked, second:1)
    half_used = pair(second, second:1)
    ordered = pair(x, x, ^checked)
    awaited = pair(x, second)
    passed_on = through(second)
    y = AddN(guarded, guarded:1, half_used, ordered, ordered:1, awaited, awaited:1, passed_on, ^awaited)
    def pair(a: float32, b: float32):
        s = Sub(a, b)
        t = Tanh(s)
        return t, b
    def through(a: float32):
        inner = pair(a, a)
        r = Mul(inner, inner:1)
        return r
"""


def test_a_batch_inlines_as_single_calls_do():
    one_by_one, batched = (optihost.Graph.parse(MIXED_CALLS) for _ in range(2))

    def inner_first(graph):
        return sorted(graph.call_graph.nodes, key=lambda node: node.function is None)

    inliner = optihost.Inliner(one_by_one)
    assert None not in [inliner.inline(call) for call in inner_first(one_by_one)]
    assert optihost.Inliner(batched).inline_all([*inner_first(batched), batched["y"]]) == [batched["y"]]
    assert batched.to_bytes() == one_by_one.to_bytes()
    assert not inlined(MIXED_CALLS, settings=ALL).functions


def test_a_batch_makes_room_for_its_copies():
    long = "n" * 90
    steps = "".join(f"    {long}{i + 1} = Tanh({long}{i})\n" for i in range(60))
    calls = "".join(f"c{i + 1} = f(c{i})\n" for i in range(4))
    text = f"c0 = Placeholder(dtype=float32)\n{calls}y = Neg(c4)\ndef f({long}0: float32):\n{steps}    return {long}60"
    assert inlined(text, {"c0": X["x"]}, settings=ALL).op_counts() == {"Placeholder": 1, "Tanh": 240, "Neg": 1}
