"""Parallel chains give the same values as one wide chain, and fail where they did."""

import numpy as np
import pytest
from support import check, tf_run

import optihost

COUNT = 8
FOR_TENSORFLOW = {"target": "tensorflow"}


def chains(*kinds, count=COUNT, join="y = ConcatV2({ends}, 1)", rest=""):
    """Kinds take turns. Each gives the lines of chain i, with # for its number, from `x#` to `end#`."""
    lines = [line.replace("#", str(i)) for i in range(count * len(kinds)) for line in kinds[i % len(kinds)](i)]
    ends = ", ".join(f"end{i}" for i in range(count * len(kinds)))
    return "\n".join([*lines, join.format(ends=ends), rest])


def literal(*shape, seed=0):
    numbers = np.random.default_rng(seed).normal(size=shape).astype("float32").ravel().tolist()
    return f"float32{list(shape)}{{{', '.join(map(str, numbers))}}}"


def given(dtype, shape="?, 1"):
    return f"x# = Placeholder(dtype={dtype}, shape=<{shape}>)"


def scaled(i):
    return [
        given("float32"),
        "a# = Abs(x#)",
        f"b# = Sub(a#, {i + 0.5})",
        f"end# = RealDiv(b#, {literal(1, 1, seed=i)})",
    ]


def embedded(i, size, width=2):
    return [
        f"row# = GatherV2({literal(size, width, seed=i)}, id#, 0)",
        f"end# = Reshape(row#, int32[2]{{-1, {width}}})",
    ]


def hashed(i, width=2):
    return [given("string"), f"id# = StringToHashBucketFast(x#, num_buckets={5 + i})", *embedded(i, 5 + i, width)]


def indexed(i):
    return [given("int64"), "id# = Abs(x#)", *embedded(i, 3 + i)]


def bucketized(i, dtype="float32"):
    boundaries = [-1.0, 0.0, 0.5 + i, 16777216.0][: 2 + i % 3]
    return [given(dtype), f"id# = Bucketize(x#, boundaries={boundaries})", *embedded(i, 5)]


def dense(i):
    return [
        given("float32", "?, 3"),
        f"p# = MatMul(x#, {literal(3, 4, seed=i)})",
        f"b# = BiasAdd(p#, {literal(4, seed=i)})",
        "end# = Relu(b#)",
    ]


def pooled(i):
    ids = f"id# = StringToHashBucketStrong(x#, num_buckets={2**31 + i}, key=[1, 2])"
    small = "small# = FloorMod(id#, int64[]{3})"
    return [given("string", "?, 3"), ids, small, "hot# = OneHot(small#, 3, 1.0, 0.0)", "end# = Sum(hot#, -2)"]


def feeds(text, batch):
    random, made = np.random.default_rng(batch), {}
    pools = {
        "string": np.array([b"", b"a", b"bc", b"def", b"0"], object),
        "int64": np.array([0, 1, -2]),
        "int32": np.array([-1, 0, 3, 16777215, 16777217], np.int32),
        "float32": np.array([np.nan, np.inf, -np.inf, -1, 0, 0.25, 2.5, 7], np.float32),
        "float64": np.array([np.nan, np.inf, -1, -1e-60, 0.5 - 1e-12, 16777215.5]),
    }
    for node in optihost.Graph.parse(text).nodes("Placeholder"):
        shape = [batch if size is None else size for size in node.output.declared_shape]
        made[node.name] = random.choice(pools[node.output.dtype.name], shape)
    return made


def batched(text, outputs=("y",), tame=False, **options):
    cases = [feeds(text, batch) for batch in (5, 1, 0)]
    if tame:
        cases = [
            {k: np.nan_to_num(v, posinf=1, neginf=-1) if v.dtype.kind == "f" else v for k, v in c.items()}
            for c in cases
        ]
    return check(text, cases, outputs, tolerance=1e-5 if tame else 0.0, **FOR_TENSORFLOW, **options)


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        (scaled, {"Abs": 1, "Sub": 1, "RealDiv": 1}),
        (hashed, {"StringToHashBucketFast": 1, "GatherV2": 1, "SelectV2": 0}),
        (indexed, {"Abs": 1, "GatherV2": 1, "SelectV2": 1}),
        (bucketized, {"Bucketize": 0, "UpperBound": 1, "GatherV2": 1}),
        (lambda i: bucketized(i, "int32"), {"UpperBound": 1}),
        (lambda i: bucketized(i, "float64"), {"UpperBound": 1}),
        (pooled, {"OneHot": 1, "Sum": 1}),
    ],
)
def test_chains_of_one_form_become_one_with_the_same_bits(kind, ops):
    counts = batched(chains(kind)).op_counts()
    assert {op: counts.get(op, 0) for op in ops} == ops


def test_small_dense_layers_become_one_product():
    counts = batched(chains(dense), tame=True).op_counts()
    assert (counts["BatchMatMulV2"], counts["Relu"]) == (1, 1)


MIXED = (hashed, scaled, lambda i: hashed(i, 3), indexed, bucketized)


def test_features_may_come_in_any_order_with_tables_of_any_size_and_width():
    graph = batched(chains(*MIXED))
    assert len([node for node in graph.nodes("GatherV2") if node.output.dtype.is_float]) == 3  # by width and type
    assert len(graph) < len(optihost.Graph.parse(chains(*MIXED))) / 2


def test_a_product_after_the_join_takes_the_columns_in_their_new_order():
    join = "all = ConcatV2({ends}, 1)\ny = MatMul(all, w)"
    graph = batched(chains(*MIXED, join=join, rest=f"w = Const({literal(10 * COUNT, 3)})"), tame=True)
    assert "Unpack" not in graph.op_counts()
    assert len(graph["all"].inputs) == 4 + 1


def test_tables_of_all_different_widths_still_share_their_hash():
    counts = batched(
        chains(
            lambda i: [
                given("string"),
                "low# = StringLower(x#)",
                "id# = StringToHashBucketFast(low#, num_buckets=5)",
                *embedded(i, 5, i + 1),
            ]
        )
    ).op_counts()
    assert (counts["StringToHashBucketFast"], counts["GatherV2"]) == (1, COUNT)


@pytest.mark.parametrize("join", ["y = AddN({ends})", "y = Pack({ends}, axis=1)"])
def test_other_joins(join):
    assert batched(chains(hashed, join=join), tame=True).op_counts()["GatherV2"] == 1


def test_a_lane_that_is_also_used_after_the_join_is_unpacked():
    text = chains(
        hashed,
        join="all = ConcatV2({ends}, 1)\ncross = Mul(end0, end1)\ny = ConcatV2(all, cross, row2b, 1)",
        rest="row2b = Sum(row2, 2)",
    )
    assert batched(text).op_counts()["GatherV2"] == 1


def test_embeddings_that_are_joined_twice_and_a_sum_over_the_same_features():
    def feature(i):
        weight = [
            f"w# = GatherV2({literal(5 + i, seed=i)}, id#, 0)",
            f"sum# = AddV2(w#, {f'sum{i - 1}' if i else 1.0})",
        ]
        return hashed(i) + weight

    rows = ", ".join(f"row{i}" for i in range(COUNT))
    rest = f"all = ConcatV2({rows}, 1)\npooled = Max(all, 1)\ny = ConcatV2(flat, pooled, sum{COUNT - 1}, 1)"
    counts = batched(chains(feature, join="flat = ConcatV2({ends}, 1)", rest=rest)).op_counts()
    assert (counts["GatherV2"], counts["StringToHashBucketFast"]) == (2, 1)
    assert counts["Reshape"] < COUNT / 2


def test_an_output_that_needs_one_feature_still_needs_no_other():
    text = chains(hashed, rest="z = Neg(end0)")
    graph = batched(text, ("y", "z"))
    assert graph.op_counts()["GatherV2"] == 2
    assert tf_run(graph, {"x0": [[b"a"]]}, ["z"])[0].shape == (1, 2)


def test_chains_that_feed_each_other_make_no_cycle():
    def link(i):
        source = f"end{i - 1}" if i else "x0"
        return [*[given("float32")][i:], f"a# = Abs({source})", f"b# = Sub(a#, {i + 0.5})", "end# = Square(b#)"]

    assert "Pack" not in batched(chains(link)).op_counts()


@pytest.mark.parametrize("join", ["y = ConcatV2({ends}, 0)", "y = IdentityN({ends})"])
def test_chains_whose_batches_may_differ_stay_apart(join):
    graph = optihost.optimize(optihost.Graph.parse(chains(scaled, join=join)), outputs=["y"], **FOR_TENSORFLOW).graph
    assert graph.op_counts()["Sub"] == COUNT


@pytest.mark.parametrize(
    ("name", "value"), [("x0", [[3]]), ("x3", [[-(2**63)]]), ("x1", [[2**63 - 1]]), ("x2", [[0], [0]])]
)
def test_an_index_outside_its_own_table_and_a_batch_that_does_not_fit_still_fail(name, value):
    import tensorflow as tf

    text = chains(indexed)
    graph = optihost.optimize(optihost.Graph.parse(text), outputs=["y"], **FOR_TENSORFLOW).graph
    assert graph.op_counts()["GatherV2"] == 1
    for each in (text, graph):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf_run(each, feeds(text, 1) | {name: value}, ["y"])


def test_a_lookup_that_is_a_check_stays_one():
    text = chains(indexed, join="all = ConcatV2({ends}, 1)\nsizes = Shape(all)\ny = Identity(sizes, ^row1)")
    graph = batched(text, passes=["batch_chains", "prune"])
    assert [node.op for node in graph["y"].control_inputs] == ["GatherV2"]
    assert graph.op_counts()["GatherV2"] == 1


def test_lookups_in_one_table_become_one_and_those_in_others_stay():
    def looked_up(i):
        table = f"table{i}" if i < 2 else "table2"
        return [given("string"), f"id# = LookupTableFindV2({table}, x#, int64[]{{0}})", *embedded(i, 4)]

    tables = "".join(
        f'table{i} = HashTableV2(key_dtype=string, value_dtype=int64, shared_name="t{i}")\n'
        f'fill{i} = LookupTableImportV2(table{i}, string[2]{{"a", "bc"}}, int64[2]{{{i}, 3}})\n'
        for i in range(3)
    )
    counts = batched(chains(looked_up, rest=tables), targets=["fill0", "fill1", "fill2"]).op_counts()
    assert counts["LookupTableFindV2"] == 3


def test_wide_rows_and_other_targets_are_left_alone():
    wide = chains(lambda i: [given("float32", "?, 200"), f"end# = Mul(x#, {i + 2.0})"])
    for text, target in ((wide, "tensorflow"), (chains(scaled), "portable")):
        assert (
            "Pack" not in optihost.optimize(optihost.Graph.parse(text), outputs=["y"], target=target).graph.op_counts()
        )


def test_a_sum_of_three_embeddings_for_each_feature_stores_each_table_once():
    def summed(i):
        rows = [f"row{k}_# = GatherV2({literal(3, 2, seed=3 * i + k)}, x#, 0)" for k in range(3)]
        return [given("int64"), *rows, "two# = AddV2(row0_#, row1_#)", "end# = AddV2(two#, row2_#)"]

    text = chains(summed)
    graph = check(text, {f"x{i}": np.int64([[0], [i % 3]]) for i in range(COUNT)}, **FOR_TENSORFLOW)
    assert graph.op_counts()["GatherV2"] == 3
    assert sum(node.tensor.size for node in graph.nodes("Const") if node.output.dtype.is_float) == COUNT * 3 * 6


def test_an_output_needs_no_feature_that_only_a_later_sum_has():
    own, others = (range(start, start + COUNT) for start in (0, COUNT))
    text = "\n".join(line.replace("#", str(i)) for i in (*own, *others) for line in scaled(i)).replace("?, 1", "1, 1")
    text += f"\ny = ConcatV2({', '.join(f'end{i}' for i in own)}, 1)\nsum{COUNT - 1} = Neg(y)\n"
    text += "\n".join(f"sum{i} = AddV2(sum{i - 1}, end{i})" for i in others)
    result = optihost.optimize(optihost.Graph.parse(text), outputs=["y", f"sum{others[-1]}"], **FOR_TENSORFLOW)
    given = {f"x{i}": np.float32([[i]]) for i in own}
    np.testing.assert_array_equal(tf_run(result, given, ["y"])[0], tf_run(text, given, ["y"])[0])
    assert result.graph.op_counts()["Abs"] == COUNT + 1
