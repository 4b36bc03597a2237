"""The alternatives that plugins offer, and what each makes of a run's options."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from optihost.api import Result
from optihost.hooks import Alternative, Role
from optihost.pipeline import plugins, settings
from optihost.pipeline.item import Item
from optihost.pipeline.options import Options


def offered(start: Result, allows_lossy: bool) -> list[Alternative]:
    """What the built-ins and the run's plugins suggest for a model as `start` has it, most promising first."""
    task, part = start._task, start._model.parts[0]
    plan = task.plan
    item = Item(part.graph, part.interface, task.pipeline, plan.profile)
    item.has_samples = bool(task.checks.verify_inputs)
    found: dict[str, Alternative] = {}
    for plugin in dict.fromkeys([*plugins.builtins(optimizers_only=False), *plan.plugins, *plan.given]):
        for each in plugin.alternatives(part.graph, item, start.report):
            found.setdefault(each.name, each)
    usable = (each for each in found.values() if allows_lossy or not each.lossy)
    return sorted(usable, key=lambda each: each.order)


def contradicts(alternative: Alternative, given: dict[str, Any]) -> bool:
    """Whether it would undo something that the user has asked for."""
    asked = Options._of(given)
    theirs, ours = settings.by_optimizer(asked.settings), settings.by_optimizer(alternative.settings)
    return bool(
        _normalized(alternative.enable) & _normalized(asked.disable)
        or _normalized(alternative.disable) & _normalized([*asked.enable, *(asked.passes or ())])
        or any(given.get(key, value) != value for key, value in alternative.options.items())
        or any(values.keys() & theirs.get(name, {}).keys() for name, values in ours.items())
    )


def quantizes(enabled: Iterable[str]) -> bool:
    """Whether one of these optimizers chooses its layers by the samples and the tolerance."""
    return bool(_normalized(enabled) & _normalized(plugins.with_role(Role.QUANTIZES)))


def without(options: Options, names: Iterable[str]) -> Options:
    """The options with these optimizers no longer enabled."""
    unwanted = _normalized(names)
    return dataclasses.replace(options, enable=[name for name in options.enable if not _normalized([name]) & unwanted])


def applied(options: Options, alternative: Alternative) -> Options:
    merged = settings.by_optimizer(options.settings)
    for name, values in settings.by_optimizer(alternative.settings).items():
        for key, value in values.items():
            earlier = merged.setdefault(name, {}).get(key)
            is_list = isinstance(earlier, list | tuple) and isinstance(value, list | tuple)
            merged[name][key] = list(dict.fromkeys([*earlier, *value])) if is_list else value  # type: ignore[misc]
    return dataclasses.replace(
        options,
        enable=[
            name for name in dict.fromkeys([*options.enable, *alternative.enable]) if name not in alternative.disable
        ],
        disable=[
            name for name in dict.fromkeys([*options.disable, *alternative.disable]) if name not in alternative.enable
        ],
        settings=merged,
        **alternative.options,
    )


def _normalized(names: Iterable[str]) -> set[str]:
    return {name.replace("-", "_") for name in names}
