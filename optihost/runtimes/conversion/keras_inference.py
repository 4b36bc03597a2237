"""What a Keras model means when it is served: `model(x, training=False)`. To export, and to check the export against."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from optihost.errors import InputError
from optihost.runtimes import Arrays, as_array

Answers: TypeAlias = list[list[Arrays]]
"""For each of two runs from the same state, the outputs for each request. Where the runs differ, the model is random."""
Original: TypeAlias = Callable[[list[Arrays]], Answers]

ORIGINALS: dict[str, Original] = {}
"""For the folder of each temporary export, how to ask the Keras model that it was made from."""


@contextlib.contextmanager
def exported_from(original: Original, folder: str) -> Iterator[None]:
    ORIGINALS[folder] = original
    try:
        yield
    finally:
        del ORIGINALS[folder]


def write_archive(keras: Any, archive: Any, folder: str, options: Any) -> None:
    """Write an ExportArchive of the package `keras`. `options` are TensorFlow's SaveOptions, or None."""
    was_interactive = keras.utils.is_interactive_logging_enabled()
    keras.utils.disable_interactive_logging()  # for this thread. Keras would announce the temporary folder.
    try:
        archive.write_out(folder, options=options)
    finally:
        if was_interactive:
            keras.utils.enable_interactive_logging()


class Inference:
    """A model of the package `keras`, which is Keras 3 or tf-keras."""

    def __init__(self, keras: Any, model: Any, input_signature: Any = None) -> None:
        if not model.built:
            raise InputError("this Keras model has no weights yet. Call it or build it first.")
        if input_signature is None and not isinstance(model, keras.Model):
            raise InputError("a Keras layer does not know its inputs. Pass input_signature=[tf.TensorSpec(...), ...].")
        self._keras, self._model, self._input_signature = keras, model, input_signature
        self._tf = importlib.import_module("tensorflow")
        self._backend = keras.backend.backend()

    def save(self, folder: str, options: Any = None) -> None:
        """Write a SavedModel as Keras's `export` does. That passes no `training`, which leaves augmentation on."""
        try:
            write_archive(self._keras, self._archive()[0], folder, options)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"Keras cannot export this model: {error}") from error

    def answers(self, requests: list[Arrays]) -> Answers:
        """Call the model eagerly, with the keys of its export's signature. Its state is left as it was."""
        traced = self._archive()[1].get_concrete_function()
        # tf-keras marks an RNN's state as trainable, though it is none of the model's weights.
        weights = {id(getattr(each, "_value", each)) for each in self._model.trainable_weights}
        state = [(each, each.read_value()) for each in traced.variables if id(each) not in weights]
        if self._backend != "tensorflow":  # the trace has only copies of the variables
            state = [(each, each.numpy()) for each in self._model.non_trainable_variables]
        runs = []
        for _ in range(2):
            try:
                runs.append([self._answer(traced, request) for request in requests])
            finally:
                for variable, value in state:
                    variable.assign(value)
        return runs

    def _answer(self, traced: Any, request: Arrays) -> Arrays:
        tf = self._tf
        is_native = self._backend == "tensorflow"
        convert = tf.constant if is_native else self._keras.ops.convert_to_tensor
        tensors = [convert(request[key]) for key in traced._arg_keywords]
        arguments = tf.nest.pack_sequence_as(traced.structured_input_signature[0], tensors, expand_composites=True)
        outputs = self._model(*arguments, training=False)
        if hasattr(outputs, "_asdict"):
            outputs = outputs._asdict()
        elif not hasattr(outputs, "items"):
            outputs = {f"output_{index}": each for index, each in enumerate(tf.nest.flatten(outputs))}
        if not is_native:
            return {key: as_array(self._keras.ops.convert_to_numpy(each)) for key, each in outputs.items()}
        return {key: as_array(each.numpy()) for key, each in outputs.items() if isinstance(each, tf.Tensor)}

    def _archive(self) -> tuple[Any, Any]:
        """Keras's archive of the model, and its one endpoint."""
        model = self._model

        def serve(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs, training=False)

        archive = self._keras.export.ExportArchive()
        if self._backend == "torch":  # its archive takes only layers
            layer = type("ForInference", (self._keras.layers.Layer,), {"call": lambda _, *args: serve(*args)})()
            layer.model, layer.built = model, True
            archive.track_and_add_endpoint("serve", layer, self._signature())
        else:
            archive.track(model)
            archive.add_endpoint("serve", serve, input_signature=self._signature())
        return archive, getattr(archive, "_tf_trackable", archive).serve

    def _signature(self) -> Any:
        """The one that was given, or else the one that Keras's `export` would use."""
        model, tf = self._model, self._tf
        if self._input_signature is not None:
            return self._input_signature
        if not self._keras.Model.__module__.startswith("tf_keras"):
            specs = importlib.import_module("keras.src.export.export_utils").get_input_signature(model)
            # Keras opens the batch size, though a stateful layer has a state for each row of a fixed batch.
            if getattr(model, "inputs", None) and any(getattr(each, "stateful", 0) for each in model._flatten_layers()):
                batch = model.inputs[0].shape[0]
                return self._keras.tree.map_structure(
                    lambda spec: tf.TensorSpec([batch, *spec.shape[1:]], spec.dtype, spec.name), specs
                )
            return specs
        if model.inputs:
            specs = [tf.TensorSpec(each.shape, each.dtype, each.name) for each in model.inputs]
            return specs if len(specs) == 1 else [specs]
        if (called_with := model.save_spec()) is None:
            raise ValueError("it has never been called. Call it once, or pass input_signature.")
        return called_with[0][:1]
