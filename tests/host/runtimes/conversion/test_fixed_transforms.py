"""Spectrograms, MFCCs and image patches come out of both converters with TensorFlow's values, at any size."""

import numpy as np
import pytest
from support.saved_models import spec, tf

import optihost
from optihost import runtimes

pytest.importorskip("tf2onnx")
keras = pytest.importorskip("keras")
pytestmark = [
    pytest.mark.parametrize("target", ["onnx", "tflite"]),
    pytest.mark.filterwarnings("error::optihost.OptihostWarning"),
]


def assert_converts(function, shape, inputs, target, folder):
    module = tf.Module()
    tf.saved_model.save(
        module, folder / "model", tf.function(function, input_signature=[spec(*shape)], autograph=False)
    )
    optihost.optimize(folder / "model", target=target, convert=True).save(path := folder / f"out.{target}")
    program = runtimes.load_converted(path)
    for x in inputs:
        got = program.run(next(iter(program.signatures), None), {"x": np.float32(x)})
        for name, want in function(tf.constant(x, tf.float32)).items():
            scale = np.abs(want).max(initial=0)
            assert (got[name].shape, got[name].dtype) == (want.shape, want.numpy().dtype), name
            np.testing.assert_allclose(got[name], want, rtol=0, atol=1e-4 * scale, err_msg=name)


def noise(*shapes):
    return [np.random.default_rng(0).normal(size=shape) for shape in shapes]


def test_spectra_of_any_length(target, tmp_path):
    def spectra(x):
        short = tf.signal.stft(x, 50, 20, 64)
        bank = tf.signal.linear_to_mel_weight_matrix(8, 33, 16_000, 60, 7800)
        mel = tf.math.log(tf.tensordot(tf.abs(short) ** 2, bank, 1) + 1e-6)
        power = tf.raw_ops.AudioSpectrogram(input=tf.transpose(x), window_size=120, stride=50, magnitude_squared=True)
        return {
            "magnitudes": tf.abs(short),
            "mfccs": tf.signal.mfccs_from_log_mel_spectrograms(mel)[..., :5],
            "no power of two": tf.abs(tf.signal.stft(x, 45, 20, 45, pad_end=True)),
            "long": tf.math.imag(tf.signal.stft(x, 590, 200, 600)),
            "filtered": tf.signal.irfft(short * tf.cast(tf.sigmoid(tf.math.real(short)), tf.complex64)),
            "inverse cosines": tf.signal.idct(mel, norm="ortho"),
            "there and back": tf.math.imag(tf.signal.ifft(tf.math.conj(tf.signal.fft(tf.complex(mel, 1.0))))),
            "power": power,
            "speech commands": tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16_000, filterbank_channel_count=14),
        }

    assert_converts(spectra, [None, None], noise((1, 700), (2, 1033)), target, tmp_path)


@pytest.mark.parametrize("shape", [(None, 8, 12, 2), (None, None, None, 2)])
def test_image_patches(target, shape, tmp_path):
    def patches(x):
        return {
            f"{padding} {size} {stride} {rate}": tf.image.extract_patches(
                x, [1, size, 4, 1], [1, stride, 4, 1], [1, rate, 1, 1], padding
            )
            for padding in ("VALID", "SAME")
            for size, stride, rate in ((2, 2, 1), (3, 2, 1), (2, 1, 3), (1, 5, 1))
        }

    inputs = noise((1, 8, 12, 2), [3 if size is None and not axis else size or 9 for axis, size in enumerate(shape)])
    assert_converts(patches, shape, inputs, target, tmp_path)


def test_the_argmax_of_keras(target, tmp_path):
    rows = [[-0.0, 0.0, -1], [0.0, -0.0, 2], [-3, -2, -0.0]]
    both = lambda x: {"most": keras.ops.argmax(x, -1), "least": keras.ops.argmin(x, -1)}  # noqa: E731
    assert_converts(both, [None, 3], [rows], target, tmp_path)
