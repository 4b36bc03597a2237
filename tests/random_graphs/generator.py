"""Makes the case of a seed: a graph, what is fed and fetched, and the options to optimize it with."""

import random
from dataclasses import dataclass

from optihost.ir.graph.parse import parse
from optihost.pipeline.options import TARGETS
from random_graphs import effects, extremes, features, flow, formulas, layers, layouts, selections, transformers
from random_graphs.scopes import Draft
from random_graphs.values import BATCH, Rejected, Value, draw, is_dynamic

_EXACT = formulas.motifs(formulas.ARITHMETIC, formulas.LOGIC, formulas.MOVEMENT)
_FAST = formulas.motifs(*[formulas.FAST] * 6, formulas.MOVEMENT)
_LAYERS = layers.MOTIFS + selections.MOTIFS + transformers.MOTIFS
_TRAINING = formulas.motifs(formulas.TRAINING)
_NODES = 22
_TARGETS = [*TARGETS, *["portable"] * 2, *["tensorflow"] * 2]  # those two have the most rules


@dataclass(frozen=True)
class Case:
    graph: bytes
    feeds: list[dict]
    outputs: list[str]
    loose: frozenset[str]
    """The outputs whose rounding a rewrite may move."""
    targets: list[str]
    """Nodes that run with the outputs, for their effects."""
    initializers: list[str]
    preserve: list[str]
    options: dict
    trains: bool = False
    """Whether it is optimized as a model that can still be trained, and must keep its gradients."""


def _add_motif(scope):
    draft, kind = scope.draft, scope.random.random()
    if draft.trains:  # an imported graph has no record of its control flow, from which to build a gradient
        return scope.one(*(layers.MOTIFS if kind > 0.85 else _TRAINING if kind < 0.3 else _EXACT))(scope)
    if 0.64 < kind < 0.74 and not draft.fast_math:
        return scope.one(*extremes.MOTIFS)(scope)
    if draft.target == "tensorflow" and 0.74 < kind < 0.77:
        return scope.one(*layouts.MOTIFS)(scope)
    if kind < 0.2 / (1 + 2 * scope.depth) and scope.depth < 3:
        return scope.one(*flow.MOTIFS)(scope, _fill)
    if 0.2 < kind < 0.26 and draft.target == "tensorflow" and not draft.fast_math:
        return scope.one(*features.MOTIFS)(scope)
    if kind > 0.9 and not draft.fast_math:
        return scope.one(*effects.MOTIFS)(scope)
    return scope.one(*(_LAYERS if kind > 0.74 else _FAST if draft.fast_math else _EXACT))(scope)


def _step(scope):
    known = len(scope.inner)
    try:
        made = _add_motif(scope)
    except (Rejected, IndexError):  # a formula may ask for an axis that its value lacks
        return
    made = [made] if isinstance(made, Value) else made
    for value in scope.inner[known:]:
        if value not in made and scope.accident(0.04):
            value.used = scope.chance(0.5)
            scope.pool.append(value)
    scope.pool += made


def _fill(scope):
    for _ in range(scope.one(1, 1, 2, 3)):
        _step(scope)
    return scope


def _feeds(draft, fed):
    feeds = []
    for style, batch in (("wild", BATCH), ("tame", draft.top.one(1, 2, 3)), ("wild", draft.top.one(0, 1, 2))):
        feed = {}
        for value, fixed in fed:
            size = BATCH if draft.is_static else 1 if feeds and draft.top.chance(0.05) else batch
            shape = [each // BATCH * size if is_dynamic(each) else each for each in value.shape]
            feed[value.name] = draw(draft.arrays, value.dtype, shape, style if fixed == "any" else fixed)
        feeds.append(feed)
    return feeds


def generate(seed):
    modes = random.Random(f"modes {seed}")
    target = modes.choice(_TARGETS)
    draft = Draft(seed, target, fast_math=modes.random() < 0.1)
    draft.trains = target == "portable" and not draft.fast_math and modes.random() < 0.25
    top = draft.top
    while draft.count < _NODES or not top.pool:
        _step(top)
    top.pool += effects.final_state(top) if top.chance(0.8) else []
    inner = [value for value in dict.fromkeys(top.inner + top.pool) if value.node not in draft.unfeedable]
    outputs = [value for value in top.pool if not value.used] + draft.extra_outputs or top.pool[-1:]
    outputs += [value for value in inner if top.accident(0.02)]
    fed = list(draft.placeholders)
    for value in inner if not (draft.fast_math or draft.trains) else ():
        is_free = value.dtype in ("float32", "bool") and all(value.node != other.node for other, _ in fed)
        is_heeded = not (value.used and value.node in draft.calls)  # users of a lowered call never see its feed
        if is_free and top.accident(0.02) and is_heeded:
            fed.append((value, "any" if value.varying else "positive"))
    targets = [top.write("NoOp", after=[top.last_effect])] if top.last_effect and top.chance(0.6) else []
    options = {"target": target, "fast_math": draft.fast_math}
    if target == "tensorflow" and modes.random() < 0.3:
        options["settings"] = options.get("settings", {}) | transformers.FOR_SMALL_WEIGHTS
    if draft.keeps_calls:
        options["disable"] = ["inline_functions"]
    if top.chance(0.3):
        draft.random.shuffle(top.lines)
    return Case(
        graph=parse("\n".join(top.lines + draft.functions)).SerializeToString(deterministic=True),
        feeds=_feeds(draft, fed),
        outputs=list(dict.fromkeys(value.name for value in outputs)),
        loose=frozenset(value.name for value in outputs if value.loose),
        targets=targets,
        initializers=draft.initializers,
        preserve=[value.node for value in inner if top.accident(0.015)],
        options=options,
        trains=draft.trains,
    )
