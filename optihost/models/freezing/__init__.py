"""Freezing: the variables that no kept signature writes become constants, and all that only training needs goes."""

from optihost.models.freezing.freezer import Leftovers
from optihost.models.freezing.handles import VARIABLE_OPS
from optihost.models.freezing.rounds import freeze

__all__ = ["VARIABLE_OPS", "Leftovers", "freeze"]
