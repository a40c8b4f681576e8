"""The application's own modules, which the host serves to nodes that lack them.

They are those beside the script, and those loaded from anywhere but Python's own folders and the
installed packages. A node is told their names, and is sent one only when it imports it. The host
keeps the source of each that it has imported, so that editing the file changes no job.
"""

import os
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import count, islice, repeat
from pathlib import Path
from typing import Any, Final, NamedTuple

from granules.host.cluster.console import levels
from granules.host.cluster.environment import Environment, is_beside_host
from granules.host.cluster.members import Cluster
from granules.model.errors import GranulesError
from granules.wire.protocol.frames import FETCH, SOURCE, Frame
from granules.wire.protocol.orders import Enter
from granules.wire.protocol.plan import Module, Surroundings

MOST_MODULES: Final = 20_000
_OURS: Final = ("__main__", "granules", "granules_apps", "granules_plugins", "granules_transports")


@cache
def _installed() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    if bundle := getattr(sys, "_MEIPASS", None):  # PyInstaller's, which each node has too
        folders.append(bundle)
    return tuple(os.path.join(folder, "") for folder in folders)


class Snapshot(NamedTuple):
    """Pickles of `Surroundings`. The host's variables may hold secrets, so stay on its machine."""

    whole: bytes
    without_variables: bytes
    modules: list[str]  # their names


class Modules:
    def __init__(self, cluster: Cluster, remote: bool) -> None:
        self._cluster, self._remote = cluster, remote
        self._offered: dict[str, Module] = {}
        self._seen: set[str] = set()
        self._specs: dict[str, object] = {}  # a reload gives a module a new one
        self._sources: dict[str, bytes] = {}
        self._environment, self._lock = Environment(), threading.Lock()
        self._versions = count(1)
        self._entered: object = None  # the mark of what `enter` last sent
        self._latest: tuple[object, Snapshot] | None = None  # with its mark
        self._sent: dict[int, Snapshot] = {}  # the last, by rank
        cluster.handlers[FETCH] = self._on_fetch

    def surroundings(self) -> Snapshot:
        """The host's, as they are now. While nothing changes, it is the same object."""
        mark = self._mark(), levels()
        return self._unchanged(mark) or self._cluster.shield.run(lambda: self._renew(mark))

    def _unchanged(self, mark: object) -> Snapshot | None:
        """For other machines, the script's folder is listed each time."""
        latest = self._latest
        return latest[1] if latest and latest[0] == mark and not self._remote else None

    def _renew(self, mark: tuple[Any, Any]) -> Snapshot:
        with self._lock:
            if (snapshot := self._unchanged(mark)) is None:
                path = [os.path.abspath(entry) for entry in sys.path]
                now = Surroundings(
                    path, _directory(), mark[1], self._environment.changes(), self._offer()
                )
                pickles = pickle.dumps(now), pickle.dumps(now._replace(environment={}))
                self._latest = mark, (snapshot := Snapshot(*pickles, list(now.modules)))
            return snapshot

    def part_for(self, surroundings: Snapshot, rank: int) -> bytes:
        """What to send a node, which from then on counts as having these surroundings."""
        peer = self._cluster.peers.get(rank)
        self._sent[rank], self._entered = surroundings, None
        beside = peer is not None and is_beside_host(peer.settings)
        return surroundings.whole if beside else surroundings.without_variables

    def has(self, surroundings: Snapshot, rank: int) -> bool:
        return self._sent.get(rank) == surroundings

    def enter(self, ranks: Iterable[int]) -> None:
        """Has nodes take on the host's surroundings, for calls that belong to no job."""
        now = self.surroundings()
        mark = self._up(), self._mark()
        self._cluster.ask([(rank, Enter(self.part_for(now, rank))) for rank in ranks])
        self._entered = mark

    def keep_up(self) -> None:
        """Does that again before a call, if they have changed and this thread may wait."""
        if (self._up(), self._mark()) != self._entered and not self._cluster.is_current():
            with suppress(GranulesError):  # the call will meet what has gone wrong
                self.enter(self._up())

    def _up(self) -> list[int]:
        return [rank for rank, peer in list(self._cluster.peers.items()) if peer.address]

    def _mark(self) -> object:
        modules = map(sys.modules.get, list(self._specs))  # this runs for each call, so all in C
        specs = list(map(id, map(getattr, modules, repeat("__spec__"), repeat(None))))
        variables = self._environment.mark()
        newest = len(sys.modules), list(islice(reversed(sys.modules), 1))
        return newest, specs, sys.path[:], _directory(), variables

    def _offer(self) -> dict[str, Module]:
        """Nodes on this machine can find most for themselves."""
        offered, remote = self._offered, self._remote
        again = {name for name, spec in self._specs.items() if (_spec(name) or spec) is not spec}
        for name in sys.modules.keys() - self._seen | again:
            self._seen.add(name)
            spec = _spec(name)
            file = getattr(spec, "origin", None) or ""
            if file.endswith(".py") and _is_own(name, file):
                self._specs[name], offered[name] = spec, self._read(name, file)
                if remote and file.endswith("__init__.py"):
                    self._add(islice(_inside(Path(file).parent, f"{name}."), MOST_MODULES))
                while "." in name:
                    offered.setdefault(name := name.rpartition(".")[0], Module(None, True))
            elif remote and not file and (inside := _in_namespace(name, spec)):
                self._add(inside)
                offered[name] = Module(None, True)
        if remote and sys.path and not os.path.join(sys.path[0], "").startswith(_installed()):
            self._add(islice(_inside(Path(sys.path[0]).absolute(), ""), MOST_MODULES))
        return dict(offered)

    def _add(self, found: Iterable[tuple[str, Module]]) -> None:
        self._offered.update((name, one) for name, one in found if name not in self._specs)

    def _read(self, name: str, file: str) -> Module:
        stamp = None
        with suppress(OSError), open(file, "rb") as opened:
            status = os.fstat(opened.fileno())
            self._sources[name], stamp = opened.read(), (status.st_mtime_ns, status.st_size)
        return Module(file, file.endswith("__init__.py"), next(self._versions), stamp)

    def _on_fetch(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        self._cluster.later(lambda: self._serve(rank, frame[1]))  # the disk may be slow

    def _serve(self, rank: int, name: str) -> None:
        source, module = self._sources.get(name), self._offered.get(name)
        if source is None and module and module.file:
            with suppress(OSError):
                source = Path(module.file).read_bytes()
        with self._cluster.lock:
            self._cluster.send(rank, (SOURCE, name, source))


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _spec(name: str) -> object:
    return vars(module).get("__spec__") if _is_plain(module := sys.modules.get(name)) else None


def _is_plain(module: object) -> bool:
    return type(module) is type(sys)  # looking at a lazy one would load it


def _is_own(name: str, file: str) -> bool:
    if name.partition(".")[0] in _OURS or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not file.startswith(_installed()) and "-packages" + os.sep not in file


def _in_namespace(name: str, spec: object) -> list[tuple[str, Module]]:
    """The modules of a package that has no `__init__.py`."""
    with suppress(KeyError):  # its parent has been unloaded
        folders = getattr(spec, "submodule_search_locations", None) or ()
        return [m for f in folders for m in islice(_inside(Path(f), f"{name}."), MOST_MODULES)]
    return []


def _inside(folder: Path, prefix: str) -> Iterator[tuple[str, Module]]:
    with suppress(OSError):
        for entry in folder.iterdir():
            name = prefix + entry.stem
            if not entry.stem.isidentifier() or not _is_own(name, str(entry)):
                continue
            if entry.suffix == ".py" and entry.stem != "__init__":
                yield name, Module(str(entry), False)
            elif not entry.suffix and os.path.isfile(entry / "__init__.py"):
                yield name, Module(str(entry / "__init__.py"), True)
                if not entry.is_symlink():
                    yield from _inside(entry, f"{name}.")
