"""Adds nodes to the top level, a function, a branch or a loop, with the accidents that a rewrite must survive.

Each node is run eagerly as it is added. That gives its shape, and leaves TensorFlow to say what is valid.
"""

import functools
import random

import numpy as np

from optihost.runtimes.tensorflow import runtime
from random_graphs import values
from random_graphs.values import BATCH, Raw, Rejected, Value, draw, is_dynamic, is_float, text

_SIBLINGS = [
    ("Add", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "RealDiv", "SquaredDifference"),
    ("Relu", "Relu6", "Abs", "Neg", "Square", "Sign", "Elu", "Tanh", "Floor", "Identity"),
    ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"),
    ("LogicalAnd", "LogicalOr"),
    ("Select", "SelectV2"),
    ("Sum", "Mean", "Max", "Min", "Prod"),
]
_SIBLINGS_OF = {op: group for group in _SIBLINGS for op in group}
_OVERRIDDEN = {*_SIBLINGS[1], "StopGradient", "Snapshot", "Round"}
_DEVICES = ("/cpu:0", "/device:CPU:0", "/device:CPU:1", "/job:localhost/replica:0/task:0/device:CPU:1")
_MAX_SIZE, _MAX_RANK = 20_000, 8


@functools.cache
def _arguments(op):
    return list(runtime.tensorflow().Graph().op_def_for_type(op).input_arg)


class Draft:
    """What all the scopes of one graph share."""

    def __init__(self, seed, target, fast_math):
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.target, self.fast_math = target, fast_math
        self.accidents = self.random.choice([0, 0.5, 1, 1, 2])
        self.has_devices, self.is_static = self.random.random() < 0.15, self.random.random() < 0.35
        self.placeholders, self.functions, self.initializers, self.variables = [], [], [], []
        self.trains = False
        self.keeps_calls, self.extra_outputs, self.count = False, [], 0
        self.unfeedable = set()
        self.calls = set()
        self.top = Scope(self, None)


class Scope:
    def __init__(self, draft, parent, bring=None, lines=None):
        """`bring` makes a parent's value visible here. A branch or a loop of Switches shares its parent's `lines`."""
        self.draft, self.parent, self._bring = draft, parent, bring
        self.lines = [] if lines is None else lines
        self.depth = parent.depth + 1 if parent else 0
        self.pool, self.inner, self.brought = [], [], {}
        self.pivot = None  # what a node depends on, if no input keeps it in its branch or its iteration
        self.invariants = set()
        self.last_effect = None
        self._follows = {}  # for a pure node, the effect that it runs after
        self.random, self.one = draft.random, lambda *choices: draft.random.choice(choices)

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def chance(self, share):
        return self.random.random() < share

    def accident(self, share):
        return self.chance(share * self.draft.accidents)

    def fresh(self, stem):
        """Names repeat between functions, and look like the ones that inlining and rewriting make up."""
        self.draft.count += 1
        name, taken = self.one(stem, f"{stem}_1", f"call/{stem}"), self._names()
        name = name if name not in taken and self.chance(0.5) else f"{stem}.{self.draft.count}"
        taken.add(name)
        return name

    def _names(self):
        if self.parent and self.lines is self.parent.lines:
            return self.parent._names()
        return self.__dict__.setdefault("_taken", set())

    def see(self, value):
        if value.scope is self:
            return value
        if value not in self.brought:
            outer = self.parent.see(value)
            outer.used = value.used = True
            self.brought[value] = self.brought.get(outer) or self._bring(self, outer)
            self.brought[outer] = self.brought[value]
        return self.brought[value]

    def write(self, op, inputs=(), after=(), name=None, device=None, **attrs):
        """Add a node just as it is given, and return its name."""
        names = [each if isinstance(each, str) else self.see(each).name for each in inputs]
        for each in inputs:
            if isinstance(each, Value):
                self.see(each).used = True
        after = [each for each in after if each]
        if self.pivot and self.invariants.issuperset(names):
            after.append(self.pivot)
        name = name or self.fresh(op.lower().strip("_"))
        parts = [*names, *(f"^{each}" for each in dict.fromkeys(after)), *(f"{k}={text(v)}" for k, v in attrs.items())]
        self.lines.append(f"{name} = {op}({', '.join(parts)})" + (f' @ "{device}"' if device else ""))
        return name

    def effect(self, op, inputs, after=(), is_call=False, **attrs):
        """Effects form one chain, so that the graph has one right answer."""
        link, relays = self.last_effect, [node for node, effect in self._follows.items() if effect == self.last_effect]
        if relays and self.chance(0.8):
            self.draft.unfeedable.update(relays)
            is_implied = any(isinstance(each, Value) and each.scope is self and each.node in relays for each in inputs)
            link = None if is_implied and not is_call else self.one(*relays[-2:])
        self.last_effect = self.write(op, inputs, [link, *after], **attrs)
        self.draft.unfeedable.add(self.last_effect)
        return self.last_effect

    def _extras(self):
        extras, earlier = {}, self.pool + self.inner
        if earlier and self.accident(0.05):
            extras["after"] = [self.one(*earlier).node for _ in range(self.one(1, 1, 2))]
            if self.chance(0.3):
                extras["after"] = [self.write("NoOp", after=extras["after"])]
        elif self.last_effect and self.accident(0.15):
            extras["after"] = [self.last_effect]
        if self.draft.has_devices and self.chance(0.3):
            if earlier and self.chance(0.3):
                extras["_class"] = [f"loc:@{self.one(*earlier).node}"]
            else:
                extras["device"] = self.one(*_DEVICES[: 2 if self.depth else 4])
        return extras

    def constant(self, array, dtype=None):
        if self.parent and self.accident(0.1):
            return self.see(self.parent.constant(array, dtype))
        array = np.asarray(array, dtype)
        name = self.write("Const", [], value=array, dtype=Raw(array.dtype), **self._extras())
        self.inner.append(value := Value(name, self, runtime.tensorflow().constant(array), varying=False))
        return value

    def weights(self, shape, dtype="float32", style="tame"):
        array = draw(self.draft.arrays, dtype, shape, "positive" if self.draft.fast_math else style)
        if array.size and not self.draft.fast_math:
            if self.accident(0.05):
                array = np.full_like(array, array.flat[0])
            elif is_float(dtype) and self.accident(0.05):
                array.flat[0] = self.one(0.0, -0.0, np.inf, np.nan)
        return self.constant(array)

    def _number(self, number, like):
        """A constant operand. Now and then it misses the number, or has a shape, which may broadcast."""
        if self.accident(0.08) and like.dtype != "bool" and not self.draft.fast_math:
            odd = (-0.0, 0.5, -2.0, np.inf, np.nan) if like.dtype.startswith("float") else ()
            number = self.one(-number, number + 1, 0, 1, *odd)
        shape = ()
        if self.chance(0.3):
            fixed = [1 if is_dynamic(size) else size for size in like.shape]
            shape = self.one([1], fixed[-1:], fixed, [1] * like.rank, [1, *fixed], [2, *[1] * like.rank])
        with np.errstate(all="ignore"):
            array = np.full(shape, number).astype(like.dtype)
        if array.size > 1 and self.accident(0.08):
            array.flat[-1] = 3
        return self.constant(array)

    def _operand(self, given, argument, typed):
        if isinstance(given, Value):
            if not given.handle and self.accident(0.02):
                return self.op(self.one("Identity", "Identity", "StopGradient", "Snapshot"), given)
            return self.see(given)
        like = next(iter(typed.values())) if isinstance(given, bool) else typed.get(argument.type_attr or None)
        if like and isinstance(given, int | float):
            return self._number(given, like)
        if like or isinstance(given, np.ndarray):
            return self.constant(given, like and like.dtype)
        return self.constant(given, "int32")

    def op(self, op, *inputs, smooth=False, **attrs):
        """The result of a pure op, or a list of them. `smooth` vouches that these operands keep an error small."""
        if op in _SIBLINGS_OF and not attrs and not self.draft.fast_math:
            if self.accident(0.03):
                op, smooth = self.one(*_SIBLINGS_OF[op]), False
            if len(inputs) == 2 and op not in _SIBLINGS[-1] and self.accident(0.06):
                inputs, smooth = inputs[::-1], False
        declared = _arguments(op)
        groups = [
            given if argument.number_attr or argument.type_list_attr else [given]
            for argument, given in zip(declared, inputs, strict=True)
        ]
        pairs = list(zip(declared, groups, strict=True))
        typed = {a.type_attr: each for a, group in pairs for each in group if isinstance(each, Value)}
        operands, samples = [], []
        for argument, group in pairs:
            made = [self._operand(each, argument, typed) for each in group]
            operands += made
            is_list = argument.number_attr or argument.type_list_attr
            samples.append([each.sample for each in made] if is_list else made[0].sample)
        is_loose = any(each.loose for each in operands) and op not in values.SIZING
        if is_loose and op not in values.SMOOTH and not smooth:
            raise Rejected(f"{op} would magnify a rounding error")
        results = values.evaluate(op, samples, attrs)
        made = [self._results(op, operands, attrs, results, is_loose) for _ in range(1 + self.accident(0.03))]
        self.pool += made[1][:1] if len(made) > 1 else []
        return made[0] if op in ("Split", "SplitV", "Unpack", "ShapeN", "IdentityN") or len(results) > 1 else made[0][0]

    def _results(self, op, operands, attrs, samples, is_loose):
        draft, flags = self.draft, [each.varying and each.size > 0 for each in operands if is_float(each.dtype)]
        varying = op not in values.SIZING and bool(flags) and (all if op in values.JOINING else any)(flags)
        rounds = op in values.LINEAR or op in values.LOWERED.get(draft.target, ())
        rounds |= op not in values.EXACT and not varying
        rounds |= draft.fast_math and op not in values.MOVING | values.JOINING | values.SIZING
        results = [Value("", self, sample, varying=varying) for sample in samples]
        for value in results:
            value.loose = is_float(value.dtype) and (is_loose or rounds)
            if value.size > _MAX_SIZE or value.rank > _MAX_RANK or (value.loose and value.dtype == "float16"):
                raise Rejected("too large, or too coarse")
            if value.loose and value.size:
                sizes = np.abs(value.sample.numpy())
                if (~(sizes < 1e3) if draft.fast_math else np.isfinite(sizes) & (sizes > 1e4)).any():
                    raise Rejected("a later difference would be all rounding")
        extras = self._extras()
        if draft.trains and len(operands) == 1 and op in _OVERRIDDEN and self.chance(0.3):
            extras["_gradient_op_type"] = self.one("Neg", "Identity", "Square")
        name = self.write(op, operands, **attrs, **extras)
        # TensorFlow may lower a call, and then neither its arguments nor its results order its effects.
        awaited = [*(each.node for each in operands if each.node not in self.draft.calls), *extras.get("after", ())]
        if self.last_effect and any(self.last_effect in (each, self._follows.get(each)) for each in awaited):
            self._follows[name] = self.last_effect
        for port, value in enumerate(results):
            value.name, value.node = f"{name}:{port}" if port else name, name
        self.inner += results[:1] if op.startswith("FusedBatchNorm") else results
        return results

    def placeholder(self, dtype, shape, style=None):
        draft, top = self.draft, self.draft.top
        style = style or ("positive" if draft.fast_math else "any")
        hidden = [(is_dynamic(size) and not draft.is_static) or self.accident(0.05) for size in shape]
        sizes = ", ".join("?" if hide else str(size) for hide, size in zip(hidden, shape, strict=True))
        declared = Raw("<*>" if self.accident(0.04) else f"<{sizes}>")
        name = top.write("Placeholder", name=top.fresh("x"), dtype=Raw(dtype), shape=declared)
        value = Value(name, top, runtime.tensorflow().constant(draw(draft.arrays, dtype, shape, style)), used=True)
        draft.placeholders.append((value, style))
        top.pool.append(value)
        return value

    def new_shape(self, rank=None):
        rank = self.one(0, 1, 1, 2, 2, 2, 3, 3, 4) if rank is None else rank
        shape = [0 if self.accident(0.02) else self.one(1, 1, 2, 2, 3, 3, 4, 6) for _ in range(rank)]
        return (BATCH, *shape[1:]) if shape and self.chance(0.6) else tuple(shape)

    def visible(self):
        return (self.parent.visible() if self.parent else []) + self.pool

    def pick(self, *dtypes, shape=None, ranks=None, exact=False, where=lambda value: True):
        """A value of the graph so far if one fits, and mostly a recent one. Otherwise a new input or constant."""
        found = [
            value
            for value in self.visible()
            if value.dtype in dtypes
            and (shape is None or value.shape == tuple(shape))
            and (ranks is None or value.rank in ranks)
            and not (exact and value.loose)
            and where(value)
        ]
        if found and self.chance(0.8):
            return self.see(self.one(*found[-2:]) if self.chance(0.6) else self.one(*found))
        shape = self.new_shape(ranks and self.one(*ranks)) if shape is None else tuple(shape)
        if self.chance(0.12) and not any(map(is_dynamic, shape)):
            return self.weights(shape, self.one(*dtypes), self.one("tame", "wild"))
        return self.see(self.placeholder(self.one(*dtypes), shape))

    def like(self, value, **wishes):
        return self.pick(value.dtype, shape=value.shape, **wishes)

    def partner(self, value, dtype=None, **wishes):
        """A value that broadcasts with this one."""
        shape = value.shape
        if self.chance(0.35):
            shape = self.one((), shape[1:], [self.one(size, 1) for size in shape], (2, *shape)[-4:])
        return self.pick(dtype or value.dtype, shape=shape, **wishes)
