"""The built-in optimizers, one to a module, grouped by subject. They are found like anyone's plugins."""

import importlib
from types import ModuleType

import optihost

from .schedule import OCCASIONAL, SCHEDULE


@optihost.hookimpl
def optihost_plugins(only_default: bool) -> list[ModuleType]:
    names = [*(name for names in SCHEDULE.values() for name in names), "alternatives"]
    return [
        importlib.import_module(f"{__name__}.{name}") for name in names if not (only_default and name in OCCASIONAL)
    ]
