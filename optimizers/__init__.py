"""The built-in optimizers, one to a module, grouped by subject. They are found like anyone's plugins."""

import importlib
from types import ModuleType

import optihost

from .schedule import SCHEDULE


@optihost.hookimpl
def optihost_plugins() -> list[ModuleType]:
    names = [*(name for names in SCHEDULE.values() for name in names), "alternatives"]
    return [importlib.import_module(f"{__name__}.{name}") for name in names]
