"""Writes a plan as a SavedModel, with the calls that people use."""

import contextlib
import functools
import importlib
import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from random_models.plans import KERAS, Draw

v1 = tf.compat.v1


class CannotBuild(Exception):
    """A motif does not fit what it was given, as a window that is larger than its image."""


@dataclass
class Exported:
    folder: Path
    outputs: dict
    """The signature's key for each of the plan's outputs, in the model's order."""
    cuts: dict
    """For each name at which the model can be cut, a function from a request to the value there."""
    weight_shapes: list


def export(plan, folder):
    exporter = _keras if plan.exporter in KERAS else _function if plan.exporter == "function" else _graph
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return exporter(plan, folder)


def _apply(plan, inputs, call: Callable):
    """Every value of the plan. `call` builds one step from its arguments."""
    values = dict(inputs)
    for step in plan.steps:
        try:
            results = call(step, *tf.nest.map_structure(values.get, step.reads))
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise CannotBuild(f"{step.name}: {error}") from error
        values.update(zip(step.writes, tf.nest.flatten(results), strict=True))
    return values


def _plain_steps(plan, kept):
    def call(step, *arguments):
        draw = Draw(step.seed, kept[step.writes], has_variables=True, training=plan.training)
        with tf.name_scope(step.name):
            results = tf.nest.flatten(step.motif.build(draw, *arguments))
        return [tf.identity(result, name) for result, name in zip(results, step.writes, strict=True)]

    return call


def _function(plan, folder):
    kept = defaultdict(dict)
    call = _plain_steps(plan, kept)

    def call_nested(step, *arguments):
        inner = functools.partial(call, step)
        return tf.function(inner, autograph=False)(*arguments) if step.seed % 4 == 0 else inner(*arguments)

    def serve(*inputs):
        values = _apply(plan, zip(plan.inputs, inputs, strict=True), call_nested)
        return {name: values[name] for name in plan.outputs}

    def value_at(name, request):
        """It is traced like the export, since a motif may build something else where it sees a full shape."""

        def value(*inputs):
            return _apply(plan, zip(plan.inputs, inputs, strict=True), call)[name]

        traced = tf.function(value, input_signature=specs, autograph=False)
        return traced(*(tf.constant(request[key], plan.kinds[key].dtype) for key in plan.inputs)).numpy()

    specs = [tf.TensorSpec(plan.shape(name), plan.kinds[name].dtype, name) for name in plan.inputs]
    module = tf.Module()
    module.serve = tf.function(serve, input_signature=specs, autograph=False)
    signature = module.serve.get_concrete_function()
    module.kept = [each for step in kept.values() for each in step.values()]
    tf.saved_model.save(module, str(folder), signatures=signature)
    cuts = {name: functools.partial(value_at, name) for step in plan.steps for name in step.writes}
    return Exported(folder, {name: name for name in plan.outputs}, cuts, [each.shape for each in module.variables])


def _graph(plan, folder):
    def value_at(name, request):
        with v1.Session(graph=graph) as session:
            session.run(initializers)
            return session.run(values[name], {inputs[key]: value for key, value in request.items()})

    if plan.exporter == "graph_v1_flow":
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            inputs = {name: v1.placeholder(plan.kinds[name].dtype, plan.shape(name), name) for name in plan.inputs}
            values = _apply(plan, inputs, _plain_steps(plan, defaultdict(dict)))
            initializers = [v1.global_variables_initializer(), v1.tables_initializer()]
            session.run(initializers[0])
            signature = v1.saved_model.predict_signature_def(inputs, {name: values[name] for name in plan.outputs})
            builder = v1.saved_model.Builder(str(folder))
            builder.add_meta_graph_and_variables(
                session, ["serve"], {"serving_default": signature}, main_op=initializers[1]
            )
            builder.save()
            shapes = [each.shape for each in v1.global_variables()]
    finally:
        v1.enable_control_flow_v2()
    cuts = {name: functools.partial(value_at, name) for step in plan.steps for name in step.writes}
    return Exported(folder, {name: name for name in plan.outputs}, cuts, shapes)


@functools.cache
def _code_layer(keras):
    class Code(keras.layers.Layer):
        def __init__(self, function):
            super().__init__(dtype="float32")
            self.function = function

        @tf.autograph.experimental.do_not_convert
        def call(self, inputs, training=None):
            return self.function(*inputs)

    return Code


def _keras(plan, folder):
    keras = importlib.import_module(plan.exporter)
    keras.backend.clear_session()  # so that the layers get their usual names: dense, dense_1 and so on
    keras.utils.set_random_seed(plan.seed)
    keras.mixed_precision.set_global_policy("mixed_float16" if plan.is_mixed else "float32")

    def call(step, *arguments):
        def build(*arguments):
            return step.motif.build(Draw(step.seed, {}, has_variables=False, training=plan.training), *arguments)

        def build_flat(*flat):
            return build(*tf.nest.pack_sequence_as(arguments, flat))

        if step.motif.is_layer:
            return build(keras.layers, *arguments)
        return _code_layer(keras)(build_flat)(tf.nest.flatten(arguments))

    def value_at(tensor, request):
        part = keras.Model(inputs, tensor)
        traced = tf.function(lambda *given: part(list(given)), input_signature=specs, autograph=False)
        return traced(*(tf.constant(request[name]) for name in plan.inputs)).numpy()

    try:
        inputs = [
            keras.Input(plan.shape(name)[1:], plan.sizes["batch"], name=name, dtype=plan.kinds[name].dtype)
            for name in plan.inputs
        ]
        values = _apply(plan, zip(plan.inputs, inputs, strict=True), call)
        model = keras.Model(inputs, [values[name] for name in plan.outputs])
    finally:
        keras.mixed_precision.set_global_policy("float32")
    _train(model, plan.seed)

    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = [tf.TensorSpec(plan.shape(name), plan.kinds[name].dtype, name) for name in plan.inputs]
    serve = tf.autograph.experimental.do_not_convert(lambda *inputs: model(list(inputs), training=plan.training))
    try:
        archive.add_endpoint("serve", serve, specs)
        archive.write_out(str(folder))
    except IndexError as error:  # Keras took a layer's output for one of another rank
        raise CannotBuild(f"the export: {error}") from error
    cuts = {
        each.name: functools.partial(value_at, each.output)
        for each in model.layers
        if len(each._inbound_nodes) == 1 and not tf.nest.is_nested(each.output) and each.name not in plan.inputs
    }
    outputs = {name: f"output_{index}" for index, name in enumerate(plan.outputs)}
    return Exported(folder, outputs, cuts, [tuple(each.shape) for each in model.weights])


def _train(model, seed):
    """A new model's biases are 0 and its scales are 1, which would hide a wrong fold."""
    for index, weight in enumerate(model.weights):
        if tf.as_dtype(weight.dtype).is_floating:
            values = np.random.default_rng([seed, index]).normal(0, 0.5, tuple(weight.shape)).astype("float32")
            weight.assign(np.abs(values) + np.float32(0.3) if "variance" in weight.name else values)
