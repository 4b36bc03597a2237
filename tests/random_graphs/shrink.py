"""Makes a faulty case smaller, for as long as it keeps its kind of fault."""

import time
from dataclasses import replace

import numpy as np

import optihost
from optihost.runtimes.tensorflow import runtime
from random_graphs.judge import execute, judge

_LOOPING = ("Enter", "Exit", "Merge", "Switch", "NextIteration", "LoopCond")


def _node(name):
    return name.lstrip("^").split(":")[0]


def _proto(case):
    return runtime.tensorflow().compat.v1.GraphDef.FromString(case.graph)


def _bodies(proto):
    return [proto.node, *(function.node_def for function in proto.library.function)]


def _keep(nodes, roots):
    by_name, needed, pending = {node.name: node for node in nodes}, set(), list(map(_node, roots))
    while pending:
        if (name := pending.pop()) in by_name and name not in needed:
            needed.add(name)
            pending += map(_node, by_name[name].input)
            if "_class" in by_name[name].attr:
                pending += [each.decode().removeprefix("loc:@") for each in by_name[name].attr["_class"].list.s]
    for index in reversed(range(len(nodes))):
        if nodes[index].name not in needed:
            del nodes[index]
    return needed


def _pruned(case, proto):
    needed = _keep(proto.node, [*case.outputs, *case.targets, *case.initializers, *case.preserve])
    functions = proto.library.function
    for function in functions:
        _keep(function.node_def, [*function.ret.values(), *function.control_ret.values()])
    for index in reversed(range(len(functions))):
        attrs = [attr for body in _bodies(proto) for node in body for attr in node.attr.values()]
        called = {each.name for attr in attrs for each in (attr.func, *attr.list.func)}
        if functions[index].signature.name not in called | {node.op for body in _bodies(proto) for node in body}:
            del functions[index]
    feeds = [{name: value for name, value in feed.items() if _node(name) in needed} for feed in case.feeds]
    return replace(case, graph=proto.SerializeToString(deterministic=True), feeds=feeds)


def _with_fewer_ends(case):
    for name in ("outputs", "feeds"):
        for item in getattr(case, name) if len(getattr(case, name)) > 1 else ():
            yield (name, str(item)), lambda case, change={name: [item]}: replace(case, **change)
    for name in ("targets", "preserve", "initializers", "outputs"):
        for item in getattr(case, name):
            yield (
                (name, "-", item),
                lambda case, name=name, item=item: replace(
                    case, **{name: [each for each in getattr(case, name) if each != item]}
                ),
            )


def _as_input(case, name):
    results = execute(case.graph, case, [name])
    proto = _proto(case)
    node = next(node for node in proto.node if node.name == name)
    if any(isinstance(each, Exception) for each in results) or node.op in ("Placeholder", "Const"):
        return None
    arrays, tf = [np.asarray(each[0]) for each in results], runtime.tensorflow()
    if arrays[0].dtype.kind not in "biufc":
        return None
    node.Clear()
    node.name, node.op = name, "Placeholder"
    node.attr["dtype"].type = tf.as_dtype(arrays[0].dtype).as_datatype_enum
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(arrays[0].shape).as_proto())
    feeds = [feed | {name: array} for feed, array in zip(case.feeds, arrays, strict=True)]
    return replace(case, graph=proto.SerializeToString(), feeds=feeds)


def _edited(case, scope, name, how):
    proto = _proto(case)
    function = next((each for each in proto.library.function if each.signature.name == scope), None)
    body = function.node_def if function else proto.node
    node = next(node for node in body if node.name == name)
    data = [each for each in node.input if not each.startswith("^")]
    if how == "plain" and (node.device or "_class" in node.attr or len(data) < len(node.input)):
        node.input[:], node.device = data, ""
        node.attr.pop("_class", None)
    elif how == "bypass" and data and node.op not in _LOOPING:
        for user in body:
            user.input[:] = [data[0] if each.split(":")[0] == name else each for each in user.input]
        for key, result in list(function.ret.items()) if function else ():
            function.ret[key] = data[0] if _node(result) == name else result
    else:
        return None
    return replace(case, graph=proto.SerializeToString())


def _steps(case):
    yield from _with_fewer_ends(case)
    proto = _proto(case)
    for node in reversed(proto.node):
        yield ("input", node.name), lambda case, name=node.name: _as_input(case, name)
    scopes = ["", *(function.signature.name for function in proto.library.function)]
    for how in ("bypass", "plain"):
        for scope, body in zip(scopes, _bodies(proto), strict=True):
            # Without its pivot or its step a loop never ends, and without their order effects race.
            if not any(node.op == "LoopCond" for node in body) and not (case.initializers and how == "plain"):
                for node in reversed(body):
                    if how != "bypass" or node.op != "AddV2" or node.attr["T"].type != optihost.DType.int32:
                        yield (how, scope, node.name), lambda case, edit=(scope, node.name, how): _edited(case, *edit)


def shrink(case, verdict, seconds):
    """The smallest case found in that time, and its verdict."""
    tried, deadline = set(), time.monotonic() + seconds
    while time.monotonic() < deadline and (step := next((s for s in _steps(case) if s[0] not in tried), None)):
        tried.add(step[0])
        if (smaller := step[1](case)) and smaller.outputs:
            smaller = _pruned(smaller, _proto(smaller))
            if (other := judge(smaller, verdict.effort)).fault == verdict.fault:
                case, verdict = smaller, other
    return case, verdict


def describe(case, verdict):
    ends = {"fed": list(case.feeds[0]), "fetched": case.outputs, "run": case.targets, "preserved": case.preserve}
    parts = [verdict.detail, f"{ends} {case.options}", f"rules: {', '.join(verdict.rules)}"]
    parts.append(optihost.Graph(case.graph).to_text())
    if verdict.optimized:
        parts += ["became", optihost.Graph(verdict.optimized).to_text()]
    return "\n".join(parts)
