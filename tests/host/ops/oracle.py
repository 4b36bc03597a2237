"""Runs one op in TensorFlow and in optihost, and checks facts against the tensors that TensorFlow gave."""

import math
import os
from typing import NamedTuple

import numpy as np
from ops.inputs import EVERY, GENERATORS, Draw

import optihost
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import QUANTIZED, DType
from optihost.ir.analysis import rules
from optihost.ir.store import forms
from optihost.ops import signatures
from optihost.ops.facts import Fact, Size, product

SEED = os.environ.get("OPTIHOST_TEST_SEED", "0")
STORE = optihost.Graph()._store


class OpCase(NamedTuple):
    op: str
    form: forms.Form
    arrays: list

    @classmethod
    def of(cls, op, arguments, attrs):
        """A list stands for an argument of several tensors. Types and counts come from the arguments."""
        signature, attrs, arrays = signatures.standard(op), dict(attrs), []
        for declared, argument in zip(signature.inputs, arguments, strict=True):
            group = [np.asarray(x) for x in (argument if isinstance(argument, list) else [argument])]
            arrays += group
            if declared.number_attr:
                attrs[declared.number_attr] = len(group)
            if declared.type_list_attr:
                attrs[declared.type_list_attr] = [DType.of(x.dtype) for x in group]
            if declared.type_attr and group:
                attrs.setdefault(declared.type_attr, DType.of(group[0].dtype))
        for array in arrays:
            array.flags.writeable = False
        return cls(op, forms.Form(forms.decode(forms.encode(op, attrs, signature)[0]), signature, False, {}), arrays)

    def __repr__(self):
        return f"{self.op}({self.arrays}, {dict(self.form.attrs)})"

    def _execute(self):
        """TensorFlow's input tensors, and its outputs or None if it raises."""
        import tensorflow as tf
        from tensorflow.python.eager import context, execute  # tf.raw_ops renames arguments and lacks the fused ops

        types = [run.dtype for run in self.form.inputs for _ in range(run.length)]
        tensors = [
            tf.bitcast(x, tf.as_dtype(int(dtype))) if dtype in QUANTIZED else tf.constant(x, tf.as_dtype(int(dtype)))
            for x, dtype in zip(self.arrays, types, strict=True)
        ]
        attrs = tuple(part for name, value in self.form.attrs.items() for part in (name, _plain(value)))
        try:
            return tensors, execute.execute(self.op.encode(), self.form.output_count, tensors, attrs, context.context())
        except tf.errors.OpError:
            return tensors, None

    def shares_memory(self):
        """Whether an output is part of an input. The inputs are held meanwhile, so no kernel may overwrite one."""
        inputs, outputs = self._execute()
        if all(x.dtype == "string" for x in inputs + outputs) and "T" not in self.form.attrs:
            return True  # NumPy gets copies of strings, and the op has no other type to try
        return any(np.shares_memory(x._numpy(), y._numpy()) for x in inputs for y in outputs)

    def tensorflow(self):
        """The outputs, or None if TensorFlow raises."""
        _, results = self._execute()
        if results is None:
            return None
        return [
            np.asarray(result.numpy(), dtype.numpy).reshape(result.shape)
            for result, dtype in zip(results, rules.output_types(self.form), strict=True)
        ]

    def evaluate(self, arrays=None):
        return rules.evaluate(STORE, self.form, self.arrays if arrays is None else arrays)

    def infer(self, facts=None):
        return rules.infer(STORE, self.form, [Fact.of(x) for x in self.arrays] if facts is None else facts)


def calls(op, count=None):
    """Generated calls of an op, each with the source of its random choices."""
    generate, usual = GENERATORS[op]
    draw = Draw(f"{op} {SEED}")
    draw.op, draw.signature = op, signatures.standard(op)
    declared = [attr.allowed_values.list.type for attr in draw.signature.proto.attr if attr.name in ("T", "Ta")]
    draw.allowed = [dtype for dtype in EVERY if not declared or not declared[0] or dtype in declared[0]]
    for _ in range(count or usual):
        *arguments, last = generate(draw)
        yield draw, OpCase.of(op, arguments, last) if isinstance(last, dict) else OpCase.of(op, [*arguments, last], {})


def _plain(value):
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, ShapeAttr):
        return None if value.dims is None else list(value.dims)
    return int(value) if isinstance(value, DType) else value


def _broadcast(members):
    return next((member for member in members if member != 1), 1)


# What each recipe means. Any other just has to be a function of its ingredients.
RECIPES = {
    "divide": lambda total, part: int(total / part),
    "modulo": lambda total, part: total % part,
    "at most": min,
    "minimum": min,
    "maximum": max,
    "broadcast": _broadcast,
    "one if empty": lambda dim, others: 1 if dim == 0 and 0 in others else dim,
}


class Run:
    """The values that symbols have in one run. A symbol that is new takes the first value that it is compared with."""

    def __init__(self, results=None):
        self.values, self.named = {}, {}
        self.results = {} if results is None else results

    def symbol_for(self, number, random):
        """A size that is `number` in this run: often one met before, and sometimes a multiple or a product."""
        choice = random.random()
        divisors = [divisor for divisor in (2, 3) if number % divisor == 0]
        if choice < 0.25 and divisors:
            divisor = random.choice(divisors)
            factor = divisor if choice < 0.15 else self.symbol_for(divisor, random)
            return product([factor, self.symbol_for(number // divisor, random)])
        if choice > 0.8 or number not in self.named:
            self.named[number] = Size._fresh(f"n{len(self.values)}={number}")
            self.bind(self.named[number], number)
        return self.named[number]

    def bind(self, size, number):
        ((symbol, _),) = size._powers
        self.values[symbol] = number

    def blur(self, array, random):
        """A fact that holds for the array, with some of it symbolic or unknown."""
        fact, choice = Fact.of(array), random.random()
        if choice < 0.08:
            return Fact(fact.dtype)
        if choice < (0.15 if fact.elements else 0.7):
            shape = tuple(self.symbol_for(dim, random) if random.random() < 0.6 else dim for dim in fact.shape)
            return Fact(fact.dtype, shape)
        if fact.elements and choice < 0.65:
            return fact._replace(elements=tuple(self._blur_element(element, random) for element in fact.elements))
        return fact

    def _blur_element(self, element, random):
        choice = random.random()
        if choice < 0.5 and type(element) is int and 0 <= element < 100:
            return self.symbol_for(element, random)
        return None if choice > 0.85 else element

    def value(self, part):
        if isinstance(part, Size):
            return part.factor * math.prod(self._symbol(symbol) ** power for symbol, power in part._powers)
        return type(part)(map(self.value, part)) if isinstance(part, tuple | frozenset) else part

    def _symbol(self, symbol):
        if not symbol.recipe:
            return self.values[symbol]
        kind, *parts = symbol.recipe
        if kind == "sum":
            return parts[1] + sum(factor * self.value(Size(1, powers)) for powers, factor in parts[0])
        parts = self.value(tuple(parts))
        return RECIPES[kind](*parts) if kind in RECIPES else self.results[kind, parts]

    def holds(self, dim, number):
        if not isinstance(dim, Size):
            return dim is None or dim == number
        ((symbol, power), *others) = dim._powers
        if (dim.factor, power, others) == (1, 1, []):
            if not symbol.recipe:
                self.values.setdefault(symbol, number)
            elif symbol.recipe[0] not in (*RECIPES, "sum"):
                self.results.setdefault((symbol.recipe[0], self.value(symbol.recipe[1:])), number)
        return number >= 0 and self.value(dim) == number

    def is_true(self, fact, array):
        for claimed, actual in ((fact.shape, array.shape), (fact.elements, fact.elements and array.ravel().tolist())):
            if claimed is not None and not (len(claimed) == len(actual) and all(map(self.holds, claimed, actual))):
                return False
        return fact.dtype.numpy == array.dtype and (fact.elements is None or len(fact.elements) == array.size)

    def check(self, fact, array, context):
        assert self.is_true(fact, array), f"{fact} is false of {array!r} in {context}"
