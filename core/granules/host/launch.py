"""The first part of a runtime's start: choosing its launcher, and having that warm nodes up.

Imports are most of the time to start, in the host and in a node. This module needs few of them, so
the nodes do theirs while the host does the rest of its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Final, NamedTuple

from granules.host.cluster.clock import Clock
from granules.host.cluster.cores import usable_cores
from granules.host.cluster.environment import node_order
from granules.plugin import system
from granules.plugin.launcher import Launcher, Place
from granules.plugin.registry import Plugins

MOST_NODES: Final = 1024


class Wishes(NamedTuple):
    """The checked options of `Runtime`."""

    nodes: int | Sequence[str] | None
    threads: int | None
    transport: str | None
    launcher: str | Launcher | None
    plugins: Sequence[object]
    node_timeout: float
    clock: Clock
    streams: Mapping[str, Any] | None


class Launch:
    """Whoever makes one must close its launcher."""

    def __init__(self, wishes: Wishes) -> None:
        self.began, self.wishes = perf_counter(), wishes
        self.plugins = Plugins(wishes.plugins)
        self.transport, self.launcher = self._choose(wishes)

    def warm_up(self) -> None:
        if self.wishes.streams is None and not isinstance(self.wishes.nodes, Sequence):
            for number, place in enumerate(on_this_machine(self.wishes.nodes)):
                self.launcher.warm_up(node_order(number, place.cores, b""))

    def _choose(self, wishes: Wishes) -> tuple[str, Launcher]:
        launcher, name = wishes.launcher, wishes.transport
        if launcher is None and isinstance(wishes.nodes, Sequence):
            launcher = "standalone"
        elif launcher is None and name in (None, "shm"):
            launcher = self.plugins.default_launcher()
        if launcher is None:
            launcher = self.plugins.load("transport", name or "shm").launcher
        if not isinstance(launcher, Launcher):
            launcher = self.plugins.load("launcher", launcher)()
        assert isinstance(launcher, Launcher)
        # Shared memory is the default, and between machines that means within each.
        if name is None or (name in ("shm", "shared_memory") and launcher.transport != "shm"):
            name = launcher.transport
        if name == "shm" and not system.has_nameless_memory():
            name = "shared_memory"
        return name, launcher


def on_this_machine(nodes: int | Sequence[str] | None) -> list[Place]:
    usable = usable_cores()
    count = usable if nodes is None else nodes if isinstance(nodes, int) else len(nodes)
    return [Place("localhost", max(1, usable // count), count <= usable)] * count
