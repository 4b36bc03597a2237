"""For each rule of each built-in optimizer, a graph where it fires and a near miss where it must not.

There is one module for each folder of optimizers/, with a dict `CASES` from a rule's name to a `Case`.
tests/optimizers/test_every_rule.py runs them, and fails for a rule that has none.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    passes: str
    """The optimizers to run, with commas."""
    fires: str | Callable
    """A graph as `rewrite_cases.graph_of` reads it, with the outputs y and perhaps z. Or a function that returns a model."""
    miss: tuple[str, str] | str | Callable | dict
    """What keeps the rule from firing: (old, new) to replace in the text, another graph, or other options."""
    options: Mapping = field(default_factory=dict)
    """Keywords of `optimize`."""
