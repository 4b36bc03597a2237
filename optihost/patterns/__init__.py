"""Rewrite rules that read like the identities they state.

@rule(var.a + -var.b)
def add_negation(a: Value, b: Value) -> Value:
    return a - b
"""

from optihost.patterns.compounds import element, product_of, sum_of
from optihost.patterns.matching import Match
from optihost.patterns.rules import Rule, decline, rule
from optihost.patterns.sweep import rules
from optihost.patterns.syntax import Pattern, attr, const, literal, near, op, rest, scalar, var, variable

__all__ = [
    "Match",
    "Pattern",
    "Rule",
    "attr",
    "const",
    "decline",
    "element",
    "literal",
    "near",
    "op",
    "product_of",
    "rest",
    "rule",
    "rules",
    "scalar",
    "sum_of",
    "var",
    "variable",
]
