"""Decides which optimizers run, in what order and with what options."""

import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from optihost.errors import InputError, OptimizerError, suggest
from optihost.hooks import Phase, Role
from optihost.ops.custom import CustomOp
from optihost.ops.targets.profile import TargetProfile
from optihost.ops.targets.profiles import PROFILES
from optihost.pipeline import plugins, settings
from optihost.pipeline.clock import Clock
from optihost.pipeline.options import SERVING, Pipeline
from optihost.pipeline.ordering import arrange
from optihost.pipeline.plugins import Plugin
from optihost.pipeline.runner import Runner, Step

Imported = Mapping[str, list[Plugin]]
"""The plugins that each file or module gave, when this process imported it."""


class Catalog:
    """The plugins that a run can name. Other packages' are imported only for a name that nothing else answers to."""

    def __init__(
        self,
        given: Iterable[Any] = (),
        options: Pipeline | None = None,
        clock: Clock | None = None,
        imported: Imported | None = None,
    ) -> None:
        self.given: list[Plugin] = []
        self.imported = dict(imported or {})
        self._by_name: dict[str, Plugin] = {}
        options = options or Pipeline()
        check, isolation = (clock or Clock()).check, None
        if options.isolate:
            from optihost.pipeline.isolation.host import Isolation

            isolation = Isolation(check)
            weakref.finalize(self, isolation.close)
        for source in given:
            try:
                if isolation and not plugins.is_native(source):
                    loaded = isolation.load(source)
                elif isinstance(source, str | os.PathLike) and not plugins.is_native(source):
                    key = os.fspath(source)
                    loaded = self.imported[key] = self.imported.get(key) or plugins.load(source, check)
                else:
                    loaded = plugins.load(source, check)
            except OptimizerError as crash:
                if not options.keep_going:
                    raise
                loaded = [plugins.Broken(crash)]
            self.given += [plugin for plugin in loaded if plugin not in self.given]
        self.builtins = plugins.builtins()
        self.profile = self._find_target(options.target)
        self._add([*self.builtins, *self.given])

    def _find_target(self, name: str) -> TargetProfile:
        """An installed package takes part in a run that names its target."""
        known = _profiles(self.given)
        if name not in known:
            others = [plugin for plugin in plugins.third_party()[0] if plugin not in self.given]
            origins = {plugin.origin for plugin in others if any(each.name == name for each in plugin.targets())}
            self.given += [plugin for plugin in others if plugin.origin in origins]
            known = _profiles(self.given)
        if name not in known:
            raise InputError(f"there is no target {name!r}. Choose one of: {', '.join(known)}, {SERVING}.")
        for plugin in self.given:
            for target in plugin.description.targets:
                if target not in known:
                    raise InputError(f"plugin {plugin.origin}: there is no target {target!r}.{suggest(target, known)}")
        return known[name]

    def _add(self, found: Iterable[Plugin]) -> None:
        for plugin in found:
            earlier = self._by_name.setdefault(plugin.name, plugin)
            if earlier is not plugin and (earlier.is_optimizer or plugin.is_optimizer):
                raise InputError(
                    f"two optimizers are named {plugin.name!r}: {earlier.origin} and {plugin.origin}. "
                    f"Rename one, or have its optihost_describe return Optimizer(name='my_{plugin.name}')."
                )

    def __getitem__(self, name: str) -> Plugin:
        spellings = (name, name.replace("-", "_"))
        if found := [self._by_name[each] for each in spellings if each in self._by_name]:
            return found[0]
        others, problems = plugins.third_party()
        self._add(plugin for plugin in others if plugin.name in spellings)
        if found := [self._by_name[each] for each in spellings if each in self._by_name]:
            return found[0]
        hint = suggest(name, [*self._by_name, *(plugin.name for plugin in others)]) or " `optihost list` shows all."
        raise InputError(f"there is no optimizer {name!r}.{hint}" + "".join(f" Note: {why}" for why in problems))


def _profiles(given: Iterable[Plugin]) -> dict[str, TargetProfile]:
    found = dict(PROFILES)
    for plugin in given:
        for profile in plugin.targets():
            if profile.name == SERVING or found.setdefault(profile.name, profile) != profile:
                raise InputError(f"plugin {plugin.origin}: there is a target {profile.name!r} already")
    return found


class Plan:
    """The plugins that take part in a run. Making one checks every name and setting, before a model is read."""

    def __init__(
        self,
        options: Pipeline,
        clock: Clock | None = None,
        done: Collection[str] = (),
        *,
        converts: bool = False,
        imported: Imported | None = None,
    ) -> None:
        """The plugins in `done` have had their turn on this model. They do not run, and still disable others.

        `converts` says that the result will be given to a converter. What is in `imported` is not imported again.
        """
        self.options, self._done, self._converts = options, done, converts
        # Its worker lasts as long as it does.
        self._catalog = catalog = Catalog(options.plugins, options, clock, imported)
        self.profile, self.imported = catalog.profile, catalog.imported
        listed = None if options.passes is None else [catalog[name] for name in options.passes]
        enabled, disabled = ([catalog[name] for name in names] for names in (options.enable, options.disable))
        for plugin in enabled:
            if plugin in disabled:
                raise InputError(f"optimizer {plugin.name!r} is both enabled and disabled")
        self._named = {*enabled, *(listed or ())}
        unnamed = [*(catalog.builtins if listed is None else ()), *catalog.given]
        added = [plugin for plugin in unnamed if self._runs_unnamed(plugin)] + enabled
        added += self._required([*added, *(listed or ())], disabled)
        self._phases = arrange([plugin for plugin in dict.fromkeys(added) if plugin not in (listed or ())])
        added = list(self._phases)
        if listed is not None:
            early = [plugin for plugin in added if self._phases[plugin] is Phase.PREPARE]
            added = [*early, *listed, *added[len(early) :]]
        self._chosen = [plugin for plugin in added if plugin not in disabled]
        taking_part = dict.fromkeys([*self._chosen, *(p for p in catalog.given if p not in disabled)])
        self.plugins = [plugin for plugin in taking_part if plugin.name not in done]
        given = {catalog[name]: values for name, values in settings.by_optimizer(options.settings).items()}
        for plugin in given.keys() - self._chosen:
            plugin.configure(given[plugin])
        self.idle_settings = sorted(plugin.name for plugin in given.keys() - self._chosen)
        self._settings = {plugin: plugin.configure(given.get(plugin, {})) for plugin in self._chosen}
        self._unwanted = {plugin: self._others(plugin, "disables") for plugin in self._chosen}

    def _others(self, plugin: Plugin, field: str) -> list[Plugin]:
        """The optimizers that one field of a plugin's description names."""
        try:
            return [self._catalog[name] for name in getattr(plugin.description, field)]
        except InputError as error:
            verb = f"runs {field}" if field in ("before", "after") else field
            raise InputError(f"optimizer {plugin.name!r} {verb} another, but {error}") from None

    def _required(self, chosen: list[Plugin], disabled: list[Plugin]) -> list[Plugin]:
        """The further optimizers that these require. They count as named."""
        running = [plugin for plugin in chosen if plugin not in disabled]
        for plugin in running:
            self._others(plugin, "before")
            self._others(plugin, "after")
            for other in self._others(plugin, "requires"):
                if other in disabled:
                    raise InputError(f"optimizer {plugin.name!r} requires {other.name!r}, which is disabled")
                self._named.add(other)
                if other not in running:
                    running.append(other)
        return [plugin for plugin in running if plugin not in chosen]

    def _runs_unnamed(self, plugin: Plugin) -> bool:
        described = plugin.description
        if self._converts and Role.CHECKS_TARGET in described.roles:
            return False
        suits_target = not described.targets or self.options.target in described.targets
        return described.default and suits_target and (self.options.fast_math or not described.fast_math)

    @property
    def given(self) -> list[Plugin]:
        """The user's plugins, whether or not they run."""
        return self._catalog.given

    @property
    def lossiest(self) -> tuple[float, str] | None:
        """The tolerance and the name of the lossiest optimizer that runs."""
        described = (plugin.description for plugin in self._chosen)
        return max(((each.tolerance, str(each.name)) for each in described if each.tolerance), default=None)

    @property
    def disabled_roles(self) -> set[str]:
        """The roles of the optimizers that a plugin disables."""
        plugins = (plugin for plugin in self._chosen if not plugin.is_builtin)
        return {role for plugin in plugins for other in self._unwanted[plugin] for role in other.description.roles}

    def chosen_for(self, role: Role) -> list[Step]:
        """Those of the run's optimizers that have a role, for a job outside the pipeline."""
        return [
            Step(plugin, self._settings[plugin], self.options.keep_going)
            for plugin in self._chosen
            if role in plugin.description.roles and (plugin.is_builtin or plugin.name not in self._done)
        ]

    def all_for(self, role: Role, **values: Any) -> list[Step]:
        """The optimizers that have a role, with these settings, for a job that is done whatever the user has chosen."""
        found = (plugin for plugin in (*self._catalog.builtins, *self.given) if role in plugin.description.roles)
        return [Step(plugin, plugin.configure(values)) for plugin in found]

    def custom_ops(self) -> list[CustomOp]:
        return [op for plugin in self.plugins for op in plugin.custom_ops()]

    def run(self, runner: Runner) -> None:
        steps, skipped = self.steps(runner.item.device_types)
        for plugin in skipped:
            runner.item.warn(
                f"optimizer {plugin.name!r} was skipped: it is for {plugin.description.device_type} devices, and no node "
                "is placed on one. Say where unplaced nodes will run with --device-type."
            )
        for name in self.idle_settings:
            runner.item.warn(f"optimizer {name!r} has settings but does not run. Add --enable {name}.")
        runner.run_steps(steps)

    def steps(self, device_types: Collection[str]) -> tuple[list[Step], list[Plugin]]:
        """The steps for a graph on these kinds of device, and the optimizers that are skipped for want of theirs."""
        skipped = [
            plugin
            for plugin in self._chosen
            if plugin.description.device_type and plugin.description.device_type.upper() not in device_types
        ]
        active = [plugin for plugin in self._chosen if plugin.is_optimizer and plugin not in skipped]
        unwanted = {other for plugin in active for other in self._unwanted[plugin]} - self._named
        keep_going = self.options.keep_going
        optional = {plugin for plugin in active if plugin.is_builtin} - self._named
        return [
            Step(plugin, self._settings[plugin], keep_going, self._phases.get(plugin), plugin in optional)
            for plugin in active
            if plugin not in unwanted and plugin.name not in self._done
        ], skipped
