"""Graphs for the ops that cannot run alone, each with the shapes expected of some tensors. `x` is their only input."""

X = "x = Placeholder(dtype=float32, shape=<?, 3>)\n"

_UPDATES = {
    "Assign": "k",
    "AssignAdd": "k",
    "AssignSub": "k",
    "ScatterAdd": "int32[2]{0, 1}, k",
    "ScatterSub": "int32[2]{0, 1}, k",
    "ScatterUpdate": "int32[2]{0, 1}, k",
    "ApplyGradientDescent": "0.5, k",
    "ApplyAdagrad": "w, 0.5, k",
    "ApplyMomentum": "w, 0.5, k, 0.5",
    "ApplyAdadelta": "w, u, 0.5, 0.5, 0.5, k",
    "ApplyAdam": "w, u, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, k",
    "ApplyFtrl": "w, u, k, 0.5, 0.5, 0.5, -0.5",
    "ApplyRMSProp": "w, u, 0.5, 0.5, 0.5, 0.5, k",
}

_GRAPHS = {
    "variables": (
        "k = Fill(int32[2]{2, 3}, 1.0)\n"
        + "".join(f"{v}0 = VariableV2(dtype=float32, shape=<2, 3>)\n{v} = Assign({v}0, k)\n" for v in "vwu")
        + "".join(f"{op.lower()} = {op}(v, {arguments})\n" for op, arguments in _UPDATES.items())
        + """
        ready = IsVariableInitialized(v, dtype=float32)
        same = RefIdentity(v)
        routed = RefSwitch(v, true)
        entered = RefEnter(v, frame_name="f")
        left = RefExit(entered)
        """,
        {"applyadam": "2, 3", "routed:1": "2, 3", "left": "2, 3", "ready": ""},
    ),
    "reshaped variable": (
        """
        v = VariableV2(dtype=float32, shape=<2, 3>)
        y = Assign(v, x, validate_shape=false)
        """,
        {"y": None},
    ),
    "lookup": (
        """
        table = MutableHashTableV2(key_dtype=int64, value_dtype=int64)
        keys = Cast(x, DstT=int64)
        y = LookupTableFindV2(table, keys, int64[]{0})
        """,
        {"y": "x[0], 3"},
    ),
    "counts": (
        """
        ids = Cast(x, DstT=int32)
        small = FloorMod(ids, 4)
        dense = DenseBincount(small, 4, float32[0]{})
        flat = Reshape(small, [-1])
        size = Size(flat, out_type=int64)
        splits = Pack(int64[]{0}, size)
        ragged = RaggedBincount(splits, flat, 4, float32[0]{})
        words = AsString(flat)
        pairs = StringNGrams(words, splits, separator=" ", ngram_widths=[2], left_pad="", right_pad="", pad_width=0, preserve_short_sequences=false)
        empty = EmptyTensorList(int32[2]{-1, 3}, -1, element_dtype=float32)
        pushed = TensorListPushBack(empty, x, element_dtype=float32)
        joined = TensorListConcatV2(pushed, int32[2]{-1, 3}, int64[0]{}, element_dtype=float32)
        """,  # noqa: E501
        {"dense": "x[0], 4", "ragged": "ragged[0], 4", "pairs:1": "2", "joined": "joined[0], 3"},
    ),
    "lookup of vectors": (
        """
        table = MutableDenseHashTableV2(int64[3]{77}, int64[3]{78}, value_dtype=int64)
        keys = Cast(x, DstT=int64)
        y = LookupTableFindV2(table, keys, int64[]{0})
        """,
        {"y": None},
    ),
    "examples": (
        """
        column = Sum(x, 1)
        text = AsString(column)
        blank = Substr(text, 0, 0)
        serialized = EnsureShape(blank, shape=<?>)
        """
        """old = ParseExample(serialized, string[0]{}, string[]{"s"}, string[]{"d"}, float32[2]{1.0}, Nsparse=1, """
        """Ndense=1, sparse_types=[int64], Tdense=[float32], dense_shapes=[<2>])\n"""
        """        new = ParseExampleV2(serialized, string[0]{}, string[1]{"s"}, string[1]{"d"}, string[1]{"r"}, """
        """float32[2]{1.0}, num_sparse=1, sparse_types=[int64], dense_shapes=[<2>], ragged_value_types=[int64], """
        """ragged_split_types=[int64])
        flat = SparseReshape(int64[1, 2]{0, 1}, int64[2]{2, 3}, int64[1]{6})
        """,
        {"old:3": "serialized[0], 2", "new:3": "serialized[0], 2", "new:2": "2", "flat": "1, 1"},
    ),
    "segments": (
        "".join(
            f"{kind.lower()} = SparseSegment{kind}WithNumSegments(float32[2, 4]{{1.0}}, int32[1]{{1}}, int32[1]{{0}}, 3)\n"
            for kind in ("Mean", "SqrtN", "Sum")
        ),
        {"mean": "3, 4", "sqrtn": "3, 4", "sum": "3, 4"},
    ),
    "cells": (
        """
        h = MatMul(x, float32[3, 2]{0.5})
        steps = Pack(x, x)
        none = Const(float32[2]{0.0})
        old = BlockLSTM(int64[]{2}, steps, h, h, float32[5, 8]{0.5}, none, none, none, float32[8]{0.0})
        new = BlockLSTMV2(int64[]{2}, steps, h, h, float32[5, 8]{0.5}, none, none, none, float32[8]{0.0})
        gru = GRUBlockCell(x, h, float32[5, 4]{0.5}, float32[5, 2]{0.5}, float32[4]{0.0}, none)
        """,
        {"old:6": "2, x[0], 2", "new:1": "2, x[0], 2", "gru:3": "x[0], 2"},
    ),
    "resources": (
        """
        handle = VarHandleOp(dtype=float32, shape=<2, 3>)
        ready = VarIsInitializedOp(handle)
        write = AssignVariableOp(handle, x, dtype=float32, ^ready)
        y = ReadVariableOp(handle, dtype=float32, ^write)
        table = HashTableV2(key_dtype=int64, value_dtype=int64)
        size = LookupTableSizeV2(table)
        one = ScalarSummary(string[]{"one"}, 1.0)
        many = HistogramSummary(string[]{"many"}, x)
        both = MergeSummary(one, many)
        printed = Print(x, U=[])
        """,
        {"y": None, "handle": "", "size": "", "both": "", "printed": "x[0], 3"},
    ),
    "lists": (
        """
        rows = TensorListFromTensor(x, -1, element_dtype=float32)
        length = TensorListLength(rows)
        stacked = TensorListStack(rows, int32[1]{3}, element_dtype=float32)
        reserved = TensorListReserve(int32[2]{-1, 3}, 2, element_dtype=float32)
        written = TensorListSetItem(reserved, 0, x, element_dtype=float32)
        item = TensorListGetItem(written, 0, int32[2]{9, 3}, element_dtype=float32)
        all = TensorListStack(written, -1, element_dtype=float32, num_elements=2)
        some = TensorListGather(written, int32[1]{0}, -1, element_dtype=float32)
        empty = EmptyTensorList(int32[2]{-1, -1}, -1, element_dtype=float32)
        pushed = TensorListPushBack(empty, x, element_dtype=float32)
        popped = TensorListPopBack(pushed, -1, element_dtype=float32)
        """,
        {"stacked": "stacked[0], 3", "item": "item[0], 3", "all": "2, all[1], 3", "some": "1, some[1], 3"},
    ),
    "lists that change what they hold": (
        """
        k = Fill(int32[2]{2, 3}, 1.0)
        rows = TensorListFromTensor(k, -1, element_dtype=float32)
        row = TensorListGetItem(rows, 0, -1, element_dtype=float32)
        other = TensorListSetItem(rows, 0, float32[1]{1.0}, element_dtype=float32)
        changed = TensorListGetItem(other, 0, -1, element_dtype=float32)
        longer = TensorListResize(rows, 3)
        added = TensorListGetItem(longer, 2, int32[1]{7}, element_dtype=float32)
        grown = TensorListSetItem(rows, 5, row, element_dtype=float32, resize_if_index_out_of_bounds=true)
        gap = TensorListGetItem(grown, 3, int32[1]{7}, element_dtype=float32)
        none = TensorListGather(rows, int32[0]{}, int32[1]{7}, element_dtype=float32)
        scattered = TensorListScatter(k, int32[2]{0, 1}, -1, element_dtype=float32)
        sized = TensorListScatterV2(k, int32[2]{0, 1}, -1, 2, element_dtype=float32)
        again = TensorListScatterIntoExistingList(rows, k, int32[2]{0, 1}, element_dtype=float32)
        split = TensorListSplit(k, -1, int64[2]{1, 1}, element_dtype=float32)
        """,
        {"row": "3", "changed": "changed[0]", "added": None, "gap": None, "none": "0, 7"},
    ),
    "arrays": (
        """
        array = TensorArrayV3(1, dtype=float32, element_shape=<?, 3>, clear_after_read=false)
        flow = TensorArrayWriteV3(array, 0, x, array:1)
        item = TensorArrayReadV3(array, 0, flow, dtype=float32)
        all = TensorArrayGatherV3(array, int32[1]{0}, flow, dtype=float32)
        size = TensorArraySizeV3(array, flow)
        gradient = TensorArrayGradV3(array, flow, source="g")
        second = TensorArrayV3(1, dtype=float32)
        scattered = TensorArrayScatterV3(second, int32[1]{0}, all, second:1)
        third = TensorArrayV3(1, dtype=float32)
        split = TensorArraySplitV3(third, all, int64[1]{1}, third:1)
        """,
        {"item": "item[0], 3", "all": "1, all[1], 3", "scattered": "", "size": ""},
    ),
    "v1 cond": (
        """
        size = Size(x)
        small = Less(size, 5)
        switch = Switch(x, small)
        doubled = ConcatV2(switch:0, switch:0, 1)
        negated = Neg(switch:1)
        y = Merge(doubled, negated)
        """,
        {"y": "x[0], y[1]", "y:1": ""},
    ),
    "v1 loop": (
        """
        i0 = Enter(0, frame_name="f")
        a0 = Enter(x, frame_name="f")
        b0 = Enter(x, frame_name="f")
        limit = Enter(2, frame_name="f", is_constant=true)
        one = Enter(1, frame_name="f", is_constant=true)
        i = Merge(i0, i3, T=int32)
        a = Merge(a0, a3, T=float32)
        b = Merge(b0, b3, T=float32)
        less = Less(i, limit)
        more = LoopCond(less)
        i1 = Switch(i, more)
        a1 = Switch(a, more)
        b1 = Switch(b, more)
        i2 = AddV2(i1:1, one)
        a2 = Neg(a1:1)
        b2 = ConcatV2(b1:1, b1:1, one)
        i3 = NextIteration(i2)
        a3 = NextIteration(a2)
        b3 = NextIteration(b2)
        count = Exit(i1)
        steady = Exit(a1)
        growing = Exit(b1)
        """,
        {"count": "", "steady": "x[0], 3", "growing": "x[0], b[1]"},
    ),
    "calls": (
        """
        y = PartitionedCall(x, f=&flip)
        z = PartitionedCall(y, f=&flip)
        found = PartitionedCall(x, f=&find)
        negated = Neg(x)
        others = PartitionedCall(negated, f=&find)
        def flip(a: float32):
            r = Transpose(a, int32[2]{1, 0})
            return r
        def find(a: float32):
            b = Relu(a)
            r = Where(b)
            return r
        """,
        {"y": "3, x[0]", "z": "x[0], 3", "found": "found[0], 2", "others": "others[0], 2"},
    ),
    "branches": (
        """
        size = Size(x)
        small = Less(size, 5)
        same = If(small, x, then_branch=&negate, else_branch=&negate)
        either = If(small, x, then_branch=&negate, else_branch=&widen)
        index = FloorMod(size, 2)
        any = Case(index, x, branches=[&widen, &flatten])
        def negate(a: float32):
            r = Neg(a)
            return r
        def widen(a: float32):
            r = ConcatV2(a, a, 1)
            return r
        def flatten(a: float32):
            r = Reshape(a, int32[1]{-1})
            return r
        """,
        {"same": "x[0], 3", "either": "x[0], either[1]", "any": None},
    ),
    "while": (
        """
        loop = While(0, x, x, cond=&more, body=&step)
        def more(i: int32, a: float32, b: float32):
            r = Less(i, 2)
            return r
        def step(i: int32, a: float32, b: float32):
            j = AddV2(i, 1)
            c = Neg(a)
            d = ConcatV2(b, a, 1)
            return j, c, d
        """,
        {"loop": "", "loop:1": "x[0], 3", "loop:2": "x[0], loop:2[1]"},
    ),
    "shape arithmetic": (
        """
        shape = Shape(x)
        batch = StridedSlice(shape, int32[1]{0}, int32[1]{1}, int32[1]{1}, shrink_axis_mask=1)
        twice = Mul(batch, 2)
        dims = Pack(twice, 6)
        filled = Fill(dims, 1.0)
        count = Prod(dims, 0)
        wide = Cast(count, DstT=int64)
        quarter = FloorDiv(wide, int64[]{4})
        range = Range(int64[]{0}, quarter, int64[]{1})
        flat = Reshape(filled, int32[2]{-1, 4})
        target = Pack(twice, -1, 2)
        split = Reshape(filled, target)
        picked = GatherV2(dims, int32[2]{1, 0}, 0)
        random = RandomUniform(picked, dtype=float32)
        tiled = Tile(x, dims)
        joined = ConcatV2(x, filled3, 0)
        filled3 = Reshape(filled, int32[2]{-1, 3})
        """,
        {"filled": "2*x[0], 6", "range": "3*x[0]", "flat": "3*x[0], 4", "split": "2*x[0], 3, 2"}
        | {"random": "6, 2*x[0]", "tiled": "2*x[0]*x[0], 18", "joined": "5*x[0], 3"},
    ),
}

GRAPHS = {
    name: (X + "\n".join(line.removeprefix(" " * 8) for line in text.splitlines()), shapes)
    for name, (text, shapes) in _GRAPHS.items()
}
