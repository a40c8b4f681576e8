"""The environment variables that nodes get: caps on native thread pools, and the host's changes."""

import os
import socket
from typing import Final

from granules.wire.plan import Settings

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


def thread_caps(settings: Settings) -> dict[str, str]:
    """A node's share of cores, for each library that would otherwise take the whole machine."""
    return dict.fromkeys(_CAPS, str(settings.cores))


def is_beside_host(settings: Settings) -> bool:
    """Whether a node is on the host's machine. No other is told the host's variables."""
    return not settings.remote and settings.machine in ("localhost", socket.gethostname())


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
