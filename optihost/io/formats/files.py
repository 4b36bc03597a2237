"""Reading a model file, whatever it turns out to hold, and writing one so that a failure loses nothing."""

import contextlib
import json
import mmap
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError, EncodeError

from optihost.errors import InputError, os_errors, printable
from optihost.io.formats import protos, provenance, replacing, wire
from optihost.io.formats.protos import Message
from optihost.io.formats.scaling import Chunk, in_pieces
from optihost.io.formats.wire import Piece

TEXT_SUFFIXES = (".pbtxt", ".txt", ".textproto", ".txtpb", ".prototxt", ".pbtext")

_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x19\x1b-\x1f]")
_FOREIGN = (
    (rb"(?s).{4}TFL3", "a TFLite model. Optimize the TensorFlow model that it was converted from"),
    (rb"\x89HDF\r\n", "an HDF5 (.h5) file, not a graph. Give its path to `optimize`"),
    (rb"PK\x03\x04", "a zip archive or a .keras file, not a graph. Give its path to `optimize`"),
    (rb"\x1f\x8b\x08", "a gzip archive. Unpack it first"),
)
_FOREIGN_TEXT = (
    (r"version https://git-lfs", "a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`"),
    (r"(?i)\s*<(!doctype|html|head|body|!--|\?xml)", "a web page (HTML). Download the raw model file instead"),
    (r"\s*[{\[]\s*[\"{]", "JSON, not a TensorFlow graph"),
    (r"\s*ir_version\s*:", "an ONNX model. Optimize the TensorFlow model that it was converted from"),
)


def read(path: Path) -> Piece:
    """A file's bytes, as `content_of` gives them."""
    try:
        with path.open("rb") as file:
            check_size(os.fstat(file.fileno()).st_size, str(path))
            return content_of(file)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def head(path: Path, size: int) -> bytes:
    """A file's first bytes, if any. A pipe can be read only once, and whoever reads the rest reports what is wrong."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with path.open("rb") as file:
                return file.read(size)
    return b""


def content_of(file: BinaryIO) -> Piece:
    """An open file's bytes, memory-mapped where the file and `provenance.reading` allow it."""
    status = os.fstat(file.fileno())
    # Windows cannot replace a mapped file, and the output may be this file.
    if stat.S_ISREG(status.st_mode) and status.st_size and os.name != "nt" and not provenance.must_copy():
        with contextlib.suppress(OSError):
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return file.read()


def check_size(size: int, what: str) -> None:
    if size > wire.MAX_MESSAGE:
        raise InputError(f"{what} is {size:,} bytes, which is past protobuf's limit of 2 GiB")


def serialize(message: Message, what: str) -> bytes:
    try:
        data: bytes = message.SerializeToString(deterministic=True)
    except (EncodeError, ValueError):
        raise InputError(f"{what} is past protobuf's limit of 2 GiB") from None
    check_size(len(data), what)
    return data


def as_text(data: Piece, source: str) -> str | None:
    """The text in `data`, or None if it is binary. Refuses what is plainly no TensorFlow model."""
    if not len(data):
        raise InputError(f"{source} is empty")
    check_size(len(data), source)
    start = bytes(data[:4096])
    for magic, what in _FOREIGN:
        if re.match(magic, start):
            raise InputError(f"{source} is {what}.")
    if _is_onnx(data):
        raise InputError(f"{source} is an ONNX model. Optimize the TensorFlow model that it was converted from.")
    encoding = json.detect_encoding(start)
    # Every binary node has a tag for its op, 0x12, which no text has.
    if _NOT_TEXT.search(start.decode(encoding, errors="replace")):
        return None
    text = decode(data)
    if _NOT_TEXT.search(text):
        return None
    for pattern, what in _FOREIGN_TEXT:
        if re.match(pattern, text):
            raise InputError(f"{source} is {what}.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def decode(data: Piece) -> str:
    """Text in UTF-8, UTF-16 or UTF-32. A stray byte becomes a lone surrogate, which only a comment may hold."""
    encoding = json.detect_encoding(bytes(data[:4]))
    return str(data, encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "replace")


def _is_onnx(data: Piece) -> bool:
    """ONNX opens with a version number and holds its graph in field 7, which no TensorFlow file has at its top."""
    if data[0] != 1 << 3 | wire.VARINT:
        return False
    try:
        return any(tag == 7 << 3 | wire.LENGTH for tag, *_ in wire.fields(data))
    except DecodeError:
        return False


def parse_text(text: str, message_class: Any, source: str) -> Message:
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, message_class(), descriptor_pool=protos.POOL)
    except RecursionError:
        raise InputError(f"{source} is nested too deeply to be a model") from None
    except (text_format.ParseError, ValueError, OverflowError, DecodeError, SystemError) as error:
        # Where a stray byte stands for an enum's value, protobuf wraps its UnicodeError in a SystemError.
        detail = printable(str(error.__cause__ if isinstance(error, SystemError) else error))
        if "surrogates not allowed" in detail:
            raise InputError(f"{source} is text, but not in UTF-8 or UTF-16. Save it as UTF-8.") from None
        detail = detail if len(detail) < 300 else f"{detail[:150]} ... {detail[-150:]}"
        raise InputError(f"{source} is not a valid text {message_class.DESCRIPTOR.name}, at {detail}") from None


def format_text(message: Message) -> bytes:
    """A message in text format, which has no way to write a field without a name."""
    from google.protobuf import text_format

    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InputError("this model has fields that are newer than optihost, and text would lose them. Write a .pb.")
    return text_format.MessageToString(message, descriptor_pool=protos.POOL).encode()


def message_name(source: Any) -> str:
    """The type of a protobuf message, of TensorFlow's class or of ours. Empty for anything else."""
    return str(getattr(getattr(source, "DESCRIPTOR", None), "name", ""))


def binary_message(source: Any, kind: str) -> tuple[Piece, str]:
    """The binary form of a message of this type, from a path, bytes or a message, and what errors should call it."""
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else "the meta graph" if kind == "MetaGraphDef" else "the graph"
    if message_name(source) == kind:
        return serialize(source, name), name
    if not is_path and not isinstance(source, bytes | bytearray | memoryview):
        advice = ""
        if hasattr(source, "as_graph_def"):
            advice = ". Give its as_graph_def()"
        elif any(each.__module__.startswith(("keras", "tf_keras", "tensorflow")) for each in type(source).__mro__):
            advice = '. For a Keras model, a tf.Module or a tf.function, write optihost.export(model, "folder")'
        raise InputError(f"a model is a path, bytes or a GraphDef message, not {type(source).__name__}{advice}")
    data = read(Path(source)) if is_path else bytes(source)
    if (text := as_text(data, name)) is not None:
        data = serialize(parse_text(text, protos.message_class(kind), name), name)
        if not data:
            raise InputError(f"{name} is empty: it holds nothing but blank lines and comments")
    return data, name


def write(path: Path, pieces: Iterable[Chunk]) -> None:
    """Write aside, then rename, so that `path` is either complete or as it was."""
    with os_errors(f"cannot write {path}"):
        if path.exists() and not path.is_file():
            with path.open("wb") as file:  # a pipe or a device has no old content to protect
                file.writelines(in_pieces(pieces))
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        replacing.clear_abandoned(target)
        with replacing.temporary(target, is_folder=False) as aside:
            with aside.open("wb") as file:
                file.writelines(in_pieces(pieces))
            replacing.inherit(target, aside)
            provenance.restrict(aside)
            is_flushed = target.exists() or replacing.is_lasting()
            if is_flushed:
                replacing.flush(aside)
            provenance.current().check_replaceable(target)
            replacing.announce_swap()
            aside.replace(target)
            if is_flushed:
                replacing.conclude(target)
