"""The reader of a followed `files` dataset: it gives each file once, when it is whole.

A file is known by its inode, which a rename keeps and which picks its instance. A copy has another
inode, so every instance also notes what each file is like, and whose it is.
"""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from granules import DatasetError
from granules.plugin import Batch, Reader, system
from granules_plugins.datasets.follow.cursors import Layers, layered, merged, relocated
from granules_plugins.datasets.follow.listing import (
    Listing,
    Signature,
    signature,
    status,
    watch_paths,
)
from granules_plugins.datasets.follow.log_file import WINDOW, OpenFile
from granules_plugins.datasets.follow.watcher import Pace
from granules_plugins.datasets.paths import Paths

HANDY = 16  # a file is much work, and nothing else happens to an instance during its round
TAG = 8  # bytes
RETRY = 0.25  # seconds, since nothing shows when a writer closes a file
OTHERS, OURS, GIVEN = range(3)


class _Seen(NamedTuple):
    signature: Signature | None
    tag: bytes
    likeness: bytes  # a hash of its name, its size and its first and last bytes
    since: float


class NewFileReader(Reader):
    """Its cursor has, by tag, each file's likeness, time of writing and state."""

    def __init__(
        self,
        paths: Paths,
        share: dict[str, Any],
        settle: float,
        cursor: Any,
        notify: Callable[[], None],
    ) -> None:
        self._patterns, self._folders = paths.patterns(), paths.folders()
        self._share, self._settle, self._notify = share, settle, notify
        saved = _current(cursor or share.get("start") or {"layers": (), "missing": b""})
        self._layers: Layers = saved["layers"]
        self._missing: bytes = saved["missing"]
        self._roots: list[bytes] = saved.get("roots", [])
        self._files: dict[bytes, tuple[bytes, int, int]] = merged(self._layers)
        self._seen: dict[str, _Seen] = {}
        self._ready: OrderedDict[str, _Seen] = OrderedDict()
        self._pace, self._news = Pace(), True
        self._watch = watch_paths(paths, False, self._heard, cursor is None and not share["index"])

    def _heard(self) -> None:
        self._news = True
        self._notify()

    def read(self, limit: int | None) -> Batch:
        if scanned := self._news or not self._ready:
            self._watch.again(self._pace.run(self._scan))
        records: list[Path] = []
        while self._ready and len(records) < (HANDY if limit is None else limit):
            path, seen = self._ready.popitem(last=False)
            if signature(status(path)) != seen.signature:
                scanned = False
            elif (file := self._files[seen.tag])[2] != GIVEN:
                self._files[seen.tag] = file = *file[:2], GIVEN
                self._layers = layered(self._layers, {seen.tag: file})
                records.append(Path(path))
        cursor = {"layers": self._layers, "missing": self._missing, "roots": self._roots}
        return Batch(records, cursor, bool(self._ready) or not scanned)

    def close(self) -> None:
        self._watch.close()

    def _scan(self) -> None:
        self._news = False
        files = Listing(self._patterns, logs=False).files
        self._seen = {path: self._look(path, found) for path, found in files.items()}
        self._ready = OrderedDict(
            (path, seen) for path, seen in self._ready.items() if self._seen.get(path) is seen
        )
        missing = self._files.keys() - {seen.tag for seen in self._seen.values()}
        originals = {self._files[tag][0]: self._files[tag] for tag in missing}
        roots = [
            self._look(path if os.path.isdir(path) else folder, None).tag
            for (path, _), folder in zip(self._patterns, self._folders, strict=True)
        ]
        copied, self._roots = roots != self._roots, roots
        for path, seen in self._seen.items():
            written = files[path].st_mtime_ns
            known = self._files.get(seen.tag)
            # In the same folder, a file that is alike but was written later is a new one.
            if not known and (like := originals.get(seen.likeness)):
                known = like if copied or like[1] == written else None
            ours = int.from_bytes(seen.tag) % self._share["of"] == self._share["index"]
            state = known[2] if known else OURS if ours else OTHERS
            self._files[seen.tag] = seen.likeness, written, state
            if state == OURS and seen.signature and path not in self._ready:
                if (wait := self._wait(path, files[path], seen.since)) > 0:
                    self._watch.again(wait)
                else:
                    self._ready[path] = seen
        # One listing can miss a file that is being renamed, so it takes two to forget one.
        gone = missing.intersection(_tags(self._missing))
        for tag in gone:
            del self._files[tag]
        self._missing, self._layers = b"".join(sorted(missing - gone)), (dict(self._files),)

    def _look(self, path: str, found: os.stat_result | None) -> _Seen:
        if (seen := self._seen.get(path)) and seen.signature == signature(found):
            return seen
        inode, birth, ends = found.st_ino if found else 0, 0, b""
        try:
            with closing(OpenFile(path)) as file:
                inode, birth = file.identity
                if found:
                    ends = file.top(WINDOW) + file.read(max(found.st_size - WINDOW, 0), WINDOW)
        except (OSError, DatasetError) as error:
            if system.is_held(error):  # as during a copy: it is not given, and is looked at again
                self._watch.again(RETRY)
                return _Seen(None, _hash(os.fsencode(f"held {path}")), b"held", time.monotonic())
        name = relocated(path, self._folders, [""] * len(self._folders))
        likeness = _hash(os.fsencode(f"{name} {found and found.st_size} ") + ends)
        # The tag stays through a rename, unless a reused inode could not be told from one.
        tag = _hash(os.fsencode(f"{inode} {birth or path}"))
        return _Seen(signature(found), tag, likeness, time.monotonic())

    def _wait(self, path: str, found: os.stat_result, since: float) -> float:
        """The seconds until a file may be taken as whole."""
        busy = None
        with suppress(OSError), closing(OpenFile(path)) as file:
            busy = system.being_written(file.descriptor)
        if busy:
            return RETRY
        # A rename sets the time of change but not that of writing. So does a chmod in mid-copy,
        # which only a writer's open descriptor gives away.
        if busy is not None and found.st_size and system.changed_ns(found) > found.st_mtime_ns:
            return 0
        quiet = time.monotonic() - since
        if busy is not None:  # a local file, whose times are those of this machine's clock
            quiet = max(quiet, time.time() - found.st_ctime)
        return self._settle - quiet


def cursor_at_end(paths: Paths) -> dict[str, Any]:
    """A cursor, for any instance, past all the files that are whole now."""
    nothing = {"layers": (), "missing": b""}
    with closing(NewFileReader(paths, {"index": 0, "of": 1}, 0, nothing, lambda: None)) as reader:
        cursor = reader.read(sys.maxsize).cursor
    return cursor_past([cursor])


def cursor_past(cursors: Sequence[Any]) -> dict[str, Any]:
    """A cursor, for any instance, past the files that any of these has given, and no others."""
    cursors = [_current(cursor) for cursor in cursors if cursor]
    given = {
        tag: file
        for cursor in cursors
        for tag, file in merged(cursor["layers"]).items()
        if file[2] == GIVEN
    }
    # If only some have seen that the folder is a copy, the new readers must find that out again.
    roots = {tuple(cursor.get("roots", ())) for cursor in cursors}
    return {"layers": (given,), "missing": b"", "roots": [*roots.pop()] if len(roots) == 1 else []}


def _current(cursor: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had only the tags of the files given."""
    if "given" not in cursor:
        return cursor
    return {**cursor, "layers": (dict.fromkeys(_tags(cursor["given"]), (b"", 0, GIVEN)),)}


def _tags(joined: bytes) -> list[bytes]:
    return [joined[at : at + TAG] for at in range(0, len(joined), TAG)]


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=TAG).digest()
