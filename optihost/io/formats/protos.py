"""Message classes for the sources in protos/.

They keep TensorFlow's full names, which text files spell out inside `Any`, and live in a private descriptor pool, so
that TensorFlow can be imported before, after or never. They are built from a descriptor set because generated code
would tie optihost to one protobuf release.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pool, message_factory

from optihost.io.formats import wire

Message: TypeAlias = Any
"""An instance of a class below. Their fields exist only at run time."""

POOL: Any = descriptor_pool.DescriptorPool()
_FILES = Path(__file__).with_name("descriptors.pb").read_bytes()
for _, _, _start, _end in wire.fields(_FILES):
    POOL.AddSerializedFile(_FILES[_start:_end])


def message_class(name: str) -> Any:
    """The class of a message in the `tensorflow` package."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"tensorflow.{name}"))


AttrValue = message_class("AttrValue")
FunctionDef = message_class("FunctionDef")
"""optihost's own message class for a function, like `GraphDef`."""
FunctionDefLibrary = message_class("FunctionDefLibrary")
GraphDef = message_class("GraphDef")
"""optihost's own message class. It has TensorFlow's fields and encoding, and does not need TensorFlow."""
NodeDef = message_class("NodeDef")
OpDef = message_class("OpDef")
OpList = message_class("OpList")
TensorProto = message_class("TensorProto")


def filter_list(repeated: Any, wanted: Callable[[Any], object]) -> None:
    """Remove the entries of a repeated field that are not wanted."""
    for index in reversed(range(len(repeated))):
        if not wanted(repeated[index]):
            del repeated[index]
