"""The ways in which a model is optimized. Each raises a Finding, or returns NotImplemented if it does not apply."""

import functools
import re

import numpy as np
import tensorflow as tf

from optihost.models.extraction import INITIALIZE
from random_models.exporters import CannotBuild
from random_models.judge import HALF_TOLERANCE, Declined, Finding
from random_models.plans import KERAS
from random_models.server import Refused, all_nodes, save_graph
from random_models.traffic import Request, answer, draw_feeds

TRIALS = {}
"""By name: the trial, and a function that says whether it is a seed's turn."""


def trial(name, share=1.0, **arguments):
    def register(function):
        is_due = share if callable(share) else lambda seed, rng: rng.random() < share
        TRIALS[name] = functools.partial(function, **arguments), is_due
        return function

    return register


@trial("opencv", target="opencv", freeze=True)
@trial("tfjs", target="tfjs", freeze=True)
@trial("tflite", target="tflite", freeze=True)
@trial("onnx", target="onnx", freeze=True)
@trial("tensorflow", target="tensorflow")
@trial("portable")
def in_tensorflow(case, rng, **options):
    path, _, _ = case.optimize(**options)
    # What is made for another reader is not served, so it may rely on the declared shapes.
    answers = [pair for pair in case.answers if not (pair[0].may_fail and options.get("freeze"))]
    if options.get("target") in ("onnx", "tflite") and (case.plan.has("loop") or case.plan.exporter == "graph_v1_flow"):
        # The converters take only a whole While or If, which reads all of its inputs for any of its results.
        answers = [pair for pair in answers if pair[0].keys == tuple(case.original.outputs)]
    case.compare(case.serve(path).run, answers)


@trial("serving")
def in_a_stock_server(case, rng):
    path, _, _ = case.optimize(target="serving")
    server = case.serve(path)
    case.compare(server.run)
    if rng.random() < 0.3:
        _compare_with_grappler(case, path, case.ordinary)
    for node in all_nodes(server.saved):
        fused = [name.decode() for name in node.attr["fused_ops"].list.s] if "fused_ops" in node.attr else []
        if node.op == "_FusedMatMul" and {"Sigmoid", "Tanh"} & set(fused):
            raise Finding("TensorFlow 2.15 lacks a kernel", f"{node.name} fuses {fused}")
        if node.op == "_FusedConv2D" and fused == ["BiasAdd"] and "CPU" not in node.device.upper():
            raise Finding("a GPU would refuse a node", f"{node.name} fuses {fused}")
    if _needs_xla(server.saved) and not _needs_xla(case.original.saved):
        raise Finding("it needs XLA", "the original did not")


def _needs_xla(saved):
    return any("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b for node in all_nodes(saved))


def _compare_with_grappler(case, path, answers):
    try:
        case.compare(case.serve(path, grappler=True).run, answers)
    except Finding as finding:
        with case.unoptimized():
            try:
                case.compare(case.serve(case.exported.folder, grappler=True).run, answers)
            except Finding:
                return  # Grappler gets the original wrong too
        raise Finding(f"{finding.args[0]}, with Grappler on", finding.args[1]) from None


@trial("python_loader", 0.08)
def in_python(case, rng):
    def run(feeds, keys):
        try:
            signature = tf.saved_model.load(str(path)).signatures["serving_default"]
            return {key: x.numpy() for key, x in signature(**tf.nest.map_structure(tf.constant, feeds)).items()}
        except Exception as error:
            raise Refused(f"{type(error).__name__}: {error}") from None

    path = case.exported.folder
    with case.unoptimized():
        if isinstance(answer(run, case.ordinary[0][0]), Refused):
            return NotImplemented
    path, _, _ = case.optimize(target=rng.choice(["portable", "serving"]))
    case.compare(run, case.ordinary[:1])


@trial("compile_xla", 0.15)
def compiled(case, rng):
    if not case.plan.has("loop"):
        return NotImplemented
    path, _, _ = case.optimize(target="serving", enable=["compile_xla"])
    _compare_with_grappler(case, path, case.ordinary[:1])


@trial("mixed_precision", 0.25)
def in_half(case, rng):
    """The digits that are lost add up, so this finds only gross errors, and changes to what should be exact."""
    path, _, _ = case.optimize(freeze=True, enable=["mixed_precision"])
    case.compare(case.serve(path).run, case.ordinary[:1], tolerance=4 * HALF_TOLERANCE)


@trial("remove_training", 0.6)
def from_training_mode(case, rng):
    """The result is the inference model, unless the user is warned."""
    if not case.plan.has("training"):
        return NotImplemented
    path, _, warned = case.optimize(case.variant(training=True).folder, enable=["remove_training"])
    server = case.serve(path)
    if not warned:
        case.compare(server.run, case.ordinary)


def _resize(case, rng, sizes):
    """Optimize with these sizes, and load the result. An input that keeps its old size counts as a refusal."""
    shapes = {name: case.plan.shape(name, **sizes) for name in case.plan.inputs}
    shapes = {name: shape for name, shape in shapes.items() if shape != case.plan.shape(name)}
    path, _, warned = case.optimize(input_shapes=shapes, freeze=rng.random() < 0.5, may_refuse=True)
    server = case.serve(path)
    declared = server.saved.meta_graphs[0].signature_def["serving_default"].inputs
    for name, shape in shapes.items():
        if (kept := tf.TensorShape(declared[name].tensor_shape).as_list()) != shape:
            raise Declined() if warned else Finding("a size was not changed", f"{name} is {kept}, not {shape}")
    return server


@trial("new_batch")
def with_a_new_batch(case, rng):
    """Each example gets the answer that the original gives it."""
    old = case.plan.sizes["batch"]
    if old is None:
        return NotImplemented

    def in_parts(feeds, keys):
        starts = range(0, new, old)
        parts = [case.original.run({n: x[start : start + old] for n, x in feeds.items()}, keys) for start in starts]
        return {key: np.concatenate([part[key] for part in parts]) for key in keys}

    new = old * rng.choice([2, 3, 4])
    server = _resize(case, rng, {"batch": rng.choice([None, new])})
    feeds = draw_feeds(case.plan, np.random.default_rng(case.plan.seed), batch=new)
    request = Request(f"a batch of {new}", feeds, tuple(case.original.outputs))
    if isinstance(wanted := answer(in_parts, request), Refused):
        return NotImplemented
    try:
        case.compare(server.run, [(request, wanted)], reference=in_parts)
    except Finding:
        if old == 1 and not case.plan.has("half"):
            raise
        # A model may have mixed its several examples all along, and TensorFlow's own float16 sums lose more digits for
        # some shapes than for others. Then the right answer is that of the same code, exported for the new batch.
        reference = case.serve(case.variant(sizes=case.plan.sizes | {"batch": new}).folder).run
        case.compare(server.run, [(request, answer(reference, request))], reference=reference)


@trial("new_size", 0.4)
def with_a_new_size(case, rng):
    """The result is the model that the same code would have exported for the new size."""
    plan, old = case.plan, case.plan.sizes
    axes = {axis for name in plan.inputs for axis in plan.kinds[name].axes if old.get(axis)}
    choices = []
    if "length" in axes:
        choices += [{"length": old["length"] * 2}, {"length": old["length"] + 1}]
    if "height" in axes:
        choices += [{"height": old["height"] + 3}, {"height": old["height"] * 2, "breadth": old["breadth"] * 2}]
        choices += [{"height": old["breadth"], "breadth": old["height"]}] * (old["height"] != old["breadth"])
    if not choices:
        return NotImplemented
    new = rng.choice(choices)
    server = _resize(case, rng, dict.fromkeys(new) if rng.random() < 0.4 else new)
    try:
        resized = case.variant(sizes=old | new)
    except CannotBuild:
        return NotImplemented
    feeds = draw_feeds(plan, np.random.default_rng(plan.seed), **new)
    request = Request(f"the sizes {new}", feeds, tuple(case.original.outputs))
    with case.unoptimized():
        reference = case.serve(resized.folder).run
        wanted = answer(reference, request)
    if isinstance(wanted, Refused) or resized.weight_shapes != case.exported.weight_shapes:
        return NotImplemented
    case.compare(server.run, [(request, wanted)], reference=reference)


@trial("cut", 0.5)
def cut(case, rng):
    """The part before a layer gives that layer's value, and the part after it gives the model's outputs from that."""
    if not case.exported.cuts:
        return NotImplemented
    name, (request, wanted) = rng.choice(sorted(case.exported.cuts)), case.ordinary[0]
    is_front = rng.random() < 0.6 or name in case.exported.outputs

    def front(feeds, keys):
        return {name: case.exported.cuts[name](feeds)}

    ends = {"outputs": [name]} if is_front else {"inputs": [name], "outputs": list(request.keys)}
    path, report, _ = case.optimize(suffix=".pb", as_graph=True, freeze=True, may_refuse=True, **ends)
    with case.unoptimized():
        value = front(request.feeds, ())
    nodes = tf.compat.v1.GraphDef.FromString(path.read_bytes()).node
    inputs = {node.name: node.name for node in nodes if node.op == "Placeholder"}
    outputs = dict(zip(ends["outputs"], report.outputs, strict=True))
    save_graph(path.read_bytes(), inputs, outputs, INITIALIZE, folder := case.new_path())
    server = case.serve(folder)

    def run(feeds, keys):
        return server.run({key: x for key, x in (feeds | value).items() if key in inputs}, keys)

    request = Request(f"with the {'output' if is_front else 'input'} {name}", request.feeds, tuple(outputs))
    case.compare(run, [(request, value if is_front else wanted)], reference=front if is_front else None)


def _onnx_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)

    def run(feeds, keys):
        texts = {
            n: np.char.decode(x.astype(bytes), "utf-8").astype(object) for n, x in feeds.items() if x.dtype == object
        }
        return dict(zip(keys, session.run(keys, feeds | texts), strict=True))

    return run, *([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))


def _litert(path):
    interpreter = tf.lite.Interpreter(str(path), num_threads=1)
    runner = interpreter.get_signature_runner()

    def order(by_key, by_position):
        """Two outputs with the same value may be one tensor."""
        keys = {each["index"]: [] for each in by_position}
        for key in sorted(by_key, reverse=True):
            keys[by_key[key]["index"]].append(key)
        return [keys[each["index"]].pop() for each in by_position]

    inputs = order(runner.get_input_details(), interpreter.get_input_details())
    outputs = order(runner.get_output_details(), interpreter.get_output_details())
    return lambda feeds, keys: runner(**feeds), inputs, outputs


def _is_converted(seed, rng):
    """The seeds come in runs, so that the converter's process is still there for the next."""
    return seed % 100 < 15


@trial("to_tflite", _is_converted, target="tflite", load=_litert)
@trial("to_onnx", _is_converted, target="onnx", load=_onnx_runtime)
def converted(case, rng, target, load):
    plan = case.plan
    answers = [
        (request, wanted)
        for request, wanted in case.answers
        if not request.may_fail
        and request.feeds.keys() == set(plan.inputs)
        and request.keys == tuple(case.original.outputs)
        and all(x.size for x in request.feeds.values())
        and (isinstance(wanted, Refused) or all(map(_is_finite, wanted.values())))
    ]
    shapes = {}
    if target == "tflite" and (plan.has("loop") or rng.random() < 0.5):
        shapes = {name: x.shape for name, x in case.ordinary[0][0].feeds.items()}
        answers = [pair for pair in answers if all(x.shape == shapes[n] for n, x in pair[0].feeds.items())]
    path, _, _ = case.optimize(suffix=f".{target}", target=target, convert=True, input_shapes=shapes, may_refuse=True)

    def run(feeds, keys):
        try:
            results = call(feeds, keys)
        except Exception as error:
            raise Refused(" ".join(str(error).split())) from None
        return {key: _as_bytes(results[key]) for key in keys}

    try:
        call, inputs, outputs = load(path)
    except Exception as error:
        raise Finding("it does not load", str(error)) from None
    for request, wanted in answers:
        try:
            case.compare(run, [(request, wanted)])
        except Finding as finding:
            is_of_a_window = finding.args[0] == "a new error" and re.search(
                r"running \w*(Conv|Pool) node", str(finding)
            )
            if not (target == "onnx" and is_of_a_window and _is_smaller_than_a_window(case, request)):
                raise
    if plan.exporter in KERAS and (inputs, outputs) != (plan.inputs, list(case.exported.outputs.values())):
        raise Finding("another order", f"it takes {inputs} and gives {outputs}")


def _is_smaller_than_a_window(case, request):
    """Then TensorFlow's static shape check fails for the request's sizes, which docs/limits.md assumes it does not."""
    sizes = {
        axis: size
        for name, x in request.feeds.items()
        for axis, size in zip(case.plan.kinds[name].axes, x.shape[1:], strict=True)
        if isinstance(axis, str)
    }
    try:
        case.variant(sizes=case.plan.sizes | sizes)
    except (CannotBuild, ValueError) as error:
        return any(
            words in str(error) for words in ("Negative dimension size", "zero or negative", "<= 0 due to downsampling")
        )
    return False


def _is_finite(x):
    return x.dtype.kind != "f" or np.isfinite(x).all()


def _as_bytes(x):
    if x.dtype.kind not in "OSU":
        return x
    return np.array([t.encode() if isinstance(t, str) else bytes(t) for t in x.flat], object).reshape(x.shape)
