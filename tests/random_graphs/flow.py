"""Motifs with scopes of their own: calls, both kinds of branch and both kinds of loop. Each is given `fill(scope)`."""

from random_graphs.scopes import Scope
from random_graphs.values import Raw, Value

_LOWER = "_lower_using_switch_merge"


def ends(scope):
    """The values that nothing reads yet, or else any one."""
    return [value for value in scope.pool if not value.used][-4:] or [scope.pick("float32")]


def _either(name, scope, choices):
    loose, varying = any(each.loose for each in choices), all(each.varying for each in choices)
    return Value(name, scope, choices[0].sample, loose, varying)


class _Family:
    """Functions that take the same arguments."""

    def __init__(self, g):
        self.g, self.inputs, self.bodies = g, [], []

    def argument(self, scope, outer):
        if outer not in self.inputs:
            self.inputs.append(outer)
        return outer.seen_as(f"arg{self.inputs.index(outer)}", scope)

    def body(self):
        self.bodies.append(Scope(self.g.draft, self.g, self.argument))
        return self.bodies[-1]

    def define(self, body, results):
        functions = self.g.draft.functions
        name = f"f{len(functions)}"
        control_inputs = [body.last_effect] if body.last_effect else []
        if body.inner and body.accident(0.15):
            control_inputs.append(body.one(*body.inner).node)
        returned = [*results, *(f"^{each}" for each in dict.fromkeys(control_inputs) if not each.startswith("arg"))]
        header = ", ".join(f"arg{index}: {value.dtype}" for index, value in enumerate(self.inputs))
        functions.append("\n    ".join([f"def {name}({header}):", *body.lines, f"return {', '.join(returned)}"]))
        return Raw(f"&{name}")

    def call(self, ops, inputs, **attrs):
        """`ops` are the stateless and the stateful op."""
        g = self.g
        # TensorFlow may inline it, and a part that reads only invariants would then keep a loop of Switches going.
        after = [g.pivot] if g.invariants else []
        if any(body.last_effect for body in self.bodies):
            name = g.effect(ops[1], inputs, after, is_call=True, **attrs)
        else:
            after += [g.one(*g.pool).node] if g.pool and g.accident(0.1) else []
            name = g.write(g.one(*ops), inputs, after, **attrs)
        g.draft.calls.add(name)
        return name


def _some(g, results):
    return [value for value in results if not g.accident(0.15)] or results[:1]


def call(g, fill):
    family = _Family(g)
    body = fill(family.body())
    results = [*ends(body), *[body.pick("float32", "int32")] * g.one(0, 0, 1, 2)]
    if g.chance(0.3):
        family.argument(body, g.pick("float32"))
    made, function = [], None
    for repeat in range(g.one(1, 1, 2)):
        if function is None or g.chance(0.4):
            function = family.define(body, [value.name for value in results])
        inputs = [_alike(g, value) if repeat and g.chance(0.3) else value for value in family.inputs]
        if g.chance(0.15):
            name = family.call([function[1:]] * 2, inputs)
        else:
            name = family.call(("PartitionedCall", "StatefulPartitionedCall"), inputs, f=function)
        made += [value.seen_as(f"{name}:{port}", g) for port, value in enumerate(results)]
    if g.chance(0.25):
        g.draft.keeps_calls = True
    return _some(g, made)


def _fits(value, model):
    is_same = (value.dtype, value.shape) == (model.dtype, model.shape)
    return is_same and value.loose <= model.loose and value.varying >= model.varying


def _alike(g, model):
    """A value that can take this one's place. Integers may be sizes or divisors, so they stay."""
    found = [value for value in g.pool if _fits(value, model)] if model.dtype.startswith("float") else []
    return g.one(*found) if found and not g.draft.fast_math else model


def predicate(g):
    earlier = [value for value in g.visible() if (value.dtype, value.shape) == ("bool", ())]
    match g.one("constant", "constant", "input", "earlier", "earlier", "size"):
        case "constant":
            return g.constant(g.chance(0.5))
        case "earlier" if earlier:
            return g.see(g.one(*earlier))
        case "size":
            return g.Greater(g.Size(g.pick("float32")), g.constant(g.one(0, 4), "int32"))
    return g.see(g.placeholder("bool", ()))


def _columns(branches):
    """For each result, what each branch gives."""
    wanted = [(branch, value) for branch in branches for value in ends(branch)[-2:]]
    return [[value if branch is owner else branch.like(value) for branch in branches] for owner, value in wanted]


def choice(g, fill):
    is_case = g.chance(0.3)
    if is_case:
        selector = g.constant(g.one(-1, 0, 1, 5), "int32") if g.chance(0.5) else g.placeholder("int32", (), "tame")
    else:
        selector = predicate(g)
    family = _Family(g)
    branches = [family.body() for _ in range(g.one(1, 2, 3) if is_case else 2)]
    for branch in branches:
        if g.chance(0.7):
            fill(branch)
    columns = _columns(branches)
    functions = [family.define(body, [column[n].name for column in columns]) for n, body in enumerate(branches)]
    attrs = {"branches": functions} if is_case else {"then_branch": functions[0], "else_branch": functions[1]}
    ops = ("StatelessCase", "Case") if is_case else ("StatelessIf", "If")
    name = family.call(ops, [selector, *family.inputs], **attrs, **{_LOWER: True} if g.chance(0.5) else {})
    return _some(g, [_either(f"{name}:{port}", g, column) for port, column in enumerate(columns)])


def switched(g, fill):
    test, switches = predicate(g), {}
    gate = g.write("Switch", [test, test], [g.last_effect])

    def branch(port):
        def bring(scope, outer):
            if outer not in switches or g.chance(0.3):
                switches[outer] = g.write("Switch", [outer, test])
            return outer.seen_as(f"{switches[outer]}:{port}", scope)

        scope = Scope(g.draft, g, bring, g.lines)
        scope.pivot = g.write("Identity", [f"{gate}:{port}"])
        scope.last_effect = scope.pivot if g.last_effect else None
        return fill(scope) if g.chance(0.8) else scope

    branches = [branch(0), branch(1)]
    columns = _columns(branches)
    acts = any(each.last_effect not in (None, each.pivot) for each in branches)
    made = []
    for column in columns:
        names = [value.name for value in column]
        if acts and not made:
            names = [each.write("Identity", [n], [each.last_effect]) for each, n in zip(branches, names, strict=True)]
        made.append(_either(g.write("Merge", names), g, column))
    if acts:
        g.last_effect = made[0].node
        g.draft.unfeedable.add(g.last_effect)
    if g.chance(0.15):
        made.append(Value(f"{made[0].node}:1", g, g.constant(0, "int32").sample))
    return _some(g, made)


def _few(g):
    three = g.constant(3, "int32")
    return three.seen_as(g.write("Minimum", [g.placeholder("int32", (), "positive"), three]), g)


def _start_and_limit(g):
    limit = g.constant(g.one(0, 1, 2, 3), "int32") if g.chance(0.7) else _few(g)
    return g.constant(0, "int32"), limit


def _steps(body, carried):
    """What each loop variable becomes, and the other values that the body computes."""
    steps = []
    for value in carried:
        found = [each for each in body.pool if _fits(each, value) and each is not value]
        steps.append(found[-1] if found and body.chance(0.8) and not body.draft.fast_math else value)
        steps[-1].used = True
    return steps, [value for value in body.pool if not value.used and value not in carried][-3:]


def loop(g, fill):
    family = _Family(g)
    starts = [*_start_and_limit(g), *dict.fromkeys(g.pick("float32", "float32", "int64") for _ in range(g.one(1, 2)))]
    body, condition = family.body(), family.body()
    counter, limit, *carried = (body.see(value) for value in starts)
    body.brought.clear()
    family.inputs[:] = [value.seen_as(value.name, g) for value in family.inputs]
    body.pool += carried
    steps, others = _steps(fill(body), carried)
    results = [body.write("AddV2", [counter, body.constant(1, "int32")]), limit.name]
    results += [body.write("Identity", [value]) if g.chance(0.5) else value.name for value in steps]
    firsts = [g.like(value) for value in others]
    listed = others[0] if others and others[0].dtype == "float32" and g.chance(0.4) and starts[1].sample else None
    results += [f"arg{index}" for index in range(len(starts), len(family.inputs))]
    offset = len(family.inputs)
    family.inputs += firsts
    results += [value.name for value in others]
    shapes = [Raw("<*>")] * len(results)
    if listed:
        attrs = {"element_dtype": Raw("float32")}
        empty = g.write("TensorListReserve", [g.constant(-1, "int32"), starts[1]], **attrs)
        if g.chance(0.6):
            g.pool.append(starts[0].seen_as(g.write("TensorListLength", [empty]), g))
        family.inputs.append(Value(empty, g, None, handle="variant"))
        results.append(body.write("TensorListSetItem", [f"arg{len(results)}", counter, listed]))
        shapes.append(Raw("<>"))
    test = condition.write("Less", ["arg0", "arg1"])
    functions = {"cond": family.define(condition, [test]), "body": family.define(body, results)}
    functions |= {"output_shapes": shapes, **({_LOWER: True} if g.chance(0.5) else {})}
    name = family.call(("StatelessWhile", "While"), family.inputs, **functions)
    made = [_either(f"{name}:{2 + n}", g, pair) for n, pair in enumerate(zip(starts[2:], steps, strict=True))]
    made += [_either(f"{name}:{offset + n}", g, pair) for n, pair in enumerate(zip(firsts, others, strict=True))]
    if listed:
        inputs = [f"{name}:{len(results) - 1}", g.constant(-1, "int32")]
        stacked = g.write("TensorListStack", inputs, **attrs)
        g.draft.extra_outputs += [listed.seen_as(stacked, g)] if g is g.draft.top else []
    return _some(g, made)


def frame(g, fill):
    label = f"frame{g.draft.count}"

    def enter(value, after=(), **attrs):
        return g.write("Enter", [value], after, frame_name=label, **attrs)

    def bring(scope, outer):
        name = enter(outer, is_constant=True)
        scope.invariants.add(name)
        return outer.seen_as(name, scope)

    def variable(start, after=()):
        back = body.fresh("next")
        return head.write("Merge", [enter(start, after), back]), back

    body, head = Scope(g.draft, g, bring, g.lines), Scope(g.draft, g, lines=g.lines)
    zero, limit = _start_and_limit(g)
    counters = [variable(zero, [g.last_effect]), *([variable(zero)] if g.chance(0.4) else [])]
    test = head.write("LoopCond", [head.write("Less", [counters[0][0], body.see(limit).name])])

    def opened(merge):
        switch = head.write("Switch", [merge, test])
        return head.write("Identity", [f"{switch}:1"]), head.write("Exit", [switch])

    counts = [opened(merge) for merge, _ in counters]
    body.pivot = counts[0][0]
    body.last_effect = body.pivot if g.last_effect else None
    starts = [g.pick("float32", "float32", "int64") for _ in range(g.one(1, 2))]
    variables = [variable(start) for start in starts]
    inside = [opened(merge) for merge, _ in variables]
    carried = [start.seen_as(name, body) for start, (name, _) in zip(starts, inside, strict=True)]
    body.pool += carried
    steps, others = _steps(fill(body), carried)
    for value in others:
        starts.append(g.like(value))
        variables.append(variable(starts[-1]))
        inside.append(opened(variables[-1][0]))
    acts = body.last_effect not in (None, body.pivot)
    for index, ((_, back), (count, _)) in enumerate(zip(counters, counts, strict=True)):
        after = [body.last_effect] if acts and not index else []
        body.write("NextIteration", [body.write("AddV2", [count, body.constant(1, "int32")], after)], name=back)
    for (_, back), value in zip(variables, steps + others, strict=True):
        body.write("NextIteration", [value], name=back)
    if acts:
        g.last_effect = counts[0][1]
    made = [_either(end, g, pair) for (_, end), *pair in zip(inside, starts, steps + others, strict=True)]
    return _some(g, [*made, zero.seen_as(counts[-1][1], g)])


MOTIFS = [call, call, choice, switched, loop, frame]
