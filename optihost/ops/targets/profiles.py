"""The profile of each target."""

from optihost.ops.targets.preferences import Preference
from optihost.ops.targets.profile import TargetProfile

_FOR_A_RUNTIME = frozenset({Preference.FUSIBLE_LAYERS, Preference.INLINED_CALLS, Preference.LOOP_COUNTERS})
_FOR_A_CONVERTER = _FOR_A_RUNTIME | {
    Preference.BROADCAST_PRODUCTS,
    Preference.QUANTIZERS,
    Preference.EXPORTED_CONTROL_FLOW,
    Preference.FUNCTIONAL_CONTROL_FLOW,
}

PROFILES = {
    profile.name: profile
    for profile in (
        TargetProfile(
            name="portable",
            reader="any reader",
            preferences={Preference.LOOP_COUNTERS},
            _readers=("onnx", "tflite", "tfjs"),
            _serves_any_reader=True,
            # TensorFlow.js runs an Einsum very slowly, and vendors' plugins do not accelerate it.
            avoided_ops={"Einsum"},
            # OpenCV ignores dilations without a word, and TFLite and older releases lack explicit padding.
            _avoided_attrs=frozenset({"dilations", "explicit_paddings"}),
        ),
        TargetProfile(
            name="tensorflow",
            reader="TensorFlow",
            preferences={Preference.CPU_KERNELS, Preference.FUSIBLE_LAYERS},
        ),
        TargetProfile(
            name="onnx",
            reader="tf2onnx",
            preferences=_FOR_A_CONVERTER
            | {Preference.EXPORTED_FRAMES, Preference.UNSHARED_BODIES, Preference.WEIGHTS_AS_LOOP_INPUTS},
            _readers=("onnx",),
            avoided_ops={"AddN", "Einsum"},
        ),
        TargetProfile(
            name="tflite",
            reader="the TFLite converter",
            preferences=_FOR_A_CONVERTER | {Preference.ERFC_GELU, Preference.PLAIN_PRODUCTS},
            _readers=("tflite",),
            avoided_ops={"AddN", "Einsum", "Log1p", "Expm1"},
            _avoided_attrs=frozenset({"explicit_paddings"}),
            _given_ops=frozenset({"Erfc"}),
        ),
        TargetProfile(
            name="tfjs",
            reader="TensorFlow.js",
            preferences=_FOR_A_RUNTIME,
            _readers=("tfjs",),
            avoided_ops={"Einsum", "_FusedConv2D", "_FusedMatMul"},
            _avoided_attrs=frozenset({"explicit_paddings"}),
        ),
        TargetProfile(
            name="opencv",
            reader="OpenCV",
            preferences=_FOR_A_RUNTIME | {Preference.PLAIN_PRODUCTS, Preference.FULL_CONSTANTS},
            _readers=("opencv",),
            avoided_ops={"Einsum"},
            _avoided_attrs=frozenset({"dilations", "explicit_paddings"}),
        ),
    )
}
