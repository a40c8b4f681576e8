"""Keeps track of a partition's followed files as they are made, rotated, copied and packed.

A `Log` stays with its inode for as long as that holds what was read. Otherwise it passes to a copy
with its own name or a rotated one, and the file that it leaves is a new one. A copy is made before
its original is truncated or removed, so a newcomer that may be one is held back for a while.
"""

import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from math import inf
from typing import Any

from granules.plugin import system
from granules_plugins.datasets.follow.cursors import Layers, layered, merged, relocated, short_name
from granules_plugins.datasets.follow.listing import (
    COARSE_NS,
    Listing,
    Signature,
    entries,
    rotated_from,
    signature,
    status,
)
from granules_plugins.datasets.follow.log_file import WINDOW, Log, OpenFile, open_file
from granules_plugins.datasets.follow.names import age, awaits_successor, original_names, related
from granules_plugins.datasets.paths import Paths, compressed

MOST_OPEN = 16
GRACE = 5.0  # seconds that a likely copy is held back, and a removed file is kept open


class Tracker:
    def __init__(self, paths: Paths, share: dict[str, int], lines: int, cursor: Any) -> None:
        self._patterns, self._share, self._lines = paths.patterns(), share, lines
        self._named = {path: at for at, (path, glob) in enumerate(self._patterns) if not glob}
        self._folders = paths.folders()
        self._logs = self._restored(cursor) if cursor else []
        self._layers: Layers = ()
        self._number()
        self._old: tuple[int, ...] | None = cursor["old"] if cursor else None
        self._open: dict[Log, OpenFile] = {}
        self._passed: dict[str, Signature | None] = {}  # not ours, for as long as they stay so
        self._waiting: dict[str, tuple[Signature | None, float]] = {}
        self._holds_back = True
        self._missed: dict[Log, float] = {}  # since when, while their folders kept changing
        self.strays: list[str | int] = []
        """The paths and descriptors of logs that the listing does not cover."""
        self._listed: dict[str, os.stat_result] = {}
        self.again: float | None = None
        """The seconds after which to scan again, even with no news."""

    def cursor(self) -> dict[str, Any]:
        return {"layers": self._layers, "old": self._old, "folders": self._folders}

    def absorb(self, cursors: Sequence[Any]) -> None:
        """Takes over the logs of all a stage's instances."""
        self._logs = [log for cursor in cursors for log in self._restored(cursor)]
        # Instances first look at different moments. A file is older than the job if all say so.
        olds = [set(cursor["old"]) for cursor in cursors if cursor["old"] is not None]
        self._old = tuple(sorted(set.intersection(*olds))) if olds else None

    def dealt(self, instances: int) -> list[dict[str, Any]]:
        """Its cursor as those of several instances, each with its own logs."""
        marks: list[dict[int, Any]] = [{} for _ in range(instances)]
        for log in self._logs:
            own = marks[self._lot(log.path, log.key) % instances]
            own[len(own)] = log.mark()
        return [self.cursor() | {"layers": (own,)} for own in marks]

    def advanced(self, log: Log) -> None:
        self._layers = layered(self._layers, {self._numbers[log]: log.mark()})

    def layout_before(self, log: Log) -> Any:
        """The layout of the latest file that a log's path was rotated to."""
        copies = (old for old in reversed(self._logs) if related(old.path, log.path))
        return next((old.layout for old in copies if old.layout), None)

    def _restored(self, cursor: dict[str, Any]) -> list[Log]:
        marks = cursor["files"] if "files" in cursor else merged(cursor["layers"]).values()
        paths = [relocated(mark[0], cursor.get("folders", ()), self._folders) for mark in marks]
        pairs = zip(marks, paths, strict=True)
        return [Log.restore(mark, path, short_name(path, self._folders)) for mark, path in pairs]

    def _number(self) -> None:
        self._numbers = {log: number for number, log in enumerate(self._logs)}
        self._layers = ({number: log.mark() for log, number in self._numbers.items()},)

    def file(self, log: Log) -> OpenFile | None:
        file = self._open.pop(log, None) or open_file(log.path)
        if file and file.identity != log.identity:
            file.close()
            return None
        if file:
            self._keep(log, file)
        return file

    def close(self) -> None:
        for log in self._logs:
            log.leave()
        while self._open:
            self._open.popitem()[1].close()

    def scan(self, hold_back: bool = True) -> list[Log]:
        """The logs that may have more to read, oldest first, perhaps without likely copies."""
        self.again, self._holds_back = None, hold_back
        # Losses are found first, so that the listing has any copy that was made before them.
        began = time.time_ns()
        lost = [log for log in self._logs if not self._in_place(log)]
        listing = Listing(self._patterns, logs=True)
        files = listing.files | listing.rotated
        if self._old is None:  # logs that were rotated before the job began are not wanted
            self._old = tuple(_sum(file) for file in _opened(list(listing.rotated)))
        removed = self._find_copies(self._find_renamed(lost, files))
        gone = {log for log in removed if not self._lingers(log)}
        gone -= self._may_be_moving(gone, files, began)
        for log in gone:
            log.leave()
            self._release(log)
        self._logs = [log for log in self._logs if log not in gone]
        self._admit(files, listing)
        self._listed = listing.files
        self._number()
        self.strays = [self._open[log].descriptor for log in removed if log in self._open]
        self.strays += [log.path for log in self._logs if log.path not in files][-MOST_OPEN:]
        present = (log for log in self._logs if log not in self._missed)
        return [log for log in present if log.drained != self._state(log)]

    def growing(self) -> frozenset[str]:
        """The origins that may gain records, by the last scan. Rotated and packed files do not."""
        files = self._listed
        names = {path: short_name(path, self._folders) for path in files}
        present = set(names.values())
        live = {
            path: name
            for path, name in names.items()
            if not compressed(path) and rotated_from(path) not in files
        }
        origins = {
            log.origin
            for log in self._logs
            if log.path in live and (log.name == live[log.path] or log.name not in present)
        }
        # Until a file has its first lines, nobody knows whose it is, so all instances wait for it.
        inodes = {log.identity[0] for log in self._logs}
        origins.update(
            name
            for path, name in live.items()
            if files[path].st_ino not in inodes
            and path not in self._passed
            and self._owns(path, self._share["index"])
        )
        missing = (path for path in self._named if path not in files and not os.path.isdir(path))
        origins.update(short_name(path, self._folders) for path in missing if self._owns(path, 0))
        origins.update(
            log.name
            for log in self._logs
            if log.name not in present
            and awaits_successor(log.name, short_name(log.path, self._folders))
        )
        return frozenset(origins)

    def rest(self) -> None:
        """Closes the rotated files that it has read, if they would hinder the next rotation."""
        if system.OPEN_HOLDS_NAME:
            for log in [log for log in self._open if rotated_from(log.path)]:
                stray = self._open[log].descriptor in self.strays
                if log.drained == self._state(log) and not stray:
                    self._release(log)

    def _state(self, log: Log) -> Signature | None:
        file = self._open.get(log)
        return signature(status(file.descriptor if file else log.path))

    def _keep(self, log: Log, file: OpenFile) -> None:
        self._open[log] = file
        if len(self._open) > MOST_OPEN:
            self._release(next(iter(self._open)))

    def _release(self, log: Log) -> None:
        if file := self._open.pop(log, None):
            file.close()

    def _in_place(self, log: Log) -> bool:
        now = signature(status(log.path))
        if now is None or now[0] != log.identity[0]:
            return False
        if now == log.drained:
            return True
        file = self.file(log)
        return file is not None and log.fits(file, self._lines)

    def _find_renamed(self, lost: list[Log], files: dict[str, os.stat_result]) -> list[Log]:
        """Moves logs to the new names of their files, and returns the others."""
        listed, beside = _by_inode(files), cache(lambda folder: _by_inode(_stats(folder)))
        left = []
        for log in lost:
            inode = log.identity[0]
            for file in _opened(listed[inode] or beside(os.path.dirname(log.path))[inode]):
                if file.identity == log.identity and log.fits(file, self._lines):
                    log.move(file.path, file.identity)
                    break
            else:
                left.append(log)
        return left

    def _find_copies(self, lost: list[Log]) -> list[Log]:
        """Moves logs to copies of their files, and returns the others.

        A copy may be packed or renamed during the search, which is then made again.
        """
        taken = {log.identity for log in self._logs}
        searched: dict[Log, list[str]] = {}
        found: set[Log] = set()
        todo = lost
        while todo:
            beside, again = cache(_by_original), []
            for log in todo:
                named = beside(os.path.dirname(log.path))
                near = {*named[log.path], *named[rotated_from(log.path) or log.path]}
                # A packed copy may be half made, so the shortest name comes first.
                paths = sorted(near, key=lambda path: (len(path), path))
                paths = [path for path in paths if related(path, log.path)]
                if paths == searched.get(log):
                    continue
                searched[log] = paths
                if self._adopt(log, paths, taken):
                    found.add(log)
                else:
                    again.append(log)
            todo = again
        return [log for log in lost if log not in found]

    def _adopt(self, log: Log, copies: list[str], taken: set[tuple[int, int]]) -> bool:
        for whole, paths in (True, [log.path, *copies]), (False, copies):
            for file in _opened([path for path in paths if os.path.isfile(path)]):
                if file.identity in taken or file.key(self._lines) != log.key:
                    continue
                if log.fits(file, self._lines) or (
                    not whole and _sum(file) not in (self._old or ()) and _cut_back(log, file)
                ):
                    self._release(log)
                    taken.discard(log.identity)
                    taken.add(file.identity)
                    log.move(file.path, file.identity)
                    return True
        return False

    def _may_be_moving(
        self, gone: set[Log], files: dict[str, os.stat_result], began: int
    ) -> set[Log]:
        """A listing can miss a file that is renamed meanwhile, which would then pass for new."""
        listed, now = _by_inode(files if gone else {}), time.monotonic()
        missed, self._missed = self._missed, {}
        for log in gone:
            folder, since = status(os.path.dirname(log.path)), missed.get(log, now)
            changing = folder is not None and folder.st_mtime_ns > began - COARSE_NS
            # One that is still where it was listed has been written over, and has not moved.
            places = filter(None, map(status, listed[log.identity[0]]))
            stays = any(found.st_ino == log.identity[0] for found in places)
            if changing and not stays and now < since + GRACE:
                self._missed[log] = since
                self._soon(2 * COARSE_NS / 1e9)
        return set(self._missed)

    def _lingers(self, log: Log) -> bool:
        """Whether a file that left its folder is still open here, and may be for its writer."""
        file = self._open.get(log)
        if file is None or not log.fits(file, self._lines):
            return False
        found = os.fstat(file.descriptor)
        quiet = time.time() - system.changed_ns(found) / 1e9
        if log.drained == signature(found) and abs(quiet) > GRACE:
            return False
        self.again = GRACE
        return True

    def _admit(self, files: dict[str, os.stat_result], listing: Listing) -> None:
        known = {(log.path, log.identity[0]) for log in self._logs}
        taken = {log.identity for log in self._logs}
        alike: dict[tuple[int, str | None], list[Log]] = defaultdict(list)

        def note(log: Log) -> None:
            for name in log.path, rotated_from(log.path):
                alike[log.key, name].append(log)

        for log in self._logs:
            note(log)
        self._passed = {p: was for p, was in self._passed.items() if was == signature(files.get(p))}
        self._waiting = {path: was for path, was in self._waiting.items() if path in files}
        first = len(self._logs)
        # An original is admitted before any copy of it, but the older of two files is read first.
        for path in sorted(files, key=len):
            now = signature(files[path])
            blank = not files[path].st_size and path in listing.rotated
            if (path, files[path].st_ino) in known or path in self._passed or blank:
                continue
            for file in _opened([path]):
                if file.identity[0] != files[path].st_ino:  # rotated since it was listed
                    self.again = 0
                    del self._logs[first:]
                    return
                key = file.key(self._lines)
                if key is None and files[path].st_size:  # its first line may never get an end
                    self._soon(file.wait() or inf)
                    key = file.key(self._lines)
                if key is None or file.identity in taken:
                    continue
                originals = [log for name in original_names(path) for log in alike[key, name]]
                rotated = path in listing.rotated
                if not self._owns(path, key) or (rotated and _sum(file) in (self._old or ())):
                    self._passed[path] = now
                elif not self._held_back(file, now, originals, rotated):
                    taken.add(file.identity)
                    self._logs.append(
                        log := Log(path, file.identity, key, short_name(path, self._folders))
                    )
                    note(log)
                    self.file(log)
        self._logs[first:] = sorted(
            self._logs[first:],
            key=lambda log: (files[log.path].st_mtime_ns, age(log.path), log.path),
        )

    def _owns(self, path: str, key: int) -> bool:
        return self._lot(path, key) % self._share["of"] == self._share["index"]

    def _lot(self, path: str, key: int) -> int:
        """A log that is named keeps its instance. Others go by what no rotation changes.

        With event time they stay `together`: another instance's watermark may be past a successor.
        """
        lot = 0 if self._share.get("together") else key
        return self._named.get(path, self._named.get(rotated_from(path) or "", lot))

    def _held_back(
        self, file: OpenFile, now: Signature | None, alike: list[Log], rotated: bool
    ) -> bool:
        if not any(self._may_copy(file, log) for log in alike):
            return False
        if rotated:  # beside an original that lives on it is a backup, and never wanted
            return True
        was, since = self._waiting.get(file.path, (None, 0.0))
        if was != now:
            since = time.monotonic()
            self._waiting[file.path] = now, since
        left = since + GRACE - time.monotonic()
        if left > 0:
            self._soon(left)
        return left > 0 and self._holds_back

    def _soon(self, delay: float) -> None:
        self.again = delay if self.again is None else min(delay, self.again)

    def _may_copy(self, file: OpenFile, log: Log) -> bool:
        if not related(file.path, log.path):
            return False
        original = self.file(log)
        return (
            original is None
            or original.top(WINDOW).startswith(file.top(WINDOW))
            or not log.fits(original, self._lines)  # truncated this moment
        )


def _opened(paths: list[str]) -> Iterator[OpenFile]:
    for path in paths:
        if file := open_file(path):
            with closing(file):
                yield file


def _stats(folder: str) -> dict[str, os.stat_result]:
    return {path: found for path in entries(folder) if (found := status(path))}


def _by_inode(files: dict[str, os.stat_result]) -> dict[int, list[str]]:
    paths = defaultdict(list)
    for path, found in files.items():
        paths[found.st_ino].append(path)
    return paths


def _by_original(folder: str) -> dict[str, list[str]]:
    copies = defaultdict(list)
    for path in entries(folder):
        for original in original_names(path):
            copies[original].append(path)
    return copies


def _sum(file: OpenFile) -> int:
    return zlib.crc32(file.read(file.hole(), WINDOW))


def _cut_back(log: Log, copy: OpenFile) -> bool:
    """Moves a log to the end of a copy that lacks the last lines read from the original."""
    if not log.offset or copy.read(log.offset - 1, 1):
        return False
    size = 0
    while chunk := copy.read(size, 1 << 20):
        size += len(chunk)
    if size >= WINDOW and zlib.crc32(copy.top(WINDOW)) != log.top:
        return False
    log.advance(size, copy.top(WINDOW), copy.read(max(size - WINDOW, 0), WINDOW))
    return True
