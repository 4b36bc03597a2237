"""For `run.py`: what a user gives beside the model, which is settings, flags, declared ops and inputs."""

import gzip
import io
import json
import zipfile

import click
import numpy as np
import tomli_w

import optihost
from fuzzing.mutations import mutate, mutate_text, mutate_tree
from optihost import CustomOp, Graph, InputError
from optihost.cli import config, flags
from optihost.io.formats import records
from optihost.io.formats.dtypes import DType
from optihost.pipeline.reporting.report import Report
from optihost.verification.inputs import read_supplied
from optihost.verification.inputs.drawing import Spec

GRAPH = """
x = Placeholder(dtype=float32, shape=<?, 2>)
n = Placeholder(dtype=int32)
s = Placeholder(dtype=string)
y = Tile(x, n)
z = StringLength(s)
"""
# Nothing here names a plugin or another file, since a mutated name could be that of something real.
SETTINGS = {
    "version": 1,
    "inputs": ["x", "n:0", "s"],
    "outputs": "y:0, z",
    "passes": ["prune", "float16_weights"],
    "target": "tflite",
    "device-type": "CPU",
    "max-rounds": 3,
    "deadline": 1000,
    "tolerance": 0.5,
    "fast-math": True,
    "rename": {"y": "result"},
    "input-shapes": {"x": [1, -1]},
    "input-values": {"n": [1, 2], "s": "text"},
    "settings": {"float16_weights": {"minimum_size": 64}},
}
FLAGS = [
    ("--input-shape", "x=[1, -1]"),
    ("--input-value", "n=1,2"),
    ("--input-value", "x=[[0.5, 1e3]]"),
    ("--input-value", "s=text"),
    ("--set", "float16_weights.minimum_size=64"),
    ("--rename", "y=result"),
    ("--outputs", "y:0,z"),
    ("--inputs", "x,n:0"),
]
OP = {
    "inputs": ["xs: N * T", "state: Ref(float)"],
    "outputs": ["y: T", "more: Ts"],
    "attrs": [
        "T: {half, realnumbertype} = DT_HALF",
        "Ts: list(type) >= 0 = []",
        "N: int >= 1",
        "mode: {'a', \"b\"} = 'a'",
        "sizes: list(int) >= 2 = [1, -2]",
        "shape: shape = { dim { size: 2 } }",
        "value: tensor = { dtype: DT_INT32 int_val: 5 }",
        "scale: float = 1e-3",
    ],
}
REQUESTS = [
    {"signature_name": "predict", "instances": [{"x": [1.5, 2], "s": "a"}, {"x": [3, 4], "s": {"b64": "AAE="}}]},
    {"inputs": {"x": [[1, 2]], "s": ["a"]}},
    {"instances": [[1.0, 2.0]]},
]


@click.command()
@flags.option_flags(flags.PIPELINE)
def _keywords(**given):
    return flags.given(given)


def _feed(supplied):
    specs = {"x": Spec("x", DType.float32, (None, 2)), "s": Spec("s", DType.string, (None,))}
    list(supplied.batches(specs, lambda name: name if name in specs else None))


class SettingTargets:
    def __init__(self, folder):
        import tensorflow as tf

        self.file, self.graph = folder / "given", Graph.parse(GRAPH).to_bytes()
        with tf.io.TFRecordWriter(str(self.file)) as writer:
            for record in (b"first", b"", b"third" * 9):
                writer.write(record)
        self.recorded = self.file.read_bytes()
        np.savez(archive := io.BytesIO(), x=np.ones((2, 2)), s=np.array([b"a", b"bc"]), **{"s.lengths": [2, 2]})
        with zipfile.ZipFile(archive) as opened:
            self.arrays = {name: opened.read(name) for name in opened.namelist()}
        self.reported = json.loads(optihost.optimize(self.graph, passes=["prune"], outputs="y").report.to_json())

    def settings_file(self, rng):
        if rng.random() < 0.6:
            self.file.write_text(tomli_w.dumps({"tool": {"optihost": mutate_tree(rng, SETTINGS)}}))
        else:
            self.file.write_bytes(mutate(rng, tomli_w.dumps(SETTINGS).encode()))
        options = config.load(self.file)
        if options.get("deadline", 1000) != 1000:  # a short one would end the run, as it should
            options["deadline"] = 1000
        optihost.optimize(self.graph, **options).to_bytes()

    def flags(self, rng):
        flag, value = rng.choice(FLAGS)
        words = [f"{flag}={mutate_text(rng, value)}", "--passes=prune,float16_weights", "--no-config"]
        try:
            options = _keywords.main(words, standalone_mode=False)
        except click.UsageError as error:
            raise InputError(error.message) from None
        optihost.optimize(self.graph, **options).to_bytes()

    def op_specs(self, rng):
        specs = {kind: list(listed) for kind, listed in OP.items()}
        listed = specs[rng.choice(["inputs", "outputs", "attrs", "attrs", "attrs", "attrs"])]
        at = rng.randrange(len(listed))
        listed[at] = mutate_text(rng, listed[at])
        Graph(self.graph, custom_ops=[CustomOp("Mine", **specs)])

    def records(self, rng):
        data = gzip.compress(self.recorded, mtime=0) if rng.random() < 0.5 else self.recorded
        self.file.write_bytes(rng.choice([data[: rng.randrange(len(data))], data * 2, *[mutate(rng, data)] * 6]))
        read_supplied(self.file)
        assert set(records.read(self.file, "the file")) <= {b"first", b"", b"third" * 9}

    def npz(self, rng):
        name, is_inside = rng.choice(list(self.arrays)), rng.random() < 0.6  # past the archive's checksums
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as opened:
            for key, data in self.arrays.items():
                kind = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
                opened.writestr(zipfile.ZipInfo(key), mutate(rng, data) if is_inside and key == name else data, kind)
        self.file.write_bytes(archive.getvalue() if is_inside else mutate(rng, archive.getvalue()))
        read_supplied(self.file)

    def npy(self, rng):
        self.file.write_bytes(mutate(rng, rng.choice(list(self.arrays.values()))))
        _feed(read_supplied(self.file))

    def requests(self, rng):
        if rng.random() < 0.6:
            self.file.write_text("\n".join(json.dumps(mutate_tree(rng, each)) for each in rng.sample(REQUESTS, 2)))
        else:
            self.file.write_bytes(mutate(rng, json.dumps(rng.choice(REQUESTS)).encode()))
        _feed(read_supplied(self.file))

    def report(self, rng):
        if rng.random() < 0.5:
            self.file.write_text(json.dumps(mutate_tree(rng, self.reported)))
        else:
            self.file.write_bytes(mutate(rng, json.dumps(self.reported).encode()))
        Report.load(self.file).to_json()
