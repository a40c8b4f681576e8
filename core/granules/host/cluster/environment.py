"""The host's process, and what nodes get of it: its path, and its environment variables."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Final

from granules.model.errors import GranulesError
from granules.plugin import system
from granules.plugin.launcher import NodeOrder

if TYPE_CHECKING:
    from granules.wire.protocol.plan import Settings

NODE_MAIN: Final = "granules.node.main:serve"
_CAPS: Final = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def node_order(number: int, cores: int, settings: bytes) -> NodeOrder:
    """Each library that would otherwise take the whole machine gets the node's share of cores."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return NodeOrder(number, path, dict.fromkeys(_CAPS, str(cores)), settings, NODE_MAIN)


def is_beside_host(settings: Settings) -> bool:
    """Whether a node is on the host's machine. No other is told the host's variables."""
    return not settings.remote and settings.machine in ("localhost", system.machine_name())


def _note_process() -> None:
    global _pid
    _pid = os.getpid()  # asking the system each time would cost a publish a third of its time


_pid = os.getpid()
system.after_fork(_note_process)


def check_process(pid: int) -> None:
    if _pid != pid:
        raise GranulesError(
            "this Runtime belongs to the process that forked this one: make a Runtime here"
        )


class Environment:
    """Follows the host's variables. A node keeps those that the host has never changed."""

    def __init__(self) -> None:
        self._first = dict(os.environ)
        self._changed: set[str] = set()

    def mark(self) -> object:
        """A value that differs when any variable does. It is far quicker than `changes`."""
        return os.environ._data.copy()  # type: ignore[attr-defined]

    def changes(self) -> dict[str, str | None]:
        """The present value of each that has changed at any time. None is for one that is gone."""
        now = dict(os.environ)
        self._changed |= {name for name, _ in now.items() ^ self._first.items()}
        return {name: now.get(name) for name in self._changed.copy()}
