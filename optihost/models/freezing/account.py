"""What freezing did with each variable, for the summary."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from optihost.models.freezing.handles import Variable
from optihost.models.wording import counted, listed


@dataclass
class Account:
    frozen: dict[Variable, int] = field(default_factory=dict)
    """The number of elements of each."""
    dropped: list[Variable] = field(default_factory=list)
    state: dict[Variable, str] = field(default_factory=dict)
    """The variables that stay, and why."""
    tables: list[str] = field(default_factory=list)
    lost_methods: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        lines = []
        if self.frozen:
            parameters = counted(sum(self.frozen.values()), "parameter")
            lines.append(f"Froze {counted(len(self.frozen), 'variable')} of {parameters}.")
        if self.dropped:
            lines.append(f"Dropped state that no output depends on: {listed(names(self.dropped))}")
        for reason in dict.fromkeys(self.state.values()):
            kept = names(variable for variable, why in self.state.items() if why == reason)
            lines.append(f"Kept as state, because {reason}: {listed(kept, 40)}")
        if self.tables:
            lines.append(f"Kept as lookup tables: {listed(self.tables, 40)}")
        if self.lost_methods:
            lost = listed(self.lost_methods)
            lines.append(f"No signature uses these functions, and they need frozen variables, so they are gone: {lost}")
        return lines


def names(variables: Iterable[Variable]) -> list[str]:
    return sorted(name for _, name in variables)
