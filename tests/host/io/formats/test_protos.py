"""Our .proto sources and op table against the TensorFlow wheel."""

import functools
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import support
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool

from optihost.io.formats import protos
from optihost.ops import signatures

DESCRIPTORS = support.ROOT / "optihost/io/formats/descriptors.pb"


def our_messages():
    pending = [
        message
        for file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file
        if file.package.startswith("tensorflow")
        for message in protos.POOL.FindFileByName(file.name).message_types_by_name.values()
    ]
    for message in pending:
        pending += message.nested_types
    return pending


@functools.cache
def wheel_pool():
    """TensorFlow's descriptors, also those that it does not import by itself."""
    for folder in ("framework", "protobuf", "util"):
        for file in Path(tf.sysconfig.get_lib(), "core", folder).glob("*_pb2.py"):
            importlib.import_module(f"tensorflow.core.{folder}.{file.stem}")
    return descriptor_pool.Default()


def layout(message):
    fields = descriptor_pb2.DescriptorProto()
    message.CopyToProto(fields)
    return {
        field.name: (
            field.number,
            field.type,
            next(listed.label for listed in fields.field if listed.name == field.name),
            field.is_packed,
            field.has_presence,
            field.containing_oneof and field.containing_oneof.name,
            field.message_type and field.message_type.full_name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
        )
        for field in message.fields
    }


@pytest.mark.parametrize("message", our_messages(), ids=lambda message: message.full_name)
def test_message_matches_the_wheel_field_by_field(message):
    theirs = wheel_pool().FindMessageTypeByName(message.full_name)
    ours, wanted = layout(message), layout(theirs)
    if tf.__version__.startswith(signatures.TENSORFLOW):
        assert ours == wanted
    else:
        assert {name: ours[name][:3] for name in wanted if name in ours} == {
            name: field[:3] for name, field in wanted.items() if name in ours
        }


def test_shipped_descriptors_are_those_of_the_sources(tmp_path):
    subprocess.run([sys.executable, support.ROOT / "scripts/compile_protos.py", tmp_path / "out.pb"], check=True)

    def own(path):
        listed = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
        return {file.name: file for file in listed if file.package.startswith("tensorflow")}

    assert own(tmp_path / "out.pb") == own(DESCRIPTORS)


@pytest.mark.parametrize("name", ["Conv2D", "MatMul", "StridedSlice", "While", "AssignVariableOp", "_FusedMatMul"])
def test_op_table_has_signatures_and_defaults(name):
    from tensorflow.python.framework import op_def_registry

    ours, theirs = signatures.standard(name), op_def_registry.get(name)
    assert [argument.name for argument in ours.inputs] == [argument.name for argument in theirs.input_arg]
    assert ours.is_stateful == theirs.is_stateful
    for attr in theirs.attr:
        if attr.HasField("default_value") and attr.name in ours.attr_types:
            assert ours._encoded_defaults[attr.name] == attr.default_value.SerializeToString(deterministic=True)


def test_imports_before_tensorflow_and_runs_without_it():
    program = """
import sys, optihost
from optihost.api import demo_model
data = optihost.optimize(demo_model()).to_bytes()
assert "tensorflow" not in sys.modules and "numba" not in sys.modules
import tensorflow as tf
assert optihost.optimize(tf.compat.v1.GraphDef.FromString(demo_model())).to_proto(tf.compat.v1.GraphDef).node
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True, env=support.environment(OPTIHOST_JIT="auto"))
