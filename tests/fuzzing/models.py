"""For `run.py`: the parts of a model around its graph, as TensorFlow and Keras write them."""

import contextlib
import shutil

import numpy as np

import optihost
from fuzzing.mutations import mutate, mutate_message, mutate_tree
from optihost import InputError, Tensor
from optihost.io.formats import files, saved_folder, wire
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.locations import layouts
from optihost.models import meta_graph
from optihost.models.objects import OBJECT_GRAPH_KEY
from optihost.runtimes.conversion import keras_code
from optihost.runtimes.tensorflow import runtime

KERAS_CONFIG = {
    "class_name": "Sequential",
    "module": "keras",
    "config": {
        "layers": [
            {"class_name": "TFOpLambda", "config": {"name": "a", "function": "math.add"}},
            {"class_name": "StringLookup", "module": "keras.layers", "config": {"name": "b", "vocabulary": ["x"]}},
            {"class_name": "function", "module": "builtins", "config": "relu"},
        ]
    },
}
PURPOSES = [{}, {"target": "serving"}, {"freeze": True}, {"freeze": True, "as_graph": True}]


def mutate_meta_graph(rng, data):
    """The graph has a target of its own, so most changes go to what is around it."""
    rest, [graph] = meta_graph.split(data, 2)
    if rng.random() < 0.3:
        return rest + wire.field(2, mutate_message(rng, bytes(graph)))
    return mutate_message(rng, rest) + wire.field(2, bytes(graph))


class ModelTargets:
    def __init__(self, folder):
        import tensorflow as tf

        self.folder, v1 = folder, tf.compat.v1
        (folder / "words.txt").write_text("a\nb\n")
        words = (str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
        module = tf.Module()
        module.table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(*words), 0)
        module.weights = [tf.Variable(np.ones((2, 3), np.float32))]
        module.serve = tf.function(lambda word: tf.gather(module.weights[0], module.table.lookup(word)))
        signature = module.serve.get_concrete_function(tf.TensorSpec([None], tf.string))
        tf.saved_model.save(module, str(folder / "new"), signature)
        with runtime.quiet(), tf.Graph().as_default(), v1.Session() as session:
            word = v1.placeholder(tf.string, [None], "word")
            weights = v1.get_variable("w", [2, 3], use_resource=False, partitioner=v1.fixed_size_partitioner(2))
            table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(*words), 0)
            y = tf.gather(weights, table.lookup(word), name="y")
            session.run(v1.global_variables_initializer())
            v1.train.Saver().save(session, str(folder / "training/model"))
            v1.saved_model.simple_save(session, str(folder / "old"), {"word": word}, {"y": y}, v1.tables_initializer())

    @contextlib.contextmanager
    def _changed(self, name, change):
        path = self.folder / name
        data = path.read_bytes()
        files.write(path, [change(data)])  # a new file, since the old one may still be mapped
        try:
            yield path
        finally:
            files.write(path, [data])

    def _optimize(self, rng, source, **options):
        """The optimizers see graphs enough under another target, so they seldom run."""
        passes = None if rng.random() < 0.1 else ["prune"]
        result = optihost.optimize(source, passes=passes, **options)
        result.save(self.folder / f"out/model{result._model.format.suffix}")
        shutil.rmtree(self.folder / "out")

    def saved_model(self, rng):
        def change(data):
            header, [meta] = meta_graph.split(data, 2)
            return mutate(rng, data) if rng.random() < 0.1 else header + wire.field(2, mutate_meta_graph(rng, meta))

        with self._changed(f"{rng.choice(['old', 'new'])}/saved_model.pb", change) as path:
            saved_folder.asset_names(path.read_bytes())
            self._optimize(rng, path.parent, **rng.choice(PURPOSES))

    def meta_graph(self, rng):
        purpose = rng.choice([*PURPOSES, {"as_saved_model": True}])
        with self._changed("training/model.meta", lambda data: mutate_meta_graph(rng, data)) as path:
            self._optimize(rng, path, inputs=["word"], outputs=["y"], **purpose)

    def object_graph(self, rng):
        """The copy of it that is in the checkpoint."""
        shutil.copytree(self.folder / "new", model := self.folder / "copy", dirs_exist_ok=True)
        base = Checkpoint.open(self.folder / "new/variables/variables")
        changed = {OBJECT_GRAPH_KEY: Tensor(mutate_message(rng, base.read(OBJECT_GRAPH_KEY).item()))}
        for suffix, pieces in Revision(base, list(base.types), changed).files().items():
            files.write(model / f"variables/variables{suffix}", pieces)
        self._optimize(rng, model, **rng.choice(PURPOSES))

    def state_file(self, rng):
        state = b'model_checkpoint_path: "/caf\\303\\251/model"\n'
        with self._changed("training/checkpoint", lambda _: mutate(rng, state)) as path:
            assert layouts.model_at(path.parent) == path.with_name("model.meta")  # the only one there
            if layouts.latest_name(path.parent) != "model":
                raise InputError("it names no checkpoint")

    def keras_config(self, rng):
        if hazard := keras_code.hazard(mutate_tree(rng, KERAS_CONFIG), set()):
            raise InputError(hazard)
