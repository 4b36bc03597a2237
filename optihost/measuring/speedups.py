"""How many times as fast one model is as another, by batch size. The size None stands for that of the inputs."""

from collections.abc import Mapping

from optihost.errors import OptihostError


def spelled(speedups: Mapping[int | None, float]) -> str:
    return ", ".join(
        f"{gain:.2f} times as fast{f' at a batch of {rows}' if rows else ''}" for rows, gain in speedups.items()
    )


def require_speedup(name: str, speedups: Mapping[int | None, float], least: float | None) -> None:
    """Raise OptihostError if the model of this name falls short at any size."""
    if least is not None and (short := {rows: gain for rows, gain in speedups.items() if not gain >= least}):
        raise OptihostError(f"{name} is {spelled(short)}, and --min-speedup asks for {least:g}")
