"""When each built-in optimizer runs, and why there.

Within a phase, a lower number goes first. The numbers are released, because plugins place themselves between them: add
to the list, and do not renumber it. A name is that of a module, with its folder.
"""

from collections.abc import Callable
from typing import Any

from optihost import Optimizer, Phase

SCHEDULE: dict[Phase, dict[str, int]] = {
    Phase.PREPARE: {
        # The cut comes first, so that nothing else spends time on what lies beyond it.
        "edits.strip_unused_nodes": 2,
        # The editor does not touch what reads a reference, so false references go before anything is simplified.
        "control_flow.repair_frozen_references": 4,
        # Nodes on different devices cannot merge, so the devices go before anything is simplified.
        "cleanup.clear_devices": 10,
        # Bypassing a node moves its control edges, so those are removed after it.
        "edits.remove_nodes": 20,
        "edits.remove_control_dependencies": 22,
        # The updates that lead to the moving statistics are about to be pruned, and a dropout's scale to be folded.
        "training.remove_training": 25,
        # No other optimizer looks into what XLA compiles.
        "targets.remove_xla_marks": 28,
        # A function that has another implementation is neither inlined nor trimmed.
        "recurrent.choose_implementations": 30,
        # A weight that is cast to a half type keeps all of its digits if that cast goes before it can be folded.
        "precision.full_precision": 32,
    },
    Phase.SIMPLIFY: {
        # The compiled cleanups are the cheapest passes, and every node that they remove is one that the others skip.
        "cleanup.prune": 10,
        "cleanup.strip_debug": 12,
        # An Identity can go once its control edges have, and duplicates show once the Identities are gone.
        "cleanup.remove_controls": 15,
        "cleanup.remove_identities": 20,
        "cleanup.merge_duplicates": 30,
        # A simplified predicate may decide a branch, and the branch that is taken becomes a call to inline.
        "algebra.simplify_logic": 35,
        "control_flow.fold_branches": 40,
        "functions.inline_functions": 42,
        # A layer's shapes show once the calls around it are inlined.
        "targets.prepare_fused_lstms": 43,
        # Only the functions and loops that inlining leaves are worth trimming.
        "functions.trim_functions": 44,
        "control_flow.simplify_loops": 46,
        # Known sizes become constants, and the identities below match only constants that are already folded.
        "constants.simplify_shapes": 49,
        "constants.fold_constants": 50,
        "algebra.simplify_arithmetic": 60,
        # It needs folded axes and inlined calls, and simplify_transposes merges its transposes with the model's own.
        "layout.convert_layout": 61,
        "algebra.simplify_casts": 62,
        # Transposes are moved before concats and slices are simplified, because they stand between such pairs.
        "layout.simplify_transposes": 63,
        "layout.simplify_concats": 64,
        "layout.simplify_slices": 65,
        # A grouped convolution is depthwise before it is dilated, since the depthwise kernel does not dilate.
        "linear.use_depthwise": 66,
        # What is left of a feature column has its shapes simplified in the next round, before chains are compared.
        "batching.simplify_features": 67,
        # The exact identities have had the first choice.
        "algebra.fast_math": 68,
        "training.remove_idle_dropout": 69,
        # A convolution must stand bare before anything is folded into it. These touch the weights, so they come last.
        "linear.flatten_atrous": 70,
        "linear.absorb_padding": 72,
        # A whole batch norm is recognised before its multiply and its add can be taken one by one.
        "linear.fold_batch_norms": 74,
        "linear.fold_affine": 76,
        # Only what folding leaves of a layer has to move.
        "linear.sink_reshapes": 78,
    },
    Phase.LOWER: {
        # Each layer norm gets its short formula first, which a slice can then pass op by op.
        "linear.shorten_norms": 4,
        # A slice can pass only plain ops, so it moves before any are fused.
        "layout.push_slices": 5,
        # These read plain ops too. A product is split once the repeats have come as far as its concat.
        "algebra.simplify_spectra": 6,
        "layout.delay_repeats": 6,
        "linear.resize_first": 6,
        "linear.split_products": 7,
        # The converters' own lowerings look into functions and at tensor lists, so the old forms go first.
        "control_flow.raise_control_flow": 8,
        # A fused op may hold a GELU, which each converter then wants in its own spelling.
        "targets.unfuse_ops": 10,
        "targets.lower_for_onnx": 20,
        "targets.lower_for_tflite": 20,
        "targets.lower_for_tfjs": 20,
        "targets.lower_for_opencv": 20,
        # A whole LSTM is recognised before its products are taken out of the loop, and both before ops are fused.
        "recurrent.fuse_lstms": 30,
        "recurrent.streamline_loops": 32,
        "recurrent.hoist_invariants": 33,
        # Small products are batched before they are fused with their biases.
        "batching.batch_chains": 34,
        # Batch norms have been folded in float32 by now, and no op has been fused into one that lacks a half kernel.
        "precision.mixed_precision": 35,
        # Strides and weight layouts are settled while the ops are plain, since no rule looks into a fused op.
        "linear.hoist_strides": 40,
        "linear.tune_products": 50,
        "linear.fuse_activations": 60,
        # Functions are compared once their bodies no longer change.
        "functions.merge_functions": 900,
    },
    Phase.FINISH: {
        # No other optimizer knows these kernels, so they are named when the graph is final, while weights are constants.
        "targets.use_onednn": 790,
        # The longest chain is tried before its parts.
        "edits.fuse_resize_pad_and_conv": 800,
        "edits.fuse_resize_and_conv": 802,
        "edits.fuse_pad_and_conv": 804,
        # Folding would write the BiasAdd again.
        "linear.keep_groups_unfused": 840,
        # A slice is added once no pass would move it back into the weights.
        "linear.stagger_weights": 850,
        # Activations are measured while the weights are still exact.
        "weights.calibrate_ranges": 880,
        # Weights lose digits only after all folding, which would otherwise widen them again.
        "weights.round_weights": 890,
        # No later pass may store a constant short again.
        "targets.expand_constants": 895,
        # These must see the graph as the other optimizers leave it.
        "targets.check_target": 900,
        "training.check_training": 900,
        "targets.grappler": 900,
        # The narrowest storage chooses first, and float16 takes the weights that are left.
        "weights.int8_weights": 900,
        "weights.quantize_weights": 910,
        "weights.float16_weights": 920,
        # What XLA compiles is closed to the other optimizers, so all that compute something have run.
        "targets.compile_xla": 940,
        # From here on the graph is only respelled. New nodes come first, so that the later edits reach them too.
        "edits.insert_logging": 950,
        "edits.backport_concatv2": 960,
        # Defaults are known only for an op's own name, and the user's edits of attributes must not be undone by them.
        "edits.add_default_attributes": 970,
        "edits.rename_op": 972,
        "edits.rename_attribute": 974,
        "edits.remove_attribute": 976,
        "edits.strip_default_attributes": 978,
        "edits.set_device": 980,
        # Every message before this one can still name a node as the user knows it.
        "edits.obfuscate_names": 990,
    },
}

_ON_REQUEST = """add_default_attributes backport_concatv2 calibrate_ranges clear_devices compile_xla fast_math
    float16_weights fuse_pad_and_conv fuse_resize_and_conv fuse_resize_pad_and_conv grappler insert_logging int8_weights
    mixed_precision obfuscate_names quantize_weights remove_attribute remove_control_dependencies remove_idle_dropout
    remove_nodes remove_training rename_attribute rename_op round_weights set_device strip_debug
    strip_default_attributes strip_unused_nodes use_onednn prepare_fused_lstms"""
_FOR_TARGET = {
    "portable": "expand_constants keep_groups_unfused",
    "tensorflow": """batch_chains check_target choose_implementations convert_layout flatten_atrous fuse_activations
        fuse_lstms hoist_invariants hoist_strides push_slices shorten_norms simplify_features stagger_weights
        streamline_loops tune_products delay_repeats remove_xla_marks resize_first simplify_spectra split_products
        keep_groups_unfused use_depthwise""",
    "onnx": "check_target choose_implementations flatten_atrous lower_for_onnx unfuse_ops",
    "tflite": "check_target choose_implementations flatten_atrous full_precision lower_for_tflite unfuse_ops",
    "tfjs": "check_target flatten_atrous lower_for_tfjs unfuse_ops",
    "opencv": "check_target expand_constants lower_for_opencv unfuse_ops",
}
_OCCASIONAL = {name for names in (_ON_REQUEST, *_FOR_TARGET.values()) for name in names.split()}


def runs_by_default(name: str, target: str) -> bool:
    """What an optimizer's description says, for a run to know without importing it. A test holds the two together."""
    name = name.rpartition(".")[2]
    return name not in _OCCASIONAL or name in _FOR_TARGET[target].split()


def scheduled(module: str, **description: Any) -> Callable[[], Optimizer]:
    """The `optihost_describe` hook for a built-in optimizer's module. The keywords are other fields of `Optimizer`."""
    name = ".".join(module.split(".")[-2:])
    [(phase, order)] = [(phase, orders[name]) for phase, orders in SCHEDULE.items() if name in orders]
    # An optimizer that runs only when it is named may write what the user has asked for, whatever the target.
    within_profile = description.get("default", True)
    return lambda: Optimizer(phase=phase, order=order, within_profile=within_profile, **description)
