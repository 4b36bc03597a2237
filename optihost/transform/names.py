"""What each transform's name stands for: ordinary optimizers, and their options."""

import dataclasses
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optihost.errors import InputError, suggest
from optihost.pipeline import settings
from optihost.pipeline.plan import Catalog
from optihost.pipeline.runner import Step
from optihost.transform.grammar import Transform

# The first optimizer of each takes the transform's arguments as its options.
OPTIMIZERS: Mapping[str, tuple[str, ...]] = {
    "add_default_attributes": ("add_default_attributes",),
    "backport_concatv2": ("backport_concatv2",),
    "flatten_atrous_conv": ("flatten_atrous",),
    "float16_weights": ("float16_weights",),
    "fold_batch_norms": ("fold_affine",),
    # Not simplify_shapes, which writes ops that the old readers of these graphs lack.
    "fold_constants": ("prune", "remove_controls", "fold_constants"),
    "fold_old_batch_norms": ("fold_batch_norms", "fold_affine"),
    "fuse_pad_and_conv": ("fuse_pad_and_conv",),
    "fuse_resize_and_conv": ("fuse_resize_and_conv",),
    "fuse_resize_pad_and_conv": ("fuse_resize_pad_and_conv",),
    "inline_partitionedcall": ("inline_functions",),
    "insert_logging": ("insert_logging",),
    "int8_weights": ("int8_weights",),
    "merge_duplicate_nodes": ("merge_duplicates",),
    "obfuscate_names": ("obfuscate_names",),
    "quantize_weights": ("quantize_weights",),
    "remove_attribute": ("remove_attribute",),
    "remove_control_dependencies": ("remove_control_dependencies",),
    "remove_device": ("clear_devices",),
    "remove_nodes": ("remove_nodes",),
    "rename_attribute": ("rename_attribute",),
    "rename_op": ("rename_op",),
    "round_weights": ("round_weights",),
    "set_device": ("set_device",),
    "sort_by_execution_order": (),  # every graph is written in that order
    "strip_unused_nodes": ("strip_unused_nodes", "prune"),
}

_EIGHT_BIT = (
    "For a smaller file use quantize_weights or int8_weights. "
    "For 8-bit arithmetic use --enable calibrate_ranges, or the TensorFlow Lite converter's post-training quantization."
)
_UNSUPPORTED = {
    "quantize_nodes": _EIGHT_BIT,
    "freeze_requantization_ranges": f"It only tunes the result of quantize_nodes. {_EIGHT_BIT}",
    "sparsify_gather": "To shrink the tables that Gather reads, use int8_weights or float16_weights.",
    "backport_tensor_array_v3": "Export the model with the version of TensorFlow that will run it.",
    "rename_node": "To rename an input or an output, use optihost optimize --rename OLD=NEW.",
}

CHECKED_AT_THE_END = frozenset({"remove_attribute", "rename_attribute", "rename_op"})
"""These often come in a row, where one repairs what another leaves invalid."""

Warn = Callable[[str], None]


@dataclass(frozen=True)
class _Common:
    ignore_errors: bool = False


@dataclass(frozen=True)
class _Folding:
    clear_output_shapes: bool = True
    max_constant_size_in_bytes: int | None = None
    exclude_op: tuple[str, ...] = ()
    exclude_node: tuple[str, ...] = ()


def stages(transforms: Sequence[Transform], catalog: Catalog, warn: Warn) -> list[list[Step]]:
    """The steps of each transform. This checks every name and argument, and needs no graph."""
    last_checked = next((transform for transform in reversed(transforms) if transform.name in CHECKED_AT_THE_END), None)
    found = []
    for transform in transforms:
        if transform.name not in OPTIMIZERS and transform.name not in _UNSUPPORTED:
            hint = suggest(transform.name, OPTIMIZERS) or f" There are: {', '.join(OPTIMIZERS)}."
            raise transform.error(f"there is no transform {transform.name[:100]!r}.{hint}")
        arguments, keep_going = dict(transform.arguments), False
        try:
            common = {"ignore_errors": arguments.pop("ignore_errors", ["false"])}
            keep_going = _options(transform.name, _Common, common, warn).ignore_errors
            if transform.name in CHECKED_AT_THE_END:
                arguments["check"] = [str(transform is last_checked or keep_going)]
            steps = _steps(transform.name, arguments, catalog, warn)
        except InputError as error:
            if not keep_going:
                raise transform.error(str(error)) from None
            warn(f"{transform.name} was skipped: {error}")
        else:
            found.append([dataclasses.replace(each, keep_going=keep_going) for each in steps])
    return found


def step(catalog: Catalog, name: str, /, **options: Any) -> Step:
    plugin = catalog[name]
    return Step(plugin, plugin.configure(options))


def _steps(name: str, arguments: dict[str, list[str]], catalog: Catalog, warn: Warn) -> list[Step]:
    if name in _UNSUPPORTED:
        raise InputError(f"{name} is not supported. {_UNSUPPORTED[name]}")
    if name == "fold_constants":
        return _folding(_options(name, _Folding, arguments, warn), catalog)
    plugins = [catalog[each] for each in OPTIMIZERS[name]]
    options = _options(name, plugins[0].loaded.description.options if plugins else None, arguments, warn)
    return [Step(plugin, options) if plugin is plugins[0] else step(catalog, plugin.name) for plugin in plugins]


def _folding(given: _Folding, catalog: Catalog) -> list[Step]:
    options: dict[str, Any] = {}
    if given.max_constant_size_in_bytes is not None:
        options["max_growth"] = given.max_constant_size_in_bytes
    if given.exclude_op or given.exclude_node:
        options["exclude"] = (*given.exclude_op, *given.exclude_node)
    steps = [
        step(catalog, name, **(options if name == "fold_constants" else {})) for name in OPTIMIZERS["fold_constants"]
    ]
    if given.clear_output_shapes:
        steps.insert(0, step(catalog, "remove_attribute", attribute_name="_output_shapes"))
    return steps


def _options(name: str, kind: type | None, arguments: Mapping[str, list[str]], warn: Warn) -> Any:
    hints = typing.get_type_hints(kind) if kind else {}
    given: dict[str, Any] = {}
    for key, values in arguments.items():
        if key not in hints:
            # The old tool passed over these in silence, so scripts that have them must still run.
            warn(f"{name} has no argument {key!r}, so that is ignored.{suggest(key, [*hints, 'ignore_errors'])}")
        elif typing.get_origin(hints[key]) is tuple:
            given[key] = values
        elif len(values) > 1:
            raise InputError(f"{name} takes one {key}, not {len(values)}")
        else:
            given[key] = values[0]
    return settings.build(name, kind, given)
