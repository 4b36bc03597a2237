"""The built-in optimizers, one to a module, grouped by subject. They are found like anyone's plugins."""

import importlib
from typing import Any

import optihost

from .on_demand import TRIGGERS, OnDemand
from .schedule import SCHEDULE, runs_by_default


@optihost.hookimpl
def optihost_plugins(only_default: bool, target: str) -> list[Any]:
    names = [name for names in SCHEDULE.values() for name in names]
    if not only_default:
        return [importlib.import_module(f"{__name__}.{name}") for name in (*names, "alternatives")]
    return [
        OnDemand(name) if name in TRIGGERS else importlib.import_module(f"{__name__}.{name}")
        for name in names
        if runs_by_default(name, target)
    ]
