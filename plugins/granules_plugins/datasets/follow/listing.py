"""Lists the files that followed paths stand for, and polls them for changes."""

import glob
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from granules.plugin import Partition, Position, system
from granules_plugins.datasets.follow.watcher import Pace, Probe, Watch
from granules_plugins.datasets.options import warn
from granules_plugins.datasets.packing import unpacked_name
from granules_plugins.datasets.paths import Paths, first_spellings, fixed_folder, naming

Patterns: TypeAlias = tuple[tuple[str, str | None], ...]
Signature: TypeAlias = tuple[int, int, int, int]

ACTIVE_FILES = 32  # those looked at on every poll; the rest wait for a full listing
COARSE_NS = 20_000_000  # file times move in ticks, so a second change in one tick may not show

_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload", "~")
_ROTATED = re.compile(r"(.+?)(?:\.\d{1,3}|[._-]\d{4}-?\d\d-?\d\d[\d_T:.-]*)")


def shares(paths: Paths, instances: int, **detail: object) -> list[Partition]:
    paths.check_followable()
    return one_each(instances, folders=paths.folders(), **detail)


def starting_at(partitions: list[Partition], cursors: Iterable[object]) -> list[Partition]:
    """Partitions whose readers, given no cursor, open at the one that is their detail's "start"."""
    pairs = zip(partitions, cursors, strict=False)
    return [each._replace(detail=each.detail | {"start": cursor}) for each, cursor in pairs]


def one_each(instances: int, **detail: object) -> list[Partition]:
    """A partition for each instance. Its reader picks its own among the files or rows that come."""
    return [
        Partition(f"{index} of {instances}", 1, {"index": index, "of": instances, **detail})
        for index in range(instances)
    ]


def cursors_of(positions: Sequence[Position]) -> list[Any]:
    """Of partitions from `one_each`: the cursors that their readers would open at, or None."""
    return [cursor or partition.detail.get("start") for partition, cursor, _ in positions]


def moved_to(
    positions: Sequence[Position], cursors: Sequence[Any], **changes: object
) -> list[Position]:
    """What takes the place of partitions from `one_each`, given each new instance's cursor."""
    detail = positions[0].partition.detail
    common = {name: detail[name] for name in detail.keys() - {"index", "of", "start"}}
    partitions = one_each(len(cursors), **common | changes)
    return [Position(*pair, False) for pair in zip(partitions, cursors, strict=True)]


def watch_paths(paths: Paths, logs: bool, notify: Callable[[], None], first: bool) -> Watch:
    patterns = paths.patterns()
    for path, pattern in patterns:
        if first and not pattern and not os.path.exists(path):
            warn(f"{path} does not exist yet: waiting for it")
    return Watch((patterns, logs), lambda: _Changes(patterns, logs), notify)


def status(file: str | int) -> os.stat_result | None:
    try:
        return system.status(file)
    except OSError:
        return None


def signature(found: os.stat_result | None) -> Signature | None:
    return found and (found.st_ino, found.st_size, found.st_mtime_ns, system.changed_ns(found))


def rotated_from(path: str) -> str | None:
    """`app.log` for `app.log.1`, `app.log.2.gz` or `app.log-20240131`."""
    folder, name = os.path.split(unpacked_name(path))
    found = _ROTATED.fullmatch(name)
    return found and os.path.join(folder, found[1])


class Listing:
    """Unlike `Paths.files`, it expects files to come and go while it looks."""

    def __init__(self, patterns: Patterns, logs: bool) -> None:
        self.files: dict[str, os.stat_result] = {}
        self.folders: dict[str, os.stat_result | None] = {}
        """Each as it was before it was listed."""
        self.rotated: dict[str, os.stat_result] = {}
        """With `logs`, the files that no path stands for, but that are named as rotated ones."""
        for path, pattern in patterns:
            self._note(fixed_folder(path, pattern))
            if pattern is None:
                self._walk(path, ())
                continue
            for folder in glob.glob(os.path.dirname(pattern) + "/", recursive=True):
                self._note(os.path.normpath(folder))
            for match in sorted(glob.glob(pattern, recursive=True)):
                if not match.endswith(_UNFINISHED) or pattern.endswith(_UNFINISHED):
                    self._walk(os.path.normpath(match), ())
        if len(patterns) > 1:
            self.files = {path: self.files[path] for path in first_spellings(self.files)}
        if logs:
            self._find_rotated({path for path, _ in patterns} | self.files.keys())

    def _note(self, folder: str) -> None:
        self.folders.setdefault(folder, status(folder))

    def _walk(self, path: str, above: tuple[object, ...]) -> None:
        with naming(path), suppress(FileNotFoundError, NotADirectoryError):
            found = system.status(path)
            if above and system.is_hidden(found):
                return
            if stat.S_ISREG(found.st_mode):
                self.files.setdefault(path, found)
            elif stat.S_ISDIR(found.st_mode) and (found.st_dev, found.st_ino) not in above:
                self.folders.setdefault(path, found)
                for name in sorted(os.listdir(path)):
                    if not name.startswith(".") and not name.endswith(_UNFINISHED):
                        self._walk(os.path.join(path, name), (*above, (found.st_dev, found.st_ino)))

    def _find_rotated(self, logs: set[str]) -> None:
        for folder in {os.path.dirname(path) for path in logs}:
            for path in entries(folder):
                if path not in self.files and rotated_from(path) in logs:
                    found = status(path)
                    if found and stat.S_ISREG(found.st_mode):
                        self.rotated[path] = found


def entries(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return []


class Stats(Probe):
    """Watches the paths or descriptors that a function gives."""

    def __init__(self, files: Callable[[], Iterable[str | int]]) -> None:
        self._files = files

    def look(self) -> object:
        return [signature(status(file)) for file in self._files()]


class _Changes(Probe):
    """Polls the folders and the files changed last, and lists everything only now and then."""

    def __init__(self, patterns: Patterns, logs: bool) -> None:
        self._patterns, self._logs = patterns, logs
        self._all: dict[str, Signature | None] = {}
        self._polled: dict[str, Signature | None] = {}
        self._count = 0
        self._due = 0.0
        self._pace = Pace()

    def look(self) -> object:
        stale = time.monotonic() >= self._due
        for path, before in self._polled.items():
            if (now := signature(status(path))) != before:
                if path in self._all:
                    self._all[path] = self._polled[path] = now
                    self._count += 1
                else:
                    stale = True
        if stale:
            self._pace.run(self._list)
        return self._count

    def _list(self) -> None:
        began, recent = time.thread_time(), time.time_ns() - COARSE_NS
        listing = Listing(self._patterns, self._logs)
        files = listing.files | listing.rotated
        found = {path: signature(each) for path, each in files.items()}
        self._count += found != self._all
        self._all = found
        self._polled = {path: signature(each) for path, each in listing.folders.items()}
        active = sorted(files, key=lambda path: -files[path].st_mtime_ns)[:ACTIVE_FILES]
        self._polled |= {path: found[path] for path in active if self._logs}
        times = [system.changed_ns(each) for each in listing.folders.values() if each]
        unsure = any(0 < changed - recent < 2 * COARSE_NS for changed in times)
        self._due = 0 if unsure else time.monotonic() + max(1, 400 * (time.thread_time() - began))
