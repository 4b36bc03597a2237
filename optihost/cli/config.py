"""Settings from `[tool.optihost]` in pyproject.toml, or from a file given with `--config`."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from optihost.cli.flags import DECLARED
from optihost.errors import InputError, suggest
from optihost.io.formats import files
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.pipeline.options import SETTINGS_VERSION, Type


def _is_names(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _is_shapes(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(shape, list) and all(type(size) is int for size in shape) for shape in value.values()
    )


_FITS: dict[Type, Callable[[Any], bool]] = {
    **dict.fromkeys((Type.NAMES, Type.FILES, Type.CODE), _is_names),
    **dict.fromkeys((Type.TEXT, Type.PATH), lambda value: isinstance(value, str)),
    Type.SWITCH: lambda value: isinstance(value, bool),
    Type.NUMBER: lambda value: type(value) in (int, float),
    Type.COUNT: lambda value: type(value) is int,
    Type.COUNTS: lambda value: isinstance(value, list) and all(type(each) is int for each in value),
    Type.PAIRS: lambda value: isinstance(value, dict),
    Type.SHAPES: _is_shapes,
}
_KEYS = {name: declared.type for name, declared in DECLARED.items()} | {"version": Type.COUNT}


def find(models: Sequence[str]) -> Path | None:
    """The nearest pyproject.toml, if it may have settings for us. Any other is not ours to complain about."""
    paths = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    path = next(filter(os.path.isfile, paths), None)
    if path is None:
        return None
    doubt = _doubt(path, models)
    if doubt and not os.access(path, os.R_OK):
        return None
    text = files.decode(files.read(path))
    # A project that only depends on optihost mentions it too, and is spared the import of a TOML parser.
    if "optihost" not in text or not re.search(r"tool\W*(optihost|[]=])", text):
        return None
    if doubt is None:
        return path
    advice = "If you trust it, name it with --config. Otherwise add --no-config."
    try:
        has_settings = bool(_table(path))
    except InputError as error:
        raise InputError(f"{error}. It {doubt}. Add --no-config to go on without it.") from None
    if has_settings:
        raise InputError(f"{path} has settings for optihost, which can run code, and it {doubt}. {advice}")
    return None


def _doubt(path: Path, models: Sequence[str]) -> str | None:
    """Why the file may not be the user's own, if so."""
    for name in models:
        model = Path(os.path.expanduser(re.sub("^(file|local)://", "", name)))
        folder = model.parent if model.name in SAVED_FILES else model
        if os.path.isdir(folder) and any(map(folder.samefile, path.parents)):
            return f"lies inside the model {name}"
    if hasattr(os, "geteuid") and {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
        return "belongs to another user"
    return None


def _table(path: Path) -> Any:
    """The part of a file that is for us."""
    import tomllib

    try:
        table = tomllib.loads(files.decode(files.read(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if "tool" not in table and path.name != "pyproject.toml":
        return table
    tools = table.get("tool")
    return tools.get("optihost", {}) if isinstance(tools, dict) else {}


def load(path: Path) -> dict[str, Any]:
    """A file's settings as keywords for `optimize`. Paths in it are relative to it."""
    table = _table(path)
    if not isinstance(table, dict):
        raise InputError(f"{path}: tool.optihost must be a table")
    if type(version := table.get("version")) is int and version > SETTINGS_VERSION:
        raise InputError(f"{path} has settings of version {version}, and needs a newer optihost")
    options: dict[str, Any] = {}
    for spelled, value in table.items():
        if re.search(r"\\udc[89a-f]", ascii((spelled, value))):
            raise InputError(f"{path}: {spelled} is not in UTF-8 or UTF-16. Save the file as UTF-8.")
        key = spelled.replace("-", "_")
        if key not in _KEYS:
            hint = suggest(spelled, (known.replace("_", "-") for known in _KEYS))
            raise InputError(f"{path}: unknown key {spelled!r}.{hint}")
        if not _FITS[_KEYS[key]](value):
            raise InputError(f"{path}: {spelled} must be {_KEYS[key].value}, not {value!r}")
        options[key] = _located(value, _KEYS[key], path.parent)
    options.pop("version", None)
    return options


def _located(value: Any, kind: Type, folder: Path) -> Any:
    if kind is Type.PATH and "://" not in value:
        return str(folder / os.path.expanduser(value))
    if kind not in (Type.NAMES, Type.FILES, Type.CODE):
        return value

    def is_path(name: str) -> bool:
        return kind is Type.FILES or (kind is Type.CODE and ("/" in name or name.endswith((".py", ".so", ".dylib"))))

    names = [value] if isinstance(value, str) else value
    return [str(folder.absolute() / os.path.expanduser(name)) if is_path(name) else name for name in names]


def merge(stored: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags win. Tables, plugins and what is enabled or disabled add up; anything else is replaced."""
    merged = stored | flags
    for key in stored.keys() & flags.keys():
        if _KEYS[key] in (Type.PAIRS, Type.SHAPES):
            merged[key] = stored[key] | flags[key]
    if "plugins" in stored:
        again = {str(Path(name).absolute()) for name in flags.get("plugins", ())} | set(flags.get("plugins", ()))
        merged["plugins"] = [*(name for name in stored["plugins"] if name not in again), *flags.get("plugins", ())]
    for key, opposites in (("enable", ("disable",)), ("disable", ("enable", "passes"))):
        if key in stored:
            overruled = {name for other in opposites for names in flags.get(other, ()) for name in names.split(",")}
            merged[key] = [*(name for name in stored[key] if name not in overruled), *flags.get(key, ())]
    return merged
