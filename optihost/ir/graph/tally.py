"""What has become of one of a plugin's rules where it did not fire. None of this is kept for a built-in."""

from dataclasses import dataclass, field

Place = tuple[str, str]
"""A function, or "" at the top level, and a node."""


@dataclass
class Tally:
    declined: dict[str, dict[Place, None]] = field(default_factory=dict)
    """For each reason, the places that matched and stayed as they were."""
    stopped: set[Place] = field(default_factory=set)
    """Where it kept firing on its own result."""
    has_acted: bool = False
    """Whether it has fired, or its function has made an edit of its own."""
    nearest_miss: str | None = None
    nearness: tuple[int, ...] = ()
    """How far that match had come."""
    hints: list[str] = field(default_factory=list)
    absent_ops: frozenset[str] = frozenset()
    """The ops that its pattern may start with, if it has never met one."""

    def decline(self, reason: str, place: Place) -> None:
        self.declined.setdefault(reason, {})[place] = None
