"""Loops over a sequence: tf.while_loop, autograph, tf.scan and their relatives, all with random bodies."""

import sys

import tensorflow as tf

from random_models.kinds import OTHER, ROWS, SEQUENCE
from random_models.plans import code


def _cell(draw, steps, count):
    """The first states, and a function from the states and a row to the next ones. `steps` has time as its first axis."""
    width = steps.shape[-1]
    weights, bias = [draw.weight(width, width) for _ in range(2)], draw.weight(width)
    terms = [
        lambda states, own, row: row @ weights[0],
        lambda states, own, row: row @ weights[0] + bias,
        lambda states, own, row: row * own,
        lambda states, own, row: own @ weights[1],
        lambda states, own, row: states[0],
        lambda states, own, row: tf.reduce_mean(steps, 0) @ weights[1],
        lambda states, own, row: tf.reduce_sum(tf.tanh(steps - row), 0),
        lambda states, own, row: tf.reduce_max(steps * row, 0),
        lambda states, own, row: tf.sigmoid(bias),
    ]
    recipes, starts = [], []
    for _ in range(count):
        is_twin = bool(recipes) and draw.chance(0.35)
        squash = draw.choice([tf.tanh, tf.tanh, tf.sigmoid, tf.sin])
        recipes.append(recipes[-1] if is_twin else (draw.sample(terms, 2), squash, draw.chance(0.25)))
        starts.append(starts[-1] if is_twin else tf.fill([draw.size(steps, 1), width], draw.choice([0.0, 0.0, 1.0])))

    def step(states, row):
        new = []
        for index, ((one, another), squash, is_delayed) in enumerate(recipes):
            own = states[index]
            if is_delayed and index:
                new.append(states[index - 1])
            else:
                new.append(squash(one(states, own, row) + another(states, own, row) + own * 0.5))
            new[-1].set_shape(own.shape)
        return tuple(new)

    return tuple(starts), step


def _time_first(x):
    return tf.transpose(x, [1, 0, 2])


def _reader(draw, steps):
    """A function that gives the row of a step."""
    way = draw.choice(["index", "index", "gather", "list", "longer list"])
    if way in ("index", "gather"):
        return lambda t: steps[t] if way == "index" else tf.gather(steps, t)
    size = draw.size(steps, 0) + (way == "longer list")
    rows = tf.TensorArray(steps.dtype, size, element_shape=steps.shape[1:], clear_after_read=False).unstack(steps)
    # The place after the last row holds zeros, which only a list of a known shape can give.
    is_shifted = way == "longer list" and steps.shape[1:].is_fully_defined()
    return lambda t: rows.read(t + 1 if is_shifted else t)


def _condition(draw, length):
    limit = draw.choice([None, None, 3, sys.maxsize, 2**32 + 1])
    if limit is None:
        return lambda t, *_: t < length
    return lambda t, count, *_: (t < length) & (count < tf.constant(limit, tf.int64))


@code(SEQUENCE, gives=(ROWS, OTHER), often=3, traits=("loop",))
def while_loop(draw, x):
    """It gives a last state, and a list that it has filled."""
    steps, length = _time_first(x), draw.size(x, 1)
    starts, step = _cell(draw, steps, draw.randint(1, 3))
    read = _reader(draw, steps)
    dtype, note = draw.choice(
        [
            *[(tf.float32, lambda state: state)] * 3,
            (tf.bool, lambda state: state > 0.3),
            (tf.int64, lambda state: tf.cast(state > 0.3, tf.int64)),
            (tf.string, lambda state: tf.where(state > 0.3, "high", "low")),
        ]
    )
    size, place = draw.choice(
        [
            *[(length, lambda t: t)] * 2,
            (0, lambda t: t),
            (length, lambda t: length - 1 - t),
            (0, lambda t: length - 1 - t),
            (length + 2, lambda t: t),
            (1, lambda t: 0),
        ]
    )
    notes = tf.TensorArray(dtype, size, dynamic_size=isinstance(size, int) and size == 0, element_shape=starts[0].shape)

    def body(t, count, states, notes):
        states = step(states, read(t))
        return t + 1, count + 1, states, notes.write(place(t), note(states[0]))

    variables = (0, tf.constant(0, tf.int64), starts, notes)
    most = draw.choice([None, None, length, 5])
    _, _, states, notes = tf.while_loop(_condition(draw, length), body, variables, maximum_iterations=most)
    stacked = tf.transpose(notes.stack(), [1, 0, 2])
    return draw.choice([lambda: states[-1], lambda: tf.concat(states, 1)])(), stacked


@code(SEQUENCE, SEQUENCE, gives=(ROWS, ROWS), often=0.7, traits=("loop",))
def two_sequences(draw, x, y):
    """One loop with two states, neither of which needs the other's input."""
    cells = [(*_cell(draw, steps, 1), _reader(draw, steps)) for steps in map(_time_first, (x, y))]
    count = draw.choice([1, 2, draw.size(x, 1)])

    def body(t, states):
        return t + 1, [step(own, read(t)) for own, (_, step, read) in zip(states, cells, strict=True)]

    _, states = tf.while_loop(lambda t, _: t < count, body, (0, [starts for starts, _, _ in cells]))
    return [state for (state,) in states]


def _for_loop(steps, states, step, stops_early, skips):
    for t in tf.range(tf.shape(steps)[0]):
        if skips:  # noqa: SIM102 (one is decided in Python, and the other in the graph)
            if t % 2 == 1:
                continue
        states = step(states, steps[t])
        if stops_early:  # noqa: SIM102
            if t >= 2:
                break
    return states


def _for_each_row(steps, states, step):
    seen = tf.TensorArray(steps.dtype, 0, dynamic_size=True, element_shape=states[0].shape)
    for row in steps:
        states = step(states, row)
        seen = seen.write(seen.size(), states[-1])
    return seen.stack()


@code(SEQUENCE, gives=ROWS, often=1.5, traits=("loop",))
def autograph_summary(draw, x):
    steps = _time_first(x)
    loop = tf.autograph.to_graph(_for_loop, recursive=False)
    return tf.concat(loop(steps, *_cell(draw, steps, draw.randint(1, 3)), draw.chance(0.3), draw.chance(0.3)), 1)


@code(SEQUENCE, gives=SEQUENCE, traits=("loop",))
def autograph_steps(draw, x):
    steps = _time_first(x)
    loop = tf.autograph.to_graph(_for_each_row, recursive=False)
    return _time_first(loop(steps, *_cell(draw, steps, draw.randint(1, 2))))


@code(SEQUENCE, gives=SEQUENCE, often=2, traits=("loop",))
def scan(draw, x):
    steps = _time_first(x)
    starts, step = _cell(draw, steps, draw.randint(1, 3))
    if draw.chance(0.25):
        return _time_first(tf.map_fn(lambda row: step(starts, row)[0], steps))
    return _time_first(tf.scan(step, steps, starts, reverse=draw.chance(0.3))[-1])


@code(SEQUENCE, gives=ROWS, often=0.7, traits=("loop",))
def fold(draw, x):
    steps = _time_first(x)
    starts, step = _cell(draw, steps, draw.randint(1, 2))
    return draw.choice([tf.foldl, tf.foldr])(step, steps, starts)[-1]


@code(SEQUENCE, gives=SEQUENCE, often=0.5, traits=("loop",))
def wide_steps(draw, x):
    """Its products are so wide that even a small request takes several chunks of steps."""
    steps, weights = _time_first(x), draw.weight(x.shape[-1], 1 << 15)

    def step(state, row):
        return tf.tanh(state * 0.5 + tf.reduce_max(tf.nn.relu(row @ weights), 1, keepdims=True) * row)

    return _time_first(tf.scan(step, steps, tf.zeros([draw.size(steps, 1), x.shape[-1]])))
