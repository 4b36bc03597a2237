"""What tuning tried and chose, and the settings file that repeats the choice."""

import os
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tomli_w

from optihost.errors import InputError
from optihost.io.formats import files
from optihost.pipeline.options import SETTINGS_VERSION, Options, Pipeline, Selection, Source, Type, declarations


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One candidate: the best so far, with one alternative added."""

    name: str
    """The name of the alternative."""
    status: Literal["kept", "slower", "no clear gain", "no change", "differs", "loses too much", "failed", "not tried"]
    """How it fared. If it failed, `detail` has the reason."""
    detail: str = ""
    gain: float | None = None
    """How many times as fast it was as the best before it."""
    seconds: float | None = None
    """The time of a request. Like `first_answer_seconds` and `peak_bytes`, it is None if it was not measured."""
    first_answer_seconds: float | None = None
    peak_bytes: int | None = None
    score: float | None = None
    """What the user's metric gave it."""

    def _row(self, is_scored: bool) -> dict[str, Any]:
        return {
            "candidate": self.name,
            "result": ": ".join(filter(None, (self.status, self.detail))),
            **({"metric": self.score} if is_scored else {}),
            "gain": self.gain and round(self.gain, 2),
            "request (ms)": self.seconds and self.seconds * 1e3,
            "first answer (s)": self.first_answer_seconds and round(self.first_answer_seconds, 2),
            "peak (MB)": self.peak_bytes and round(self.peak_bytes / 1e6),
        }


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What `tune` tried and what it chose."""

    attempts: list[Attempt]
    """An `Attempt` for the original, and then one for each candidate."""
    gain: float
    """How many times as fast the result is as the original."""
    needs: list[str]
    """What must be true of a machine for the result to run there."""
    options: dict[str, Any]
    """The keywords for which `optimize` gives the result."""

    def save_settings(self, path: str | os.PathLike[str]) -> None:
        """Write `options` as a settings file for `optihost optimize --config`."""
        table = {"version": SETTINGS_VERSION} | _plain(self.options)
        folder = Path(path).absolute().parent
        for key, value in self.options.items():
            kind = declarations(Options)[key].type
            if kind is Type.CODE:
                table[key] = [_relative(name, folder) for name in plugin_names(value)]
            elif kind is Type.PATH and isinstance(value, Mapping):
                raise InputError(f"a settings file can name only a file as {key}, not arrays")
            elif kind is Type.PATH and "://" not in table[key]:
                table[key] = os.path.relpath(value, folder)
            elif kind is Type.SHAPES:
                table[key] = {
                    name: [-1 if size is None else int(size) for size in dims] for name, dims in value.items()
                }
        files.write(Path(path), [tomli_w.dumps(table).encode()])


def keywords(options: Options, is_calibrated: bool) -> dict[str, Any]:
    """Those of the options that shape the result, and are not at their defaults."""
    names = [name for record in (Source, Selection, Pipeline) for name in declarations(record)]
    names += ["verify_inputs", "tolerance"] if is_calibrated else []
    chosen, defaults = vars(options), vars(Options())
    return {
        name: chosen[name]
        for name in names
        if chosen[name] != defaults[name] and (chosen[name] or defaults[name] is None)
    }


def plugin_names(plugins: Any) -> list[str]:
    """Each plugin as a settings file can name it."""
    names = [getattr(each, "__file__", None) if isinstance(each, types.ModuleType) else each for each in plugins]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError("a settings file can name only plugins that are files or modules, not objects or functions")
    return [os.fspath(name) for name in names if name]


def _relative(plugin: str, folder: Path) -> str:
    return os.path.join(".", os.path.relpath(plugin, folder)) if os.path.exists(plugin) else plugin


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    return "none" if value is None else value
