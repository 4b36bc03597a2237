"""The one description of each built-in optimizer: when it runs, and why there.

A line gives the phase, the place in it, the module, and any other fields of `Optimizer`. A run imports a module only when
it calls that optimizer. The places are released, because plugins put themselves between them: do not renumber them.
"""

from functools import partial
from typing import Any

from optihost import Optimizer, Phase, Role, Trait


def _describe(phase: Phase, order: int, module: str, **fields: Any) -> Optimizer:
    # An optimizer that runs only when it is named may write what the user has asked for, whatever the target.
    fields["within_profile"] = fields.get("default", True)
    return Optimizer(phase=phase, order=order, module=f"{__package__}.{module}", **fields)


prepare, simplify, rewrite, lower, finish = (partial(_describe, phase) for phase in Phase)

SCHEDULE = [
    # The cut comes first, so that nothing else spends time on what lies beyond it.
    prepare(2, "edits.strip_unused_nodes", default=False),
    # The editor does not touch what reads a reference, so false references go before anything is simplified.
    prepare(
        4,
        "control_flow.repair_frozen_references",
        wakes_on=[
            *("RefSwitch", "RefMerge", "RefEnter", "RefExit", "RefNextIteration", "RefIdentity"),
            *("Assign", "AssignAdd", "AssignSub"),
        ],
    ),
    # Nodes on different devices cannot merge, so the devices go before anything is simplified.
    prepare(10, "cleanup.clear_devices", default=False),
    # Bypassing a node moves its control edges, so those are removed after it.
    prepare(20, "edits.remove_nodes", default=False, roles=[Role.MAY_LOSE_CHECKS]),
    prepare(22, "edits.remove_control_dependencies", default=False, roles=[Role.MAY_LOSE_CHECKS]),
    # The updates that lead to the moving statistics are about to be pruned, and a dropout's scale to be folded.
    prepare(25, "training.remove_training", default=False, roles=[Role.READS_UPDATES]),
    # No other optimizer looks into what XLA compiles.
    prepare(28, "targets.remove_xla_marks", targets=["tensorflow", "onnx", "tflite", "tfjs", "opencv"]),
    # The order of the gates shows only until the weights are folded.
    prepare(
        29,
        "recurrent.replace_cudnn",
        targets=["tensorflow", "onnx", "tflite"],
        wakes_on=["CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"],
    ),
    # A function that has another implementation is neither inlined nor trimmed.
    prepare(
        30,
        "recurrent.choose_implementations",
        targets=["tensorflow", "onnx", "tflite"],
        wakes_on=["functions"],
        roles=["implementation_selector"],
    ),
    # A weight that is cast to a half type keeps all of its digits if that cast goes before it can be folded.
    prepare(32, "precision.full_precision", targets=["tflite"]),
    # The compiled cleanups are the cheapest passes, and every node that they remove is one that the others skip.
    simplify(10, "cleanup.prune", roles=[Role.PRUNES, Role.DECIDES_BRANCHES, "disable_model_pruning"]),
    simplify(12, "cleanup.strip_debug", default=False, roles=[Role.REMOVES_CHECKS, "debug_stripper"]),
    # An Identity can go once its control edges have, and duplicates show once the Identities are gone.
    simplify(15, "cleanup.remove_controls", roles=[Role.DECIDES_BRANCHES, "dependency_optimization"]),
    simplify(
        20,
        "cleanup.remove_identities",
        roles=[Role.DECIDES_BRANCHES, "disable_model_pruning", "dependency_optimization"],
    ),
    simplify(30, "cleanup.merge_duplicates", roles=["common_subgraph_elimination"]),
    # A simplified predicate may decide a branch, and the branch that is taken becomes a call to inline.
    simplify(
        35,
        "algebra.simplify_logic",
        wakes_on=["Equal", "NotEqual", "Greater", "LogicalAnd", "LogicalOr", "LogicalNot", Trait.SELECT],
        roles=[Role.DECIDES_BRANCHES, "arithmetic_optimization"],
    ),
    simplify(
        40,
        "control_flow.fold_branches",
        wakes_on=[Trait.SWITCH, Trait.CONDITIONAL],
        roles=[Role.DECIDES_BRANCHES, "loop_optimization"],
    ),
    simplify(
        42,
        "functions.inline_functions",
        wakes_on=["functions"],
        roles=[Role.INLINES, Role.DECIDES_BRANCHES, "function_optimization"],
    ),
    # A layer's shapes show once the calls around it are inlined.
    simplify(
        43,
        "recurrent.prepare_fused_lstms",
        targets=["tflite"],
        default=False,
        disables=["choose_implementations"],
        roles=[Role.KEEPS_STATE],
    ),
    # Only the functions and loops that inlining leaves are worth trimming.
    simplify(
        44, "functions.trim_functions", wakes_on=["functions"], roles=[Role.DECIDES_BRANCHES, "function_optimization"]
    ),
    simplify(46, "control_flow.simplify_loops", wakes_on=["LoopCond", Trait.WHILE], roles=["loop_optimization"]),
    # Known sizes become constants, and the identities below match only constants that are already folded.
    simplify(49, "constants.simplify_shapes", roles=["shape_optimization"]),
    simplify(50, "constants.fold_constants", roles=[Role.DECIDES_BRANCHES, "constant_folding"]),
    simplify(60, "algebra.simplify_arithmetic", roles=["arithmetic_optimization"]),
    # It needs folded axes and inlined calls, and simplify_transposes merges its transposes with the model's own.
    simplify(61, "layout.convert_layout", targets=["tensorflow"], roles=["layout_optimizer"]),
    simplify(62, "algebra.simplify_casts", wakes_on=["Cast", "Bitcast"], roles=["arithmetic_optimization"]),
    # Transposes are moved before concats and slices are simplified, because they stand between such pairs.
    simplify(63, "layout.simplify_transposes", wakes_on=[Trait.TRANSPOSE], roles=["arithmetic_optimization"]),
    simplify(64, "layout.simplify_concats", wakes_on=[Trait.CONCAT, "Pack"], roles=["arithmetic_optimization"]),
    simplify(65, "layout.simplify_slices", roles=["arithmetic_optimization"]),
    # A grouped convolution is depthwise before it is dilated, since the depthwise kernel does not dilate.
    simplify(66, "linear.use_depthwise", targets=["tensorflow"], wakes_on=["Conv2D"]),
    # What is left of a feature column has its shapes simplified in the next round, before chains are compared.
    simplify(
        67,
        "batching.simplify_features",
        targets=["tensorflow"],
        wakes_on=[
            *(Trait.SELECT, "Minimum", "UpperBound"),
            *("SparseFillEmptyRows", "SparseReshape", "SparseToDense"),
        ],
    ),
    # The exact identities have had the first choice.
    simplify(68, "algebra.fast_math", fast_math=True, roles=["arithmetic_optimization"]),
    simplify(69, "training.remove_idle_dropout", fast_math=True),
    # A convolution must stand bare before anything is folded into it. These touch the weights, so they come last.
    simplify(
        70,
        "linear.flatten_atrous",
        targets=["tensorflow", "onnx", "tflite", "tfjs"],
        wakes_on=["BatchToSpaceND"],
        roles=["remapping"],
    ),
    simplify(72, "linear.absorb_padding", wakes_on=[Trait.CONVOLUTION], roles=["remapping"]),
    # A whole batch norm is recognised before its multiply and its add can be taken one by one.
    simplify(74, "linear.fold_batch_norms", roles=["remapping"]),
    simplify(76, "linear.fold_affine", roles=["constant_folding"]),
    # Only what folding leaves of a layer has to move.
    simplify(78, "linear.sink_reshapes"),
    # Each layer norm gets its short formula first, which a slice can then pass op by op.
    lower(4, "linear.shorten_norms", targets=["tensorflow"]),
    # A slice can pass only plain ops, so it moves before any are fused.
    lower(5, "layout.push_slices", targets=["tensorflow"]),
    # These read plain ops too. A product is split once the repeats have come as far as its concat.
    lower(6, "algebra.simplify_spectra", targets=["tensorflow"], wakes_on=["Sqrt", "ComplexAbs", "RFFT"]),
    lower(6, "layout.delay_repeats", targets=["tensorflow"], wakes_on=["Tile", "BroadcastTo"]),
    lower(6, "linear.resize_first", targets=["tensorflow"], wakes_on=["ResizeBilinear"]),
    lower(7, "linear.split_products", targets=["tensorflow"], wakes_on=["Tile", "BroadcastTo"]),
    # The converters' own lowerings look into functions and at tensor lists, so the old forms go first.
    lower(8, "control_flow.raise_control_flow", wakes_on=[Trait.MERGE]),
    # A fused op may hold a GELU, which each converter then wants in its own spelling.
    lower(10, "targets.unfuse_ops", targets=["onnx", "tflite", "tfjs", "opencv"]),
    # The frames of a spectrogram are counted with ops that a converter may get wrong.
    lower(
        15,
        "targets.lower_spectra",
        targets=["onnx", "tflite"],
        wakes_on=["Real", "Imag", "ComplexAbs", "IRFFT", "AudioSpectrogram", "Mfcc"],
    ),
    lower(20, "targets.lower_for_onnx", targets=["onnx"], disables=["merge_functions"]),
    lower(20, "targets.lower_for_tflite", targets=["tflite"], disables=["merge_functions"]),
    lower(20, "targets.lower_for_tfjs", targets=["tfjs"]),
    lower(20, "targets.lower_for_opencv", targets=["opencv"]),
    # Wide codes leave their concat, and parsed features become dense together, before chains are compared.
    lower(25, "batching.look_up_codes", targets=["tensorflow"], wakes_on=["OneHot", "DenseBincount", "RaggedBincount"]),
    lower(26, "batching.batch_parsed", targets=["tensorflow"], wakes_on=["ParseExample", "ParseExampleV2"]),
    # A whole LSTM is recognised before its products are taken out of the loop, and both before ops are fused.
    lower(30, "recurrent.fuse_lstms", targets=["tensorflow"], wakes_on=["LoopCond", Trait.WHILE]),
    lower(32, "recurrent.streamline_loops", targets=["tensorflow"], wakes_on=["LoopCond", Trait.WHILE]),
    lower(33, "recurrent.hoist_invariants", targets=["tensorflow"], wakes_on=[Trait.WHILE]),
    # Small products are batched before they are fused with their biases.
    lower(34, "batching.batch_chains", targets=["tensorflow"]),
    # Batch norms have been folded in float32 by now, and no op has been fused into one that lacks a half kernel.
    lower(35, "precision.mixed_precision", default=False, tolerance=0.05),
    # Strides and weight layouts are settled while the ops are plain, since no rule looks into a fused op.
    lower(40, "linear.hoist_strides", targets=["tensorflow"], wakes_on=["Conv2D"]),
    lower(50, "linear.tune_products", targets=["tensorflow"], roles=["remapping"]),
    lower(60, "linear.fuse_activations", targets=["tensorflow"], roles=["remapping"]),
    # Functions are compared once their bodies no longer change.
    lower(900, "functions.merge_functions", wakes_on=["functions"], roles=["function_optimization"]),
    # A layer is quantized with all that has been folded into it, and before any float kernel is named for it.
    finish(780, "targets.int8_arithmetic", default=False, tolerance=0.05, roles=[Role.QUANTIZES]),
    # No other optimizer knows these kernels, so they are named when the graph is final, while weights are constants.
    finish(790, "targets.use_onednn", default=False),
    # The longest chain is tried before its parts.
    finish(800, "edits.fuse_resize_pad_and_conv", default=False),
    finish(802, "edits.fuse_resize_and_conv", default=False),
    finish(804, "edits.fuse_pad_and_conv", default=False),
    # Folding would write the BiasAdd again.
    finish(840, "linear.keep_groups_unfused", targets=["portable", "tensorflow"], wakes_on=["Conv2D"]),
    # The mark would keep every other optimizer away from the Reshape.
    finish(845, "linear.keep_reshapes_apart", targets=["portable", "tensorflow"], wakes_on=["Reshape"]),
    # A slice is added once no pass would move it back into the weights.
    finish(850, "linear.stagger_weights", targets=["tensorflow"]),
    # Activations are measured while the weights are still exact.
    finish(880, "weights.calibrate_ranges", default=False, tolerance=0.25, roles=[Role.CALIBRATES]),
    # Weights lose digits only after all folding, which would otherwise widen them again.
    finish(890, "weights.round_weights", default=False, tolerance=0.25, roles=[Role.IDEMPOTENT]),
    # No later pass may store a constant short again.
    finish(895, "targets.expand_constants", targets=["portable", "opencv"]),
    # These must see the graph as the other optimizers leave it.
    finish(
        900,
        "targets.check_target",
        targets=["onnx", "tflite", "tfjs", "opencv", "tensorflow"],
        roles=[Role.CHECKS_TARGET],
    ),
    finish(900, "training.check_training"),
    finish(900, "targets.grappler", default=False),
    # The narrowest storage chooses first, and float16 takes the weights that are left.
    finish(900, "weights.int8_weights", default=False, tolerance=0.25, roles=[Role.IDEMPOTENT]),
    finish(910, "weights.quantize_weights", default=False, tolerance=0.25, roles=[Role.IDEMPOTENT]),
    finish(920, "weights.float16_weights", default=False, tolerance=0.01, roles=[Role.IDEMPOTENT]),
    # What XLA compiles is closed to the other optimizers, so all that compute something have run.
    finish(940, "targets.compile_xla", default=False, disables=["fuse_lstms", "streamline_loops", "remove_xla_marks"]),
    # From here on the graph is only respelled. New nodes come first, so that the later edits reach them too.
    finish(950, "edits.insert_logging", default=False),
    finish(960, "edits.backport_concatv2", default=False),
    # Defaults are known only for an op's own name, and the user's edits of attributes must not be undone by them.
    finish(970, "edits.add_default_attributes", default=False),
    finish(972, "edits.rename_op", default=False, checks_nodes=True),
    finish(974, "edits.rename_attribute", default=False, checks_nodes=True),
    finish(976, "edits.remove_attribute", default=False, checks_nodes=True),
    finish(978, "edits.strip_default_attributes", default=False),
    finish(980, "edits.set_device", default=False, roles=[Role.IDEMPOTENT]),
    # Every message before this one can still name a node as the user knows it.
    finish(990, "edits.obfuscate_names", default=False),
]
