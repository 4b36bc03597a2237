"""Settings from `[tool.optihost]` in pyproject.toml, or from a file given with `--config`."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError, suggest
from optihost.io.formats import files
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.pipeline.options import SETTINGS_VERSION


def _is_names(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _is_shapes(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(shape, list) and all(type(size) is int for size in shape) for shape in value.values()
    )


_KINDS: list[tuple[str, Callable[[Any], bool], tuple[str, ...]]] = [
    (
        "a list of names",
        _is_names,
        (
            "inputs",
            "outputs",
            "preserve",
            "passes",
            "enable",
            "disable",
            "plugins",
            "tags",
            "signatures",
            "op_libraries",
            "custom_objects",
        ),
    ),
    (
        "true or false",
        lambda v: isinstance(v, bool),
        ("fast_math", "freeze", "verify", "isolate", "keep_going", "serialize_each", "follow_links", "allow_code"),
    ),
    ("text", lambda v: isinstance(v, str), ("target", "weights", "device_type", "checkpoint", "verify_inputs", "dump")),
    ("a number", lambda v: type(v) in (int, float), ("tolerance", "deadline", "budget", "max_memory")),
    ("a whole number", lambda v: type(v) is int, ("max_rounds", "threads", "version")),
    ("a table", lambda v: isinstance(v, dict), ("settings", "input_values", "rename")),
    ("a table of shapes, such as {x = [1, -1]}", _is_shapes, ("input_shapes",)),
]
_KEYS = {key: (wording, fits) for wording, fits, keys in _KINDS for key in keys}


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
        if not _KEYS[key][1](value):
            raise InputError(f"{path}: {spelled} must be {_KEYS[key][0]}, not {value!r}")
        options[key] = [value] if _KEYS[key][1] is _is_names and isinstance(value, str) else value
    options.pop("version", None)
    for key in ("checkpoint", "verify_inputs", "dump"):
        if key in options and "://" not in options[key]:
            options[key] = str(path.parent / os.path.expanduser(options[key]))
    if "op_libraries" in options:
        options["op_libraries"] = [str(path.parent / os.path.expanduser(name)) for name in options["op_libraries"]]
    for key in options.keys() & {"plugins", "custom_objects"}:
        options[key] = [_located(name, path.parent) for name in options[key]]
    return options


def _located(plugin: str, folder: Path) -> str:
    is_path = "/" in plugin or plugin.endswith((".py", ".so", ".dylib"))
    return str(folder.absolute() / os.path.expanduser(plugin)) if is_path else plugin


def merge(stored: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags win. Tables, plugins and what is enabled or disabled add up; anything else is replaced."""
    merged = stored | flags
    for key in ("settings", "input_values", "input_shapes", "rename"):
        if key in stored and key in flags:
            merged[key] = stored[key] | flags[key]
    if "plugins" in stored:
        again = {str(Path(name).absolute()) for name in flags.get("plugins", ())} | set(flags.get("plugins", ()))
        merged["plugins"] = [*(name for name in stored["plugins"] if name not in again), *flags.get("plugins", ())]
    for key, opposites in (("enable", ("disable",)), ("disable", ("enable", "passes"))):
        if key in stored:
            overruled = {name for other in opposites for names in flags.get(other, ()) for name in names.split(",")}
            merged[key] = [*(name for name in stored[key] if name not in overruled), *flags.get(key, ())]
    return merged
