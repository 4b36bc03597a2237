"""A plan is a model before it is exported: some motifs, and which of them reads what.

A motif is a function that builds a part of a model from random choices. To add one, write it in the file of its subject:

    @layer(IMAGE, gives=IMAGE)
    def upsampling(draw, layers, x):        # `layers` is that of Keras 3 or of tf-keras
        return layers.UpSampling2D(draw.choice([1, 2]))(x)

    @code(ROWS, gives=ROWS)
    def gate(draw, x):                      # in a Keras layer, a tf.function or graph mode
        return x * tf.sigmoid(x @ draw.weight(x.shape[-1], 1))

A motif is traced several times, also with other sizes, so its choices must not depend on a batch, a length or a height.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from random_models.kinds import Kind

KERAS = ("keras", "tf_keras")
PLAIN = ("function", "graph", "graph_v1_flow")
MOTIFS = {}
CHECK = "must_hold"
"""Is in the name or the message of each check. An input that fails one must fail in the optimized model too."""


@dataclass(frozen=True)
class Several:
    """In the place of a kind that a motif takes: a list of new inputs, of one of these kinds or of a mix."""

    kinds: tuple


@dataclass(frozen=True)
class Motif:
    build: Callable
    takes: tuple
    gives: tuple
    is_layer: bool
    exporters: tuple
    often: float = 1
    traits: tuple = ()
    """Any of "loop", "half" (it rounds to a half type), "training" (it differs in training), "static" (it needs a fixed
    length) and "own_inputs" (it reads no other motif's result)."""


def _register(is_layer, default_exporters):
    def decorator(*takes, gives, exporters=default_exporters, suffix="", **more):
        def register(build):
            assert build.__name__ + suffix not in MOTIFS
            given = gives if isinstance(gives, tuple) else (gives,)
            MOTIFS[build.__name__ + suffix] = Motif(build, takes, given, is_layer, exporters, **more)
            return build

        return register

    return decorator


layer = _register(True, KERAS)
code = _register(False, KERAS + PLAIN)


def for_each(register, *kinds, **more):
    """Register a motif that gives the kind that it takes, as a `layer` or as `code`, for each of these kinds."""

    def decorator(build):
        for kind in kinds:
            register(kind, gives=kind, suffix=f"_of_{kind.name}", **more)(build)
        return build

    return decorator


class Draw(random.Random):
    """The choices of one step, which are the same in each trace."""

    def __init__(self, seed, kept, *, has_variables, training):
        super().__init__(seed)
        self._kept, self._count = kept, 0
        self.has_variables, self.training = has_variables, training

    def chance(self, probability=0.5):
        return self.random() < probability

    def width(self):
        return self.choice([1, 2, 3, 3, 4, 4, 8])

    def array(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).normal(0, 0.6, shape).astype("float32")

    def weight(self, *shape):
        values = self.array(*shape)
        if self.chance(0.7) and self.has_variables:
            return tf.convert_to_tensor(self.keep(lambda: tf.Variable(values)))
        return tf.constant(values)

    def keep(self, make):
        """A variable or a table, which is made in the first trace and saved with the model."""
        self._count += 1
        if self._count not in self._kept:
            with tf.init_scope():
                self._kept[self._count] = make()
        return self._kept[self._count]

    def size(self, x, axis):
        """A size as people write it: a number if it is known, or else a tensor."""
        return tf.shape(x)[axis] if self.chance(0.3) or x.shape[axis] is None else x.shape[axis]

    def project(self, x, width):
        return tf.matmul(x, self.weight(x.shape[-1], width))


@dataclass(frozen=True)
class Step:
    name: str
    motif: Motif
    seed: int
    reads: tuple
    """For each argument, the name of a value or a list of names."""
    writes: tuple


@dataclass
class Plan:
    exporter: str
    seed: int
    sizes: dict
    """A size of None is open."""
    is_mixed: bool = False
    """Whether Keras computes in float16."""
    training: bool = False
    kinds: dict[str, Kind] = field(default_factory=dict)
    inputs: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def has(self, trait):
        return any(trait in step.motif.traits for step in self.steps) or (trait == "half" and self.is_mixed)

    def shape(self, name, **sizes):
        return [(self.sizes | sizes).get(axis, axis) for axis in ("batch", *self.kinds[name].axes)]

    def __str__(self):
        lines = [f"{self.exporter}{' in mixed_float16' * self.is_mixed}"]
        lines += [f"{name}: {self.kinds[name].dtype}{self.shape(name)}" for name in self.inputs]
        lines += [f"{', '.join(s.writes)} = {s.name}({', '.join(map(str, s.reads))})" for s in self.steps]
        return "\n  ".join([*lines, f"return {', '.join(self.outputs)}"])


def make_plan(seed, attempt=0, motifs=None):
    """`motifs` names those to use, in the place of a random few."""
    rng = random.Random(f"{seed}/{attempt}")
    shares = {"keras": 3, "tf_keras": 2, "function": 2, "graph": 2, "graph_v1_flow": 1.5}
    shares = {key: share for key, share in shares.items() if all(key in MOTIFS[m].exporters for m in motifs or ())}
    [exporter] = rng.choices(list(shares), shares.values())
    # The sizes are often equal, since that is when one axis is taken for another.
    sizes = {
        "batch": rng.choice([None, None, None, None, 1, 1, 2]),
        "length": rng.choice([None, None, 1, 2, 3, 4, 4, 6, 24]),
        "width": rng.choice([2, 3, 4]),
        "height": rng.choice([4, 6]),
        "breadth": rng.choice([4, 6, 8]),
        "channels": rng.choice([1, 3, 4]),
    }
    plan = Plan(exporter, rng.getrandbits(32), sizes, is_mixed=exporter in KERAS and rng.random() < 0.06)
    unread = []
    for number in range(len(motifs) if motifs else rng.choice([1, 2, 2, 3, 3, 4, 5])):
        name = motifs[number] if motifs else _next_motif(plan, unread, rng)
        motif = MOTIFS[name]
        reads = tuple(_argument(plan, motif, kind, unread, rng) for kind in motif.takes)
        writes = tuple(f"{name}_{number}{'abcd'[port]}" for port in range(len(motif.gives)))
        plan.kinds.update(zip(writes, motif.gives, strict=True))
        plan.steps.append(Step(name, motif, rng.getrandbits(32), reads, writes))
        unread += writes
    plan.outputs = [name for step in plan.steps for name in step.writes if name in unread or rng.random() < 0.15]
    rng.shuffle(plan.outputs)
    if plan.has("static"):
        sizes["length"] = sizes["length"] or 4
    return plan


def _next_motif(plan, unread, rng):
    """Mostly one that goes on from what is there."""
    at_hand = [plan.kinds[name] for name in unread]
    weights = {
        name: motif.often * (3 if motif.is_layer else 1) * (12 if motif.takes[0] in at_hand else 1)
        for name, motif in sorted(MOTIFS.items())
        if plan.exporter in motif.exporters
    }
    return rng.choices(list(weights), weights.values())[0]


def _argument(plan, motif, kind, unread, rng):
    def new_input(kind):
        # The alphabet does not give the inputs' order.
        name = f"{rng.choice('abcxyz')}_{kind.name}{len(plan.inputs)}"
        plan.inputs.append(name)
        plan.kinds[name] = kind
        return name

    if isinstance(kind, Several):
        kinds = kind.kinds if rng.random() < 0.4 else [rng.choice(kind.kinds)]
        return [new_input(rng.choice(kinds)) for _ in range(rng.choice([2, 4, 6, 8]))]
    known = [name for name, each in plan.kinds.items() if each == kind and "own_inputs" not in motif.traits]
    if (waiting := [name for name in unread if name in known]) and rng.random() < 0.9:
        unread.remove(waiting[-1])
        return waiting[-1]
    return rng.choice(known) if known and rng.random() < 0.5 else new_input(kind)
