"""Finding and loading plugins: from entry points, files, modules and Python objects."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy

from optihost.errors import Cancelled, InputError, OptimizerError, suggest
from optihost.hooks import Alternative, Optimizer, Phase, Role
from optihost.ops.custom import CustomOp
from optihost.ops.targets.profile import TargetProfile
from optihost.ops.traits import Trait
from optihost.patterns import Rule, rules
from optihost.pipeline import hookspecs, settings

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "optihost"
BUILTIN_MODULE = "optihost_optimizers"
"""What optihost's own entry point names. Finding that out would mean reading the metadata of every installed package."""
_HOOKS = [name for name in vars(hookspecs) if name.startswith("optihost_")]
_LIBRARY = re.compile(r"\.(so(\.[0-9]+)*|dylib)$")
_NAME_LISTS = ("targets", "disables", "before", "after", "requires", "roles", "wakes_on")
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "summary", "device_type", "module"), str | None),
    **dict.fromkeys(_NAME_LISTS, Iterable),
    "order": int | float,
    "tolerance": int | float | None,
}
T = TypeVar("T")
_loading = threading.RLock()


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: Any, name: str) -> Any:
        """A hook's name is enough, as in pytest, so that a forgotten decorator cannot silently turn a plugin off."""
        if name.startswith("__") or (type(plugin) is types.ModuleType and _is_no_hook(name, vars(plugin))):
            return None
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and name.startswith("optihost_") and inspect.isroutine(getattr(plugin, name, None)):
            return {}
        return options

    def parse_hookspec_opts(self, module_or_class: Any, name: str) -> Any:
        return super().parse_hookspec_opts(module_or_class, name) if name in _HOOKS else None


def _is_no_hook(name: str, module: Mapping[str, Any]) -> bool:
    """A quick answer for most names of a module, since pluggy inspects each at length."""
    if name.startswith("optihost_") or name not in module:
        return False
    return "optihost_impl" not in getattr(module[name], "__dict__", ()) if callable(module[name]) else True


class Plugin:
    """One loaded plugin. It has a manager of its own, because one pluggy call cannot chain several results."""

    def __init__(
        self, source: Any, name: str, origin: str, is_builtin: bool = False, described: Optimizer | None = None
    ) -> None:
        self.source, self.origin, self.is_builtin = source, origin, is_builtin
        manager = _Manager("optihost")
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(source)
        except pluggy.PluginValidationError as error:
            raise InputError(f"plugin {origin}: {' '.join(str(error).split())}") from None
        self.hook = manager.hook
        for hook, caller in vars(self.hook).items():
            if hook not in _HOOKS and any(not each.optionalhook for each in caller.get_hookimpls()):
                raise InputError(f"plugin {origin}: there is no hook {hook!r}.{suggest(hook, _HOOKS)}")
        if isinstance(getattr(source, "optihost_optimize", None), Rule | list | tuple):
            raise InputError(f"plugin {origin}: write optihost_optimize = rules(first_rule, second_rule)")
        if not any(map(self.implements, _HOOKS)):
            if found := [name for name, each in getattr(source, "__dict__", {}).items() if isinstance(each, Rule)]:
                raise InputError(f"plugin {origin} has no hook. Add optihost_optimize = rules({', '.join(found)})")
            raise InputError(f"plugin {origin} implements no hook. Give it a function named optihost_optimize.")
        described = described or _checked(self.ask("optihost_describe") or Optimizer(), origin)
        self.name = described.name or name
        summary = described.summary or (inspect.getdoc(source) or "").partition("\n")[0]
        self.description = dataclasses.replace(described, name=self.name, summary=summary)
        optimizers = self.hook.optihost_optimize.get_hookimpls()
        self.arguments = frozenset(name for each in optimizers for name in (*each.argnames, *each.kwargnames))

    @property
    def loaded(self) -> "Plugin":
        """The plugin with its code: its hooks, its summary and its options."""
        return self

    @property
    def phase(self) -> Phase:
        """One that takes bytes is written as for Grappler, which runs a plugin last."""
        return self.description.phase or (Phase.FINISH if "graph_buf" in self.loaded.arguments else Phase.REWRITE)

    def implements(self, hook: str) -> bool:
        return bool(getattr(self.hook, hook).get_hookimpls())

    @property
    def is_optimizer(self) -> bool:
        return self.implements("optihost_optimize")

    @property
    def takes_model(self) -> bool:
        """Whether it may change the model's interface and its variables. No built-in does, so none is loaded to ask."""
        return not self.is_builtin and "model" in self.loaded.arguments

    def ask(self, hook: str, **arguments: Any) -> Any:
        """Call one of the hooks that need no graph."""
        if not self.implements(hook):
            return None
        try:
            answer = getattr(self.hook, hook)(**arguments)
            return list(answer) if isinstance(answer, Iterator) else answer
        except Cancelled:
            raise
        except Exception as error:
            raise InputError(f"plugin {self.origin}: {hook} raised {explain(error)}") from error

    def configure(self, values: Mapping[str, Any]) -> Any:
        """What its hook takes as `options`, for these settings."""
        return settings.build(self.name, self.description.options, values)

    def optimize(self, options: Any, **arguments: Any) -> Any:
        return self.hook.optihost_optimize(options=options, **arguments)

    def alternatives(self, graph: Any, item: Any, report: Any) -> list[Alternative]:
        if not self.implements("optihost_alternatives"):
            return []
        try:
            answer = self.hook.optihost_alternatives(graph=graph, item=item, report=report) or []
            offered = list(answer) if isinstance(answer, Iterable) else [answer]
        except (Cancelled, OptimizerError):
            raise
        except Exception as error:
            raise OptimizerError(self.name, f"optihost_alternatives raised {explain(error)}") from error
        for each in offered:
            if not isinstance(each, Alternative):
                raise InputError(
                    f"plugin {self.origin}: optihost_alternatives must return optihost.Alternative objects"
                )
            if strange := sorted(each.options.keys() - {"weights", "fast_math"}):
                raise InputError(
                    f"plugin {self.origin}: an alternative may set weights and fast_math, not {strange[0]}"
                )
        return offered

    def custom_ops(self) -> list[CustomOp]:
        return self._declared("optihost_ops", CustomOp)

    def targets(self) -> list[TargetProfile]:
        return self._declared("optihost_targets", TargetProfile)

    def _declared(self, hook: str, kind: type[T]) -> list[T]:
        answer = self.ask(hook) or []
        found = list(answer) if isinstance(answer, Iterable) else [answer]
        if not all(isinstance(each, kind) for each in found):
            raise InputError(f"plugin {self.origin}: {hook} must return optihost.{kind.__name__} objects")
        return found


class Deferred(Plugin):
    """An optimizer that a bundle has described. Importing all takes longer than optimizing a small model."""

    def __init__(self, described: Optimizer, origin: str, is_builtin: bool) -> None:
        if not described.module:
            raise InputError(f"plugin {origin}: an Optimizer that optihost_plugins returns must name its module")
        self.name, self.origin, self.is_builtin = described.name or name_of(described.module), origin, is_builtin
        self.description = dataclasses.replace(described if is_builtin else _checked(described, origin), name=self.name)

    @functools.cached_property
    def loaded(self) -> Plugin:
        described = self.description
        module = (importlib.import_module if self.is_builtin else _import_module)(str(described.module))
        described = dataclasses.replace(described, options=described.options or getattr(module, "Options", None))
        if not hasattr(module, "optihost_optimize"):
            raise InputError(f"plugin {self.origin}: the module {described.module} has no optihost_optimize")
        return Plugin(
            _holder(module.optihost_optimize, module.__doc__), self.name, self.origin, self.is_builtin, described
        )

    def implements(self, hook: str) -> bool:
        return hook == "optihost_optimize"

    def configure(self, values: Mapping[str, Any]) -> Any:
        return self.loaded.configure(values) if values else None

    @functools.cached_property
    def _default_options(self) -> Any:
        return self.loaded.configure({})

    def optimize(self, options: Any, **arguments: Any) -> Any:
        return self.loaded.optimize(self._default_options if options is None else options, **arguments)


class Broken(Plugin):
    """Stands for a plugin that crashed as it was loaded, so that `keep_going` treats that like any other failure."""

    def __init__(self, failure: OptimizerError) -> None:
        def optihost_optimize() -> None:
            raise failure

        super().__init__(_holder(optihost_optimize, None), failure.optimizer, failure.optimizer)

    def configure(self, values: Mapping[str, Any]) -> None:
        return None


def _checked(described: Any, origin: str) -> Optimizer:
    if not isinstance(described, Optimizer) or described.phase not in [None, *Phase]:
        raise InputError(f"plugin {origin}: optihost_describe must return an optihost.Optimizer with a valid phase")
    for field, kinds in _FIELD_TYPES.items():
        if not isinstance(value := getattr(described, field), kinds):
            raise InputError(f"plugin {origin}: the {field} of an Optimizer cannot be {value!r}")
    lists: dict[str, Any] = {}
    for field in _NAME_LISTS:
        names = getattr(described, field)
        names = (names,) if isinstance(names, str | Trait) else names
        lists[field] = tuple(name if isinstance(name, Trait) else str(name) for name in names)
    return dataclasses.replace(described, phase=described.phase and Phase(described.phase), **lists)


def explain(error: BaseException) -> str:
    """An exception in one line, with the innermost place outside optihost and its libraries."""
    ours = (str(Path(__file__).parents[1]) + os.sep, str(Path(pluggy.__file__).parent), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def _expand(source: Any, name: str, origin: str, is_builtin: bool = False) -> list[Plugin]:
    """A plugin and those that it bundles."""
    if isinstance(source, Optimizer):
        return [Deferred(source, origin, is_builtin)]
    if isinstance(source, Rule):
        source = _holder(rules(source), source.__doc__)
    elif inspect.isroutine(source):
        source = _holder(source, source.__doc__)
    elif isinstance(source, type):
        raise InputError(f"plugin {origin} is a class. Give an instance of it.")
    plugin = Plugin(source, name, origin, is_builtin)
    bundled = plugin.ask("optihost_plugins", only_default=False, target="") or ()
    members = [each for member in bundled for each in _expand(member, name_of(member), origin, is_builtin)]
    only_bundles = not any(plugin.implements(hook) for hook in _HOOKS if hook != "optihost_plugins")
    return members if only_bundles else [plugin, *members]


def _holder(function: Any, doc: str | None) -> Any:
    holder = types.ModuleType("plugin", doc or "")
    name = getattr(function, "__name__", "")
    setattr(holder, name if name in _HOOKS else "optihost_optimize", function)
    return holder


def name_of(source: Any) -> str:
    """What a plugin is called unless it declares a name."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if is_native(source):
            return _LIBRARY.sub("", path.name)
        return path.stem if _is_path(source) else path.name.rpartition(".")[2]
    name: str = getattr(source, "__name__", type(source).__name__)
    if name in _HOOKS:
        name = getattr(source, "__module__", name)
    return name.rpartition(".")[2]


class Installed:
    """Another package's entry point. It is not imported before someone asks for it."""

    def __init__(self, entry: "EntryPoint") -> None:
        self.entry, self.package = entry, entry.dist.name if entry.dist else ""

    @functools.cached_property
    def plugins(self) -> list[Plugin]:
        origin = f"{self.entry.name} of package {self.package}"
        try:
            source = self.entry.load()
        except Cancelled:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"plugin {origin} cannot be imported: {explain(error)}") from error
        return _expand(source, self.entry.name, origin)


@functools.cache
def installed() -> tuple[Installed, ...]:
    import importlib.metadata

    entries = map(Installed, importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))
    others = (each for each in entries if each.package != "optihost")
    return tuple(sorted(others, key=lambda each: (each.package, each.entry.name)))


def builtins(optimizers_only: bool = True) -> list[Plugin]:
    with _loading:
        return [plugin for plugin in _load_builtins() if plugin.is_optimizer or not optimizers_only]


@functools.cache
def _load_builtins() -> list[Plugin]:
    if importlib.util.find_spec(BUILTIN_MODULE) is None:
        raise InputError("the built-in optimizers are not registered. Install optihost with pip.")
    return _expand(importlib.import_module(BUILTIN_MODULE), "builtin", "built-in", is_builtin=True)


def flag_for(role: Role) -> str:
    """For a message: how to turn on the built-ins with this role."""
    return "--enable " + ",".join(with_role(role))


def with_role(role: Role) -> list[str]:
    """The names of the built-ins with this role."""
    return [plugin.name for plugin in builtins() if role in plugin.description.roles]


def third_party() -> tuple[list[Plugin], list[str]]:
    """The installed plugins that are not built in, and why any others could not be loaded."""
    found, problems = [], []
    with _loading:
        for entry in installed():
            try:
                found += entry.plugins
            except InputError as error:
                problems.append(str(error))
    return found, problems


def is_native(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and bool(_LIBRARY.search(os.fspath(given)))


def _is_path(given: str | os.PathLike[str]) -> bool:
    return not isinstance(given, str) or given.endswith(".py") or os.sep in given or "/" in given


def load(given: Any, check: Callable[[], None] = lambda: None, name: str | None = None) -> list[Plugin]:
    """The plugins in a file, a module (by name or not), an installed entry point, an object, a function or a rule.

    A native library is loaded in a worker, and `check` may raise to stop waiting for that.
    """
    name = name or name_of(given)
    if not isinstance(given, str | os.PathLike):
        return _expand(given, name, repr(name))
    text = os.fspath(given)
    if is_native(text):
        from optihost.pipeline.workers.native import Library

        return _expand(Library(Path(text), name, [plugin.description for plugin in builtins()], check), name, text)
    with _loading:
        if _is_path(given):
            return _expand(import_file(Path(text)), name, text)
        for entry in installed():
            if text in (entry.entry.name, entry.entry.value):
                return entry.plugins
        return _expand(_import_module(text), name, text)


def import_file(path: Path, what: str = "plugin") -> types.ModuleType:
    import hashlib

    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file():
        near = suggest(path.name, (other.name for other in path.parent.glob("*.py")))
        raise InputError(f"{what} {path}: no such file.{near}")
    # A name of its own, so that a plugin called json.py or optimizers.py hides no module.
    name = f"optihost_plugin_{hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    if spec is None:
        raise InputError(f"{what} {path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that it finds its neighbours but they hide nothing
    try:
        exec(compile(file.read_bytes(), str(file.resolve()), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} {path} cannot be imported: {explain(error)}") from error
    return module


def _import_module(name: str) -> types.ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            known = [*(entry.entry.name for entry in installed()), *(file.stem for file in Path().glob("*.py"))]
            raise InputError(f"plugin {name!r} is neither a file nor a module.{suggest(name, known)}") from None
        raise InputError(f"plugin {name!r} cannot be imported: {explain(error)}") from error
