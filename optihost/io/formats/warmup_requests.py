"""TensorFlow Serving's warm-up file: requests that it runs as it loads a model, in a TFRecord file of PredictionLogs."""

import io
from collections.abc import Iterable

from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import protos, records
from optihost.io.formats.protos import Message
from optihost.io.formats.wire import Piece

FILE = "assets.extra/tf_serving_warmup_requests"
"""Its name in a SavedModel's folder."""

PredictionLog = message_factory.GetMessageClass(protos.POOL.FindMessageTypeByName("serving.PredictionLog"))


def decode(data: Piece, name: str) -> list[Message]:
    """The PredictionLogs in a file's bytes. `name` is what errors call the file."""
    try:
        return [PredictionLog.FromString(record) for record in records.read_stream(io.BytesIO(data), name)]
    except DecodeError:
        raise InputError(f"{name} holds a record that is no PredictionLog") from None


def encode(logs: Iterable[Message]) -> list[Piece]:
    return records.encode(log.SerializeToString(deterministic=True) for log in logs)
