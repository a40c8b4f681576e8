"""Finding plugins, and the classes that they name."""

import logging
import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

import granules.plugin.hooks
from granules.model.errors import GranulesError, unknown
from granules.plugin.observer import check_observer


@cache
def _installed() -> list[Any]:
    return sorted(entry_points(group="granules"), key=lambda point: (point.name, point.value))


class Plugins:
    """The installed plugins and those `given`. A broken one is set aside, with its error.

    Attributes:
        manager: The pluggy manager that they are registered with.
        broken: The error of each plugin that was set aside, by its name.
    """

    def __init__(self, given: Iterable[object] = ()) -> None:
        self.manager = pluggy.PluginManager("granules")
        self.manager.add_hookspecs(granules.plugin.hooks)
        self.broken: dict[str, str] = {}
        self._tables: dict[str, dict[str, tuple[str, Any]]] = {}
        for point in _installed():  # one by one, as pluggy's own scan stops at the first error
            try:
                self._register(point.load(), point.value)
            except (Exception, SystemExit) as error:
                self._set_aside(point.value, error)
        for plugin in given:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            self._register(
                plugin, f"{name} {id(plugin)}" if self.manager.has_plugin(name) else name
            )

    def table(self, what: str) -> dict[str, tuple[str, Any]]:
        """Each transport, dataset, launcher or broker by name, with the plugin that gives it."""
        if what not in self._tables:
            found = self._tables[what] = {}
            for hook in getattr(self.manager.hook, f"granules_{what}s").get_hookimpls():
                try:
                    offered = dict(hook.function() or {})
                except Exception as error:
                    self._set_aside(hook.plugin_name, error)
                else:
                    found.update({name: (hook.plugin_name, c) for name, c in offered.items()})
        return self._tables[what]

    def observers(self) -> list[Any]:
        """The observers that the plugins give for every job."""
        found: list[Any] = []
        for hook in self.manager.hook.granules_observers.get_hookimpls():
            try:
                offered = list(hook.function() or ())  # type: ignore[call-overload]
                found += [check_observer(observer) for observer in offered]
            except Exception as error:
                self._set_aside(hook.plugin_name, error)
        return found

    def default_launcher(self) -> str | None:
        """The name of the launcher that a plugin asks for, or None."""
        for hook in reversed(self.manager.hook.granules_default_launcher.get_hookimpls()):
            try:
                if name := hook.function():
                    return str(name)
            except Exception as error:
                self._set_aside(hook.plugin_name, error)
        return None

    def find(self, what: str, name: str) -> Any:
        """The class of that name, or a string that says where it is."""
        table = self.table(what)
        if name not in table:
            notes = "".join(f" (plugin {p} is broken: {why})" for p, why in self.broken.items())
            raise GranulesError(unknown(what, name, table) + notes)
        return table[name][1]

    def load(self, what: str, name: str) -> Any:
        """As `find`, but imports the class if it was given as a string."""
        found = self.find(what, name)
        try:
            return pkgutil.resolve_name(found) if isinstance(found, str) else found
        except Exception as error:
            raise GranulesError(f"the {what} {name!r} cannot be loaded: {error}") from error

    def _register(self, plugin: object, name: str) -> None:
        if not self.manager.is_registered(plugin):
            try:
                self.manager.register(plugin, name)
                self.manager.check_pending()  # a misspelt hook would never be called
            except Exception as error:
                self._set_aside(name, error)

    def _set_aside(self, plugin: str, error: BaseException) -> None:
        self.broken[plugin] = f"{type(error).__name__}: {error}"
        if self.manager.has_plugin(plugin):
            self.manager.unregister(name=plugin)
        logging.getLogger("granules").warning("plugin %s is broken: %s", plugin, error)
