"""Tiny SavedModel folders, made without TensorFlow, and what a folder holds."""

from pathlib import Path

from optihost import Graph
from optihost.io.formats import protos, wire


def saved_model_bytes(op="Tanh", assets=()):
    text = f"x = Placeholder(dtype=float32)\ncopy = Identity(x)\ny = {op}(copy)\nfile = Placeholder(dtype=string)"
    meta = protos.message_class("MetaGraphDef")(graph_def=Graph.parse(text).to_proto())
    meta.meta_info_def.tags.append("serve")
    signature = meta.signature_def["serving_default"]
    for info, name in ((signature.inputs["x"], "x:0"), (signature.outputs["y"], "y:0")):
        info.name, info.dtype = name, 1
    for name in assets:
        meta.asset_file_def.add(filename=name).tensor_info.name = "file:0"
    return b"\x08\x01" + wire.field(2, meta.SerializeToString())


def model_files(op="Tanh", assets=("words.txt",)):
    return {"saved_model.pb": saved_model_bytes(op, assets)} | {f"assets/{name}": op.encode() for name in assets}


def put(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def held(folder):
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}
