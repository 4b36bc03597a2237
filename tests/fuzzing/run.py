"""Feeds mutated inputs to every parser that optihost has of its own. Anything but a clean InputError is a fault.

NUMBA_BOUNDSCHECK=1 OPTIHOST_JIT=always python tests/fuzzing/run.py COUNT [SEED]
"""

import collections
import contextlib
import faulthandler
import random
import shutil
import sys
import tarfile
import tempfile
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
from google.protobuf import text_format

import optihost
from fuzzing.models import ModelTargets
from fuzzing.mutations import mutate, mutate_message, mutate_text
from fuzzing.settings import SettingTargets
from optihost import Graph, GraphDef, InputError, transform
from optihost.io.formats import containers, table
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.locations import archives, layouts
from optihost.transform import grammar

TEXT = """
x = Placeholder(dtype=float32, shape=<?, 4, 4, 2>) @ "/cpu:0"
p = Placeholder(dtype=bool, shape=<>, _output_shapes=[<>])
conv = Conv2D(x, float32[1, 1, 2, 2]{1, 2, 3, 4}, strides=[1, 1, 1, 1], padding="SAME", _class=["loc:@x"])
scaled = Mul(conv, float32[2]{0.5, 2})
s = Switch(scaled, p)
pivot = Identity(s:1)
c = Const(string[2]{"a", ""}, ^pivot)
m = Merge(s, pivot)
shape = Shape(m)
part = StridedSlice(shape, [0], [1], [1], shrink_axis_mask=1)
dims = Pack(part, -1)
flat = Reshape(m, dims)
call = PartitionedCall(flat, f=&f)
y = IdentityN(call:1, c)
def f(a: float32):
    u = Split(1, a, num_split=2)
    k = CheckNumerics(u:1, message="k")
    r = AddV2(u, k)
    t = Transpose(r, [1, 0])
    return r, t, ^k
"""
TRANSFORMS = """strip_unused_nodes(type=float, shape="1,4,4,2")
  remove_nodes(op=Identity, op=CheckNumerics) fold_constants(ignore_errors=true) sort_by_execution_order"""


def meaning(data):
    """What the protobuf library reads, apart from the order of nodes and from other spellings of an input."""
    graph, found = GraphDef.FromString(data), {}

    def plain(name, fields):
        node, _, port = name.rpartition(":")
        if node and port.isascii() and port.isdecimal():
            return node if not fields and not int(port) else f"{node}:{int(port)}"
        return name.removesuffix(":") if fields and name.count(":") == 1 else name

    for function, nodes in [
        (None, graph.node),
        *((each.signature.name, each.node_def) for each in graph.library.function),
    ]:
        for node in nodes:
            node.input[:] = [name if name.startswith("^") else plain(name, function is not None) for name in node.input]
            found[function, node.name] = node.SerializeToString(deterministic=True)
    for function in graph.library.function:
        del function.node_def[:]
        for key, name in list(function.ret.items()):
            function.ret[key] = plain(name, True)
        found[function.signature.name] = function.SerializeToString(deterministic=True)
    del graph.library.function[:]
    return found, graph.versions, graph.version, graph.library.SerializeToString(deterministic=True)


class Targets:
    def __init__(self, folder):
        import tensorflow as tf

        self.folder = folder
        self.graph = Graph.parse(TEXT, big=np.arange(80, dtype=np.float32)).to_bytes()
        self.pbtxt = text_format.MessageToString(GraphDef.FromString(self.graph)).encode()
        tensors = [np.float32([[1, 2], [3, 4]]), np.array([b"ab", b""], object), np.int64([[5, 6]])]
        for op, name in ((tf.raw_ops.SaveV2, "prefix"), (tf.raw_ops.SaveSlices, "filename")):
            names = {"shape_and_slices": ["", "", "1 2 0,1:-"], "tensors": tensors}
            if name == "filename":
                names = {"shapes_and_slices": names["shape_and_slices"], "data": tensors}
            op(**{name: str(folder / name)}, tensor_names=["w", "s", "sliced"], **names)
        self.files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        model = folder / "download/model"
        (model / "assets").mkdir(parents=True)
        (model / "saved_model.pb").write_bytes(self.graph[:200])
        (model / "assets/link").symlink_to("../saved_model.pb")
        made = {
            kind: shutil.make_archive(folder / kind, kind, model.parent)
            for kind in ("zip", "tar", "gztar", "bztar", "xztar")
        }
        self.archives = {kind: Path(path).read_bytes() for kind, path in made.items()}
        with tarfile.open(made["tar"]) as archive:
            self.tar_headers = [at for member in archive for at in (member.offset, member.offset_data - 512)]

    def scanner(self, rng):
        data = (mutate_message if rng.random() < 0.75 else mutate)(rng, self.graph)
        assert meaning(Graph(data).to_bytes()) == meaning(data)
        if rng.random() < 0.25:
            Graph(optihost.optimize(data).to_bytes()).to_text()

    def protobuf_text(self, rng):
        Graph.load(mutate(rng, self.pbtxt))

    def readable_text(self, rng):
        Graph.parse(mutate_text(rng, TEXT)).to_text()

    def transforms(self, rng):
        text = mutate_text(rng, TRANSFORMS)
        if grammar.parse(text) and rng.random() < 0.3:  # each transform reads its own arguments
            transform.TransformGraph(GraphDef.FromString(self.graph), ["x", "p"], ["y"], [text])

    def archive(self, rng):
        kind = rng.choice(list(self.archives))
        data = mutate(rng, self.archives[kind])
        if kind == "tar" and rng.random() < 0.8:  # in a header, and past its checksum
            data, at = bytearray(self.archives[kind]), rng.choice(self.tar_headers)
            data[at : at + 257] = mutate(rng, data[at : at + 257])[:257].ljust(257, b"\0")
            data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "archive").write_bytes(data)
            try:
                if containers.kind_of(folder / "archive") in containers.ARCHIVES:
                    archives.unpack(folder / "archive", folder / "a/b", "the archive")
                    layouts.model_in(folder / "a/b", "the archive")
            finally:
                made = {path for path in folder.rglob("*") if path.is_symlink() or folder / "a/b" not in path.parents}
                assert made <= {folder / "archive", folder / "a", folder / "a/b"}

    def checkpoint(self, rng):
        name = rng.choice(list(self.files))
        data = self.files[name]
        if ".data-" in name or rng.random() < 0.2:
            changed = mutate(rng, data)
        else:  # past the table's checksums
            entries = {key: bytes(value) for key, value in table.read(data).items()}
            key = rng.choice(list(entries))
            changed = table.encode(entries | {key: mutate_message(rng, entries[key])})
        (self.folder / name).write_bytes(changed)
        try:
            checkpoint = Checkpoint.open(self.folder / name.split(".")[0])
            for key in ("w", "s", "sliced"):
                checkpoint.read(key).tolist()
        finally:
            (self.folder / name).write_bytes(data)


SHARES = {
    Targets: {"scanner": 30, "checkpoint": 12, "readable_text": 10, "archive": 8, "transforms": 4, "protobuf_text": 3},
    ModelTargets: {"saved_model": 5, "meta_graph": 3, "object_graph": 1, "state_file": 2, "keras_config": 2},
    SettingTargets: {
        "settings_file": 4,
        "flags": 3,
        "op_specs": 5,
        "records": 2,
        "npz": 2,
        "npy": 1,
        "requests": 2,
        "report": 1,
    },
}
"""Of a hundred inputs, how many each parser gets."""


def fuzz(count, seed=0):
    """How many inputs each parser accepted and refused, and the first traceback of each kind of fault."""
    outcomes, faults = collections.Counter(), {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parsers, shares = {}, {}
        for make, named in SHARES.items():
            targets = make(Path(tempfile.mkdtemp(dir=folder)))
            parsers |= {name: getattr(targets, name) for name in named}
            shares |= named
        for index in range(seed, seed + count):
            rng = random.Random(index)
            [name] = rng.choices(list(shares), list(shares.values()))
            with _watchdog():
                try:
                    parsers[name](rng)
                    outcomes[name, "accepted"] += 1
                except InputError:
                    outcomes[name, "refused"] += 1
                except Exception as error:
                    cause = error.__cause__ or error
                    place = traceback.extract_tb(cause.__traceback__ or error.__traceback__)[-1]
                    if (kind := (name, place.name, place.lineno)) not in faults:
                        faults[kind] = f"input {index}\n{traceback.format_exc(-6)}"
                        print(faults[kind], flush=True)
    return outcomes, faults


@contextlib.contextmanager
def _watchdog():
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)  # long enough for numba's first compile
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    outcomes, faults = fuzz(*map(int, sys.argv[1:]))
    print(*sorted(outcomes.items()), f"{len(faults)} kinds of fault", sep="\n")
    sys.exit(bool(faults))
