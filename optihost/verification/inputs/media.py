"""Small but real images and sounds, for a model that decodes them."""

import contextlib
import io
import struct
import wave
from collections.abc import Callable

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.runtimes.tensorflow import runtime

_RATE = 16_000


def image(decoder: str, height: int, width: int, channels: int, rng: np.random.Generator) -> bytes:
    """Coloured waves with some noise, in a format that this op reads."""
    rows, columns = np.ogrid[:height, :width]
    down, across, phase = rng.uniform(0.05, 0.6, (3, channels))
    waves = np.sin(rows[..., None] * down + columns[..., None] * across + phase * 10)
    pixels = (128 + 100 * waves + rng.uniform(-27, 27, waves.shape)).astype(np.uint8)
    if decoder in _BY_HAND:
        return _BY_HAND[decoder](pixels)
    tf = runtime.tensorflow()
    with tf.Graph().as_default() as graph:
        is_png = decoder == "DecodePng" or channels not in (1, 3)
        encoded = tf.io.encode_png(pixels) if is_png else tf.io.encode_jpeg(pixels)
    with contextlib.closing(runtime.session(graph)) as session:
        return bytes(session.run(encoded))


def sound(samples: int | None, channels: int, rng: np.random.Generator) -> bytes:
    """A WAV file of a tone with some noise. By default it lasts a second."""
    time = np.arange(samples or _RATE)[:, None] / _RATE
    signal = 0.6 * np.sin(2 * np.pi * rng.uniform(100, 3000, channels) * time)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, _RATE, len(time), "NONE", ""))
        writer.writeframes(((signal + rng.uniform(-0.2, 0.2, signal.shape)) * 32767).astype(np.int16).tobytes())
    return file.getvalue()


# TensorFlow decodes these two formats, but has no encoder for them.


def _bmp(pixels: Array) -> bytes:
    height, width, channels = pixels.shape
    rows = pixels[::-1, :, ::-1].reshape(height, -1)
    data = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).tobytes()
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(data), 54, 40, width, height, 1, 8 * channels)
    return header + data


def _gif(pixels: Array) -> bytes:
    """With 128 colours a code takes a byte, and clearing the dictionary often keeps it so. Nothing is compressed."""
    height, width, _ = pixels.shape
    palette = bytes(level for index in range(128) for level in (2 * index, 255 - index, 37 * index % 256))
    codes = (pixels[..., 0] >> 1).tobytes()
    runs = [b"\x80" + codes[start : start + 100] for start in range(0, len(codes), 100)]
    blocks = b"".join(bytes([len(run)]) + run for run in (*runs, b"\x81"))
    size = struct.pack("<HH", width, height)
    return b"GIF89a" + size + b"\xf6\0\0" + palette + b",\0\0\0\0" + size + b"\0\7" + blocks + b"\0;"


_BY_HAND: dict[str, Callable[[Array], bytes]] = {"DecodeBmp": _bmp, "DecodeGif": _gif}
