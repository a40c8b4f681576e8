"""The reader of a followed `files` dataset: each file once, when it is whole."""

import fcntl
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any

from granules.plugin import Batch, Reader
from granules_plugins.datasets.follow.listing import (
    Listing,
    Signature,
    identity,
    signature,
    status,
    watch_paths,
)
from granules_plugins.datasets.paths import Paths

HANDY = 16  # a file is much work, and nothing else happens to an instance during its round
TAG = 8  # bytes
RETRY = 0.25  # seconds, since nothing shows when a writer closes a file


class NewFileReader(Reader):
    """Its cursor has a tag for each file that it has given and that is still there."""

    def __init__(
        self,
        paths: Paths,
        share: dict[str, int],
        settle: float,
        cursor: Any,
        notify: Callable[[], None],
    ) -> None:
        self._patterns, self._share, self._settle = paths.patterns(), share, settle
        self._given = dict.fromkeys(_tags(cursor["given"] if cursor else b""))
        self._missing = set(_tags(cursor["missing"] if cursor else b""))
        self._known: dict[str, tuple[Signature | None, bytes, float]] = {}
        self._ready: deque[tuple[str, bytes]] = deque()
        self._watch = watch_paths(paths, False, notify, cursor is None and not share["index"])

    def read(self, limit: int | None) -> Batch:
        if scanned := not self._ready:
            self._scan()
        records: list[Path] = []
        while self._ready and len(records) < (HANDY if limit is None else limit):
            path, tag = self._ready.popleft()
            if signature(status(path)) != self._known[path][0]:
                scanned = False
            elif tag not in self._given:
                self._given[tag] = None
                records.append(Path(path))
        cursor = {"given": b"".join(self._given), "missing": b"".join(sorted(self._missing))}
        return Batch(records, cursor, bool(self._ready) or not scanned)

    def close(self) -> None:
        self._watch.close()

    def _scan(self) -> None:
        before, self._known = self._known, {}
        for path, found in Listing(self._patterns, logs=False).files.items():
            known = before.get(path)
            if known is None or known[0] != signature(found):
                known = signature(found), _tag(path, found), time.monotonic()
            _, tag, since = self._known[path] = known
            ours = int.from_bytes(tag) % self._share["of"] == self._share["index"]
            if ours and tag not in self._given:
                if (wait := self._wait(path, found, since)) > 0:
                    self._watch.again(wait)
                else:
                    self._ready.append((path, tag))
        # One listing can miss a file that is being renamed, so it takes two to forget one.
        missing = self._given.keys() - {tag for _, tag, _ in self._known.values()}
        for tag in missing & self._missing:
            del self._given[tag]
        self._missing = missing - self._missing

    def _wait(self, path: str, found: os.stat_result, since: float) -> float:
        """The seconds until a file may be taken as whole."""
        busy = being_written(path)
        if busy:
            return RETRY
        # A rename sets the time of change but not that of writing. So does a chmod in mid-copy,
        # which only a writer's open descriptor gives away.
        if busy is not None and found.st_size and found.st_ctime_ns > found.st_mtime_ns:
            return 0
        quiet = time.monotonic() - since
        if busy is not None:  # a local file, whose times are those of this machine's clock
            quiet = max(quiet, time.time() - found.st_ctime)
        return self._settle - quiet


def _tags(joined: bytes) -> list[bytes]:
    return [joined[at : at + TAG] for at in range(0, len(joined), TAG)]


def _tag(path: str, found: os.stat_result) -> bytes:
    """Stays the same through a rename, unless a reused inode could not be told from one."""
    inode, birth = found.st_ino, 0
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        pass
    else:
        inode, birth = identity(descriptor)
        os.close(descriptor)
    return blake2b(os.fsencode(f"{inode} {birth or path}"), digest_size=TAG).digest()


def being_written(path: str) -> bool | None:
    """Linux refuses a read lease on a file that is open for writing. None if it cannot tell."""
    if sys.platform != "linux":
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        # A writer that comes while the lease is held sends a signal: let it be one that is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        # NFS answers the same whenever it has no delegation, but it has no inode generations.
        return True if identity(descriptor)[1] else None
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False
