"""Rewrite rules that read like the identities they state.

A pattern describes a small subgraph, and a rule pairs it with a function that builds the replacement. The node at which
a pattern matches is its root. The other nodes that its ops match are removed when the root is replaced, so they must be
pure and have no user outside the match.

The operators `+ - * / // % ** @`, `< <= > >=`, `& ~`, `-a` and `abs(a)` match the ops that TensorFlow writes for them.
`a < b` also matches `b > a`. `@` matches only a product in which neither operand is transposed, also as an Einsum such
as `abk,kn->abn`. A number or a list in a pattern is a `literal`.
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
