"""The hooks that a plugin may implement.

A plugin is a module or an object with some of these functions, each marked `@hookimpl`. It is
found through an entry point in the group `granules`, or passed as `Runtime(plugins=[...])`, where
its names win over installed ones. Hooks are called in the host, perhaps more than once, and never
for a message. A plugin whose hook raises, or is not one of these, is set aside with a warning.

Most map names to classes. In place of a class they may give `"module:Class"`, which is imported
only if that name is used.
"""

from collections.abc import Callable, Iterable, Mapping

import pluggy

from granules.plugin.broker import Broker
from granules.plugin.dataset import Dataset
from granules.plugin.launcher import Launcher
from granules.plugin.observer import Event, Observer
from granules.plugin.transport import Transport

hookspec = pluggy.HookspecMarker("granules")
hookimpl = pluggy.HookimplMarker("granules")
"""The decorator that marks a plugin's function as one of the hooks."""


@hookspec
def granules_transports() -> Mapping[str, type[Transport] | str]:
    """Transports, by the name that `Runtime(transport=)` takes."""
    raise NotImplementedError


@hookspec
def granules_datasets() -> Mapping[str, type[Dataset] | str]:
    """Datasets, by the kind that `dataset(kind, ...)` takes."""
    raise NotImplementedError


@hookspec
def granules_launchers() -> Mapping[str, type[Launcher] | str]:
    """Launchers, by the name that `Runtime(launcher=)` takes."""
    raise NotImplementedError


@hookspec(firstresult=True)
def granules_default_launcher() -> str | None:
    """The launcher of a `Runtime` that names no launcher, no addresses and no other transport."""
    raise NotImplementedError


@hookspec
def granules_brokers() -> Mapping[str, type[Broker] | str]:
    """Brokers, by the name that `Runtime(streams={"broker": name})` takes."""
    raise NotImplementedError


@hookspec
def granules_observers() -> Iterable[Observer | Callable[[Event], object]]:
    """Observers for every job of the runtime. Each job calls them from a thread of its own."""
    raise NotImplementedError
