"""The profile of each target."""

from optihost.targets import reader_ops
from optihost.targets.preferences import Preference
from optihost.targets.profile import TargetProfile

_ONNX_ACCEPTS = frozenset(reader_ops.ONNX_ACCEPTS.split())
_TFLITE_REJECTS = frozenset(reader_ops.TFLITE_REJECTS.split())

_CONVERTER_PREFERENCES = frozenset(
    {
        Preference.FUSIBLE_LAYERS,
        Preference.BROADCAST_PRODUCTS,
        Preference.QUANTIZERS,
        Preference.EXPORTED_CONTROL_FLOW,
        Preference.FUNCTIONAL_CONTROL_FLOW,
        Preference.LOOP_COUNTERS,
        Preference.INLINED_CALLS,
    }
)


def _is_public(op: str) -> bool:
    return not op.startswith(("_Fused", "_Mkl"))


PROFILES = {
    profile.name: profile
    for profile in (
        TargetProfile(
            name="portable",
            reader="any reader",
            _preferences=frozenset({Preference.LOOP_COUNTERS}),
            _reads=_is_public,
            _avoided_ops=frozenset({"Einsum", "Erfc", "BlockLSTM", "BlockLSTMV2", "LSTMBlockCell", "GRUBlockCell"}),
            _avoided_attrs=frozenset({"dilations", "explicit_paddings"}),
        ),
        TargetProfile(
            name="tensorflow",
            reader="TensorFlow",
            _preferences=frozenset({Preference.CPU_KERNELS, Preference.FUSIBLE_LAYERS}),
        ),
        TargetProfile(
            name="onnx",
            reader="tf2onnx",
            _preferences=_CONVERTER_PREFERENCES | {Preference.EXPORTED_FRAMES, Preference.UNSHARED_BODIES},
            _reads=_ONNX_ACCEPTS.__contains__,
            _avoided_ops=frozenset({"AddN", "Einsum", "ConjugateTranspose"}),
        ),
        TargetProfile(
            name="tflite",
            reader="the TFLite converter",
            _preferences=_CONVERTER_PREFERENCES | {Preference.ERFC_GELU, Preference.PLAIN_PRODUCTS},
            _reads=lambda op: _is_public(op) and op not in _TFLITE_REJECTS,
            _welcome_ops=frozenset({"Erfc"}),
            _avoided_ops=frozenset({"AddN", "Einsum", "Log1p", "Expm1", "ConjugateTranspose"}),
            _avoided_attrs=frozenset({"explicit_paddings"}),
        ),
    )
}
