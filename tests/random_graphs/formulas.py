"""Motifs that fit on one line. `{a|b}` is a choice, and a number is a constant operand that may be a near miss.

A letter stands for the same value throughout a formula: `x`, `y` and `z` are floats, `i` and `j` integers, `p` and `q`
booleans, and `c` is complex. Those of one formula broadcast together. `t` and `u` have any one type and one shape, and
`m` is such a value with at least two axes. `w` is a constant for `x`, and `a`, `b` and `d` are positive inputs.
"""

import re

import numpy as np

from random_graphs.values import Raw, is_dynamic

ARITHMETIC = """
{Mul|RealDiv|Div}(x, 1)
{Add|AddV2|Sub}(x, {0.0|-0.0})
{Mul|AddV2|Sub|RealDiv}({0.0|1|-0.0}, x)
{Add|AddV2|Sub|BitwiseOr|BitwiseXor|LeftShift|RightShift|Mul}(i, 0)
{Mul|Div|FloorDiv|TruncateDiv|Pow}(i, 1)
AddV2({Abs(x)|Square(x)|SquaredDifference(x, y)|Exp(x)|Relu(x)|Cast(i, DstT=float32)|Cast(p, DstT=float32)}, 0.0)
AddN([x{|, x|, like(x), like(x)}])
{Maximum|Minimum}({x, x|i, i|x, y|x, 0|0, x})
{BitwiseAnd|BitwiseOr|BitwiseXor}(i, {i|j})
{RealDiv|Div}(x, {2|0.25|-4|3|1024})
{Neg(Neg(x))|Invert(Invert(i))|Conj(Conj(c))|Neg(Neg(i))|Reciprocal(Reciprocal(x))}
{AddV2|Add|Sub}({x, Neg(y)|Neg(x), y|i, Neg(j)})
{Mul|RealDiv}(Neg(x), Neg(y))
AddV2({x, Mul(Neg(y), z)|i, Mul(Neg(j), i)})
{Mul|RealDiv}(Neg(x), {3|w|0})
Neg({Mul|RealDiv}(x, {3|w|0}))
{Abs|Square}({Neg|Abs}({x|i}))
Neg(Sub({x, y|i, j}))
Square(Sub({x, y|i, j}))
Mul(s := Sub(x, y), s)
{Minimum(Relu(x), 6)|Minimum(6, Relu(x))|Relu(Minimum(x, 6))|Maximum(Minimum(x, 6), 0)}
{Maximum(x, Mul(x, {0.2|0|1|1.5}))|Maximum(Mul(x, 0.25), x)}
{Select|SelectV2}({Greater|Greater|GreaterEqual}(x, 0), x, Mul(x, 0.2))
{Relu|Relu6|Abs}({Relu|Relu6|Abs|Sigmoid|Exp}(x))
Relu6(Relu(x))
{Floor|Ceil|Rint|Sign|Round}({Floor|Ceil|Rint|Round|Sign}(x))
{Mul(i, 0)|Sub(i, i)|Mul(x, 0)|Sub(x, x)|RealDiv(x, x)}
{AddV2|Sub|Mul}({AddV2|Sub|Mul}({i|i|x}, {3|100}), {5|127})
{Sub(AddV2(i, j), j)|AddV2(Sub(i, j), j)|Sub(AddV2(x, y), y)}
{AddV2|Mul|Maximum|Less|Sub}(x, {BroadcastTo(y, Shape(x))|Fill(Shape(x), scalar(x))|ZerosLike(x)|OnesLike(y)|ZerosLike(y)})
{AddV2|Mul|Sub}({Fill(Shape(y), scalar(x))|Tile(y, [{1|2}] * y.rank)|OnesLike(x)}, x)
{AddV2|Mul|Sub}(x, {ExpandDims(row(x), {0|0|-1})|Reshape(row(x), [1] * (x.rank - 1) + [-1])})
{Sum|Max|Min|Mean|Prod}(Reshape({x|i}, [-1]), {0|[0]|-1})
{Erfc|Expm1|Log1p|Inv}(x)
{Erfc|Erf|Expm1|Log1p|Inv|Snapshot|Tanh|Sigmoid|Sqrt|Rsqrt|Softplus|Elu|Selu|Sin|Log|Exp|Softmax}({x|x|w})
{AddV2|Sub|Mul|RealDiv|Maximum|Minimum|FloorMod|FloorDiv|Pow|DivNoNan|MulNoNan|Less}({x, {y|w}|wild(w), wild(w)})
{AddV2|Sub|Mul|Maximum|FloorMod|FloorDiv|TruncateDiv|Mod|Less|BitwiseXor}(wild(i), {wild(i)|3|-2})
{Neg|Abs|Sign|Relu|Relu6|Floor|Round|Rint|Square|Sqrt|Reciprocal|IsNan|IsFinite|LeakyRelu}(wild({x|x|i}))
{Sum|Max|Min|Prod|Mean|ArgMax|ArgMin|Cumsum}(wild(m), axis(m))
Mul(Mul(x, 0.5), AddV2(Erf({RealDiv(x, 2**0.5, smooth=True)|Mul(x, 0.5**0.5)}), 1))
Mul(Mul(x, {Erfc(Mul(Neg(x), 0.5**0.5))|Sub(1, Erf(Mul(x, -(0.5**0.5))))}), 0.5)
"""
LOGIC = """
{LogicalNot(LogicalNot(p))|LogicalAnd(p, p)|LogicalOr(p, p)}
{LogicalAnd|LogicalOr}({p, True|p, False|True, p|LogicalNot(p), LogicalNot(q)})
{LogicalAnd|LogicalOr}(LogicalNot(p), LogicalNot(q))
LogicalNot({Less|LessEqual|Greater|GreaterEqual|Equal|NotEqual}({x, y|i, j}))
{Equal|NotEqual|Greater}(Cast(p, DstT={float32|int32}), {0|1})
{Equal|NotEqual}(p, {True|False})
{Select|SelectV2}({flag(True)|flag(False)|LogicalNot(p)|p}, x, {like(x)|like(x)|x|y})
SelectV2(p, {array(1.0, "float32"), array({0.0|0.0|-0.0}, "float32")|array([1], "int32"), array(0, "int32")})
Cast(Cast({i|p}, DstT=number()), DstT=number())
Cast(Cast(x, DstT={float16|float32|float64}), DstT={float16|float32|float64|bool})
Cast({t, DstT=Raw(t.dtype)|wild(i), DstT=number()|wild(x), DstT={float16|float64|bool}})
Bitcast(Bitcast(Cast(i, DstT=int32), type={uint32|uint32|uint8}), type={int32|int32|uint8})
Cast({ArgMax|ArgMin}(x, axis(x)), DstT=int32)
"""
MOVEMENT = """
{Identity(t)|IdentityN([t, x])|StopGradient(t)|Snapshot(Snapshot(t))|EnsureShape(t, shape=[-1] * t.rank)}
ConcatV2([{ConcatV2([m, like(m)], k := axis(m)), m|m, ConcatV2([m, m], k := axis(m))}], {k|k|axis(m)})
ConcatV2({|[m] + }Split(k := axis(m), m, num_split={1|2|2|3}){||[::-1]}, {k|k|axis(m)})
ConcatV2([m, Slice(m, [0] * m.rank, [-1] * (m.rank - 1) + [0]){|, like(m)}], -1)
Concat(k := axis(m), [wild(m), wild(m), {m|wild(m)}])
ConcatV2([ExpandDims(t, k := {0|-1}), ExpandDims(u, {k|k|0})], k)
Pack(Unpack(m, num=m.shape[k := axis(m)], axis=k){||[::-1]}, axis={k|k|0})
{ConcatV2|stack}([(f := {Relu|Neg|Abs|Tanh|Floor})(x), f(like(x))], {0|-1})
Slice(m, [0] * m.rank, {[-1] * m.rank|sizes(m)|Shape(m)})
StridedSlice(m, [0], [{0|1|100}], [{1|1|-1|2}], begin_mask={0|1}, end_mask={0|1|1})
StridedSlice(m, [0, {0|-1|1}], [0, {0|2|-1}], [1, {1|-1}], {ellipsis|new_axis|end}_mask=1, {shrink_axis|begin}_mask=2)
[StridedSlice(m, [0, n], [0, n + 1], [1, 1], end_mask=1, shrink_axis_mask={0|2}) for n in range(m.shape[1])]{|||[1:]}
[Slice(m, [0] * (m.rank - 1) + [n], [-1] * (m.rank - 1) + [size]) for n, size in ((0, 1), (1, -1))]
SplitV(m, {[-1]|[m.shape[-1]]}, -1, num_split=1)
Tile(t, [1] * (t.rank - 1) + [{1|1|2|0}])
{Pad(m, pads(m, 0))|PadV2(m, pads(m, {0|1}), scalar(m))|MirrorPad(m, pads(m, {0|1}), mode="SYMMETRIC")}
Pad(Pad(m, pads(m, 2)), pads(m, 1))
ReverseV2({m|ReverseV2(m, [axis(m)])}, {[axis(m)]|[]|[0, 1]})
BroadcastTo(t, {Shape(t)|Shape(u)|[2, *t.shape]})
GatherV2(m, list(range(m.shape[k := axis(m)])){||[::-1]}, k)
GatherV2(GatherV2(m, (s := Unique(FloorMod(Reshape(Cast(i, DstT=int32), [-1]), dim(m, 0))))[0], 0), s[1], 0)
StridedSlice(Pack([t, u, t], axis={0|0|-1}), [k := {0|1|-1}], [k + 1], [1], shrink_axis_mask={1|1|0})
GatherV2(Pack([t, u], axis=(k := {0|-1})), {0|1|[1]}, {k|k|0})
Unpack(Pack([t, u], axis=(k := {0|-1})), num=2, axis={k|k|0})
Slice(ConcatV2([m, like(m)], -1), [0] * (m.rank - 1) + [{0|m.shape[-1]}], [-1] * (m.rank - 1) + [m.shape[-1]])
Split(k := axis(m), ConcatV2([m, like(m)], {k|k|0}), num_split=2)
SplitV(ConcatV2([m, like(m)], -1), [{m.shape[-1]|1}, -1], -1, num_split=2)
Transpose({m|Transpose(m, order(m))}, {order(m)|list(range(m.rank))})
{Transpose(Conj(c), order(c))|Conj(Transpose(c, order(c)))|ConjugateTranspose(Transpose(c, order(c)), order(c))}
Transpose({Relu|Neg|Sigmoid|Abs|Elu|Sign|Round}(Transpose(m, k := order(m))), undo(k))
Transpose({AddV2|Mul|Sub|Less}(Transpose(m, k := order(m)), {2|Transpose(like(m), k)|wild(Transpose(m, k))}), undo(k))
Transpose(Pad(Transpose(m, k := order(m)), pads(m, 1)), undo(k))
Transpose(ConcatV2([Transpose(m, k := order(m)), Transpose(like(m), k)], axis(m)), undo(k))
Reshape(Transpose(s := ExpandDims(t, {0|-1}), order(s)), [-1])
Transpose(s := {ExpandDims(t, 0)|Reshape(t, [1, -1])|Reshape(t, [-1, 1, 1])}, order(s))
Reshape(t, {Shape(t)|Shape(u)|sizes(t)|[-1]|ShapeN([t, u])[1]})
{Sum|Mean|Prod|Max|Min}({x|i}, {[]|[0]|[-1]}, keep_dims={True|False})
{Sum|Mean|Max}(ExpandDims(x, 0), [0], keep_dims=True)
{All|Any}(p, {[]|[0]}, keep_dims={True|False})
Reshape(Sum(Mul(x, y), BroadcastGradientArgs(s := Shape(x), Shape(y))[0]), s)
Reshape({Reshape(m, [-1])|ExpandDims(m, 1)|Reshape(m, [-1, m.shape[-1]])}, {Shape(m)|[-1, 1]|sizes(m)|[0, -1]})
{Squeeze(ExpandDims(t, 0){|, squeeze_dims=[0]})|ExpandDims(Reshape(t, [-1]), {0|1})|Squeeze(t)}
Reshape(m, Pack([dim(m, 0), {-1|int(np.prod(m.shape[1:]))|Prod(StridedSlice(Shape(m), [1], [0], [1], end_mask=1), [0])}]))
Reshape(m, Pack([Mul(dim(m, 0), dim(like(m), 1)), *m.shape[2:]]))
Shape({Neg(x)|AddV2(x, y)|Relu(Mul(x, 2))|Transpose(m, order(m))}{|, out_type=int64})
{Pack([dim(m, n) for n in range(m.rank)])|ConcatV2([Slice(s := Shape(m), [0], [1]), Slice(s, [1], [-1])], 0)}
Pack([dim(m, 0), dim({ExpandDims(m, -1)|Tile(m, [1] * (m.rank - 1) + [2])|ConcatV2([like(m), m], 1)}, 0), dim(x, 0)])
{ZerosLike|OnesLike|Size|Rank|Shape}(t)
Shape({Tile(m, [2] * m.rank)|Pad(m, pads(m, 2))|ConcatV2([m, like(m)], axis(m))|Where(p)|SelectV2(p, x, y)|Squeeze(m)})
Shape(StridedSlice(m, [{0|1|-1|-3}], [{0|1|-1|5}], [{1|2|-1}], begin_mask={0|1}, end_mask={0|1}))
{Range(np.int32(0), dim(m, {0|-1}), np.int32(1))|Fill(Shape(m), scalar(x))}
{Cast(Size(m), DstT=float32)|Equal(dim(m, 0), dim(like(m), 0))}
{Greater|Equal|Maximum|Minimum|FloorDiv|FloorMod|Sub|AddV2}({dim(m, 0)|Size(m)|Mul(dim(m, 0), 2)}, {0|1|2|dim(m, 1)})
"""
FAST = """
{AddV2|Sub}(x, 0)
{Sub(0, x)|RealDiv(1, a)|Mul(x, 0)|RealDiv(0, a)|Sub(x, x)|RealDiv(a, a)}
RealDiv(x, {3|w}, smooth=True)
{{AddV2|Sub}({AddV2|Sub}(x, {3|w}), 1.5)|Mul(Mul(x, {3|w}), 0.3)}
{AddV2|Sub}({Mul(x, z), Mul(y, z)|RealDiv(a, d), RealDiv(b, d)})
{Sub(AddV2(x, y), y)|AddV2(Sub(x, y), y)|Neg(Sub(x, y))}
AddV2({AddV2(x, like(x))|AddN([x, x])}, {like(x)|y})
{Log(AddV2(a, 1), smooth=True)|Sub(Exp(a), 1)|Reciprocal(AddV2(Exp(Neg(a), smooth=True), 1), smooth=True)}
Log(Softmax(a), smooth=True)
Pow(a, {0|1|2|0.5|-0.5|-1|3})
{Reciprocal(Reciprocal|Log(Exp|Exp(Log|Square(Sqrt|Sqrt(Square|Reciprocal(Sqrt|Sqrt(Reciprocal}(a), smooth=True)
{RealDiv(x, Sqrt(a)|Mul(x, Reciprocal(a)|RealDiv(x, Reciprocal(a)}, smooth=True)
Maximum({x, 0|0, x})
LogicalNot({Less|GreaterEqual}(a, b))
{ArgMax|ArgMin}({Exp|Neg|Rsqrt|Log|Tanh|Softmax|LogSoftmax}(a), axis(a), smooth=True)
{Max|Min}({Exp|Neg|Rsqrt|Sqrt|Sigmoid}(a), [axis(a)])
"""
TRAINING = """
{Select|SelectV2}(flag({True|False}), a, b)
Unpack(Pack([a, b]), num=2)[{0|1}]
Slice(ConcatV2([a, b], -1), [0] * a.rank, [-1] * (a.rank - 1) + [a.shape[-1]])
{Neg(Neg(a))|Abs(Neg(a))|Relu(Relu(a))|Floor(Round(a))|Mul(Identity(a), b)|AddV2(a, Neg(b))|Mul(StopGradient(a), b)}
"""
_FLOATS = ("float32",) * 8 + ("float64", "float16")
_INTEGERS = ("int32",) * 4 + ("int64", "int64", "uint8", "int8", "int16")
_TYPES = (*dict.fromkeys(_FLOATS + _INTEGERS), "uint32", "bool")
_CHOICE = re.compile(r"\{([^{}]*)\}")


class _Names(dict):
    """The names in a formula, each drawn when it is first used."""

    def __init__(self, scope):
        g = self.scope = scope
        self.exact, self.first = g.chance(0.6), None
        super().__init__(
            np=np,
            Raw=Raw,
            array=g.constant,
            like=lambda value: g.like(value, exact=self.exact),
            wild=lambda value: g.weights(value.shape, value.dtype, "wild"),
            scalar=lambda value: g.pick(value.dtype, shape=()),
            row=lambda value: g.pick(value.dtype, shape=value.shape[-1:]),
            flag=lambda truth: g.constant(np.full(g.one((), (), (1,)), truth)),
            number=lambda: Raw(g.one(*_TYPES)),
            axis=lambda value: g.random.randrange(-value.rank, max(value.rank, 1)),
            order=lambda value: g.random.sample(range(value.rank), value.rank),
            undo=lambda order: order if g.accident(0.1) else np.argsort(order).tolist(),
            sizes=lambda value: [-1 if is_dynamic(size) else size for size in value.shape],
            pads=lambda value, most: [[g.random.randint(0, most) for _ in "ab"] for _ in value.shape],
            dim=lambda value, n: g.StridedSlice(g.Shape(value), [n], [n + 1], [1], shrink_axis_mask=1),
            stack=lambda parts, axis: g.Pack(parts, axis=axis),
        )

    def _broadcasting(self, *dtypes):
        g = self.scope
        if self.first is None:
            self.first = g.pick(*dtypes, exact=self.exact)
            return self.first
        dtype = self.first.dtype if self.first.dtype in dtypes else g.one(*dtypes)
        return g.partner(self.first, dtype, exact=self.exact)

    def _draw(self, name):
        g = self.scope
        floats = _FLOATS[:-1] if g.draft.fast_math else _FLOATS
        match name:
            case "x" | "y" | "z":
                return self._broadcasting(*floats)
            case "i" | "j":
                return self._broadcasting(*_INTEGERS)
            case "p" | "q":
                return self._broadcasting("bool")
            case "a" | "b" | "d":
                shape = self.first.shape if self.first else g.new_shape(g.one(1, 2, 3))
                value = g.see(g.placeholder(self.first.dtype if self.first else "float32", shape, "positive"))
                self.first = self.first or value
                return value
            case "c":
                return g.pick("complex64", ranks=(2, 3))
            case "t" | "m":
                return g.pick(*floats, "int32", "int64", "bool", ranks=(2, 3, 4) if name == "m" else None)
            case "u":
                return g.like(self["t"])
            case "w":
                return g.weights(self["x"].shape[1:][-1:], self["x"].dtype)
        if name in _TYPES:
            return Raw(name)
        if name[0].isupper():
            return getattr(g, name)
        raise KeyError(name)

    def __missing__(self, name):
        self[name] = self._draw(name)
        return self[name]


def motif(formula):
    def add(scope, **given):
        source = formula
        while "{" in source:
            source = _CHOICE.sub(lambda match: scope.one(*match[1].split("|")), source)
        names = _Names(scope)
        names.update(given)
        names.first = given.get("x")
        # A comprehension looks its names up as globals, which does not go through `__missing__` in every Python.
        for name in re.findall(r"\b(?:[A-Z]\w+(?=\()|m\b)", source) if " for " in source else ():
            names[name]
        return eval(source, names)

    add.__name__ = formula
    return add


def motifs(*tables):
    return [motif(line) for table in tables for line in table.strip().splitlines()]
