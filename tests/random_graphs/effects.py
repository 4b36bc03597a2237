"""Motifs that read and write variables, and checks that raise for some inputs."""

import numpy as np

from random_graphs.flow import predicate
from random_graphs.values import Raw, Rejected, Value

_FLOAT = Raw("float32")


def _variable(g, op):
    """A handle or a reference, and a value like the variable's. Variables hold only what is compared exactly."""
    draft, top = g.draft, g.draft.top
    found = [each for each in draft.variables if each[0] == op]
    if found and g.chance(0.7):
        return g.one(*found)[1:]
    model = top.pick("float32", shape=g.one((), (2,), (2, 3)), exact=True)
    shape = Raw(f"<{', '.join(map(str, model.shape))}>")
    name = top.write(op, dtype=_FLOAT, shape=shape, shared_name=f"v{len(draft.variables)}")
    start = top.write("Const", value=np.full(model.shape, 1.5, "float32"), dtype=_FLOAT)
    draft.initializers.append(top.write("AssignVariableOp" if op == "VarHandleOp" else "Assign", [name, start]))
    draft.variables.append((op, Value(name, top, None, handle="resource"), model))
    return draft.variables[-1][1:]


def resource(g):
    (handle, model), reads = _variable(g, "VarHandleOp"), []
    for _ in range(g.one(1, 2, 3, 4)):
        if g.chance(0.5):
            reads.append(Value(g.effect("ReadVariableOp", [handle], dtype=_FLOAT), g, model.sample))
        else:
            op = g.one("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
            value = g.one(*reads, g.like(model, exact=True))
            if reads and g.chance(0.4):  # the order may then rest on a value that needs no read
                value = g.one(g.ZerosLike, g.OnesLike, lambda x: g.Fill(g.Shape(x), np.array(2, "float32")))(reads[-1])
            g.effect(op, [handle, value])
    return reads


def _view(g, variable, model):
    """An op with nothing to do, whose kernel hands on the variable's own memory."""
    op, operand = g.one(
        *(("AddN", None), ("Reshape", model.shape), ("BroadcastTo", model.shape), ("Sum", [])),
        *(("Transpose", range(model.rank)), ("Tile", [1] * model.rank), ("Pad", np.zeros((model.rank, 2)))),
    )
    operands = [] if operand is None else [g.constant(operand, "int32")]
    return g.effect(op, [g.effect("Identity", [variable]), *operands])


def reference(g):
    """A reference is read by an op that copies it, which must stay even if it looks like it does nothing."""
    if g.parent:
        raise Rejected("references stay at the top level")
    (variable, model), reads = _variable(g, "VariableV2"), []
    source = variable.name
    for _ in range(g.one(1, 2, 3, 4)):
        if g.chance(0.5):
            op, number = g.one(("Mul", 1.0), ("Sub", 0.0), ("AddV2", 2.0), ("RealDiv", 1.0), ("Neg", None))
            operands = [] if number is None else [g.constant(number, "float32")]
            read = _view(g, source, model) if g.chance(0.5) else source
            reads.append(Value(g.effect(op, [read, *operands]), g, model.sample))
        else:
            op = g.one("AssignAdd", "AssignSub")
            source = g.one(g.effect(op, [variable.name, g.like(model, exact=True)]), variable.name)
    return reads


def check(g):
    if g.chance(0.5):
        x = g.pick("float32", exact=True)
        checked = x.seen_as(g.effect("CheckNumerics", [x], message="checked"), g)
        return [g.op(g.one("Identity", "Shape", "ZerosLike", "Neg"), checked)]
    test = g.constant(True) if g.chance(0.3) else predicate(g)
    g.effect("Assert", [test, g.pick("float32", "int32")])
    return []


def final_state(g):
    handles = [each[1:] for each in g.draft.variables if each[0] == "VarHandleOp"]
    return [Value(g.effect("ReadVariableOp", [handle], dtype=_FLOAT), g, model.sample) for handle, model in handles]


MOTIFS = [resource, resource, reference, check, check]
