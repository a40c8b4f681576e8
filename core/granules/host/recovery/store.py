"""A folder of checkpoints. This is format 3. Format 2 had the same files, and format 1
the first four.

    lock                   locked by the host that uses the folder
    checkpoint-00000007    a line of JSON with `format` and `sha256`, then a pickle of built-ins
    blobs/<sha256>         each large block, once, however many checkpoints have it
    read                   the job's identity, and how many reports the application has taken
    published              the same, and how many of its publishes the broker has
    applied                the same, and one more than the last checkpoint whose records are written
    effects                the same, for the last that has records or calls, which cannot be undone
    ended                  the same, for the last with which the job ended
    calls                  the calls and wakes that no checkpoint has yet
    advice                 the options that the job's last error named
    refused, refused-...   where sinks have refused records, and those that were set aside
    stream-...             the journals that a broker keeps

A file is written under another name, synced and renamed, and blobs come before the checkpoint that
names them. So a crash or a full disk at any moment leaves the earlier checkpoints whole.
"""

import hashlib
import json
import os
import pickle
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, Final

from granules.model.errors import CheckpointError
from granules.plugin import system

FORMAT: Final = 3
KEPT: Final = 2
_LOCK_PATIENCE: Final = 2.0  # a host that has just ended may not have let go yet

_in_use: set[tuple[int, Path]] = set()  # the system's lock does not keep a process from itself
_claiming = system.MainLock()


class Damaged(Exception):
    pass


class Store:
    """It holds the folder from when it is made until it is closed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._claim = folder, (os.getpid(), folder.resolve())
        self._lock: int | None = None
        self._sound: set[str] = set()  # blobs that this host has written or checked
        self._kept: dict[int, set[str]] = {}  # by checkpoint, its blobs
        self._bookmarks: list[Bookmark] = []
        deadline = time.monotonic() + _LOCK_PATIENCE
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            while not self._take():
                if time.monotonic() > deadline:
                    raise CheckpointError(f"{folder} is in use by another job or host")
                time.sleep(0.02)
            (folder / "blobs").mkdir(0o700, exist_ok=True)
            self._next = max(checkpoint_files(folder), default=-1) + 1
        except OSError as error:
            self.close()
            raise CheckpointError(f"{folder} cannot hold checkpoints: {error.strerror}") from None

    def bookmark(self, name: str, identity: str, least: int = 0) -> "Bookmark":
        self._bookmarks.append(bookmark := Bookmark(self.folder / name, identity, least))
        return bookmark

    def close_bookmarks(self) -> None:
        for bookmark in self._bookmarks:
            bookmark.close()

    def close(self) -> None:
        self.close_bookmarks()
        with _claiming:
            if self._lock is not None:
                os.close(self._lock)
                self._lock = None
                _in_use.discard(self._claim)

    def latest(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, or None in a new folder."""
        numbers = sorted(checkpoint_files(self.folder), reverse=True)
        self._sound.clear()
        for number in numbers:
            try:
                content = self._read(number)
                for name in content["blobs"]:
                    self.get(name)
            except Damaged as damage:
                warn(f"{self._file(number)} is damaged ({damage}), so the one before it is tried")
            else:
                self._kept = {number: set(content["blobs"])}
                for earlier in [n for n in numbers if n < number][: KEPT - 1]:
                    with suppress(Damaged):
                        self._kept[earlier] = set(self._read(earlier)["blobs"])
                return content
        if numbers:
            raise CheckpointError(
                f"no checkpoint in {self.folder} is whole: remove it to start again"
            )
        return None

    def get(self, name: str) -> bytearray:
        data = self._bytes(self.folder / "blobs" / name)
        if name not in self._sound and hashlib.sha256(data).hexdigest() != name:
            raise Damaged(f"the checksum of blob {name[:12]} is wrong")
        self._sound.add(name)
        return data

    def put(self, block: Any) -> str:
        name = hashlib.sha256(block).hexdigest()
        file = self.folder / "blobs" / name
        if name not in self._sound or not file.exists():
            _publish(file, [block])
            self._sound.add(name)
        return name

    def put_saved(self, saved: Any) -> tuple[bytes, list[str]] | None:
        """Stores the large blocks of a `Saved` pickle, if there is one, and gives their names."""
        return saved and (saved[0], [self.put(block) for block in saved[1]])

    def get_saved(self, stored: Any) -> Any:
        return stored and (stored[0], [pickle.PickleBuffer(self.get(name)) for name in stored[1]])

    def write(self, content: dict[str, Any]) -> int:
        """Commits a checkpoint, whose `"blobs"` have been `put`, and returns its number."""
        number = content["number"] = self._next
        data = pickle.dumps(content, 5)
        head = json.dumps({"format": FORMAT, "sha256": _checksum(data, FORMAT)})
        self._next += 1
        system.sync_path(self.folder / "blobs")
        try:
            _publish(self._file(number), [head.encode() + b"\n", data])
            system.sync_path(self.folder)
        except OSError:
            self._file(number).unlink(missing_ok=True)
            raise
        self._kept[number] = set(content["blobs"])
        self._kept = dict(sorted(self._kept.items())[-KEPT:])
        return number

    def recall(self, name: str) -> bytes:
        """A small file beside the checkpoints, which is empty if it is missing."""
        try:
            return bytes(self._bytes(self.folder / name))
        except Damaged:
            return b""

    def remember(self, name: str, data: bytes, durable: bool = True) -> None:
        _publish(self.folder / name, [data], durable)
        if durable:
            system.sync_path(self.folder)

    def extend(self, name: str, at: int, data: bytes) -> None:
        """Writes the end of a file, over what a failed write may have left."""
        with open(self.folder / name, "r+b", opener=_private) as file:
            file.truncate(at)
            file.seek(at)
            file.write(data)

    def prune(self) -> None:
        """Removes older checkpoints, and all that a failed write left."""
        needed = set().union(*self._kept.values())
        with suppress(OSError):
            for file in self.folder.iterdir():
                if (found := re.fullmatch(r"checkpoint-(\d+)(\.part)?", file.name)) and (
                    found[2] or int(found[1]) not in self._kept
                ):
                    file.unlink()
            for file in (self.folder / "blobs").iterdir():
                if re.fullmatch(r"[0-9a-f]{64}(\.part)?", file.name) and file.name not in needed:
                    self._sound.discard(file.name)
                    file.unlink()

    def _take(self) -> bool:
        with _claiming:
            if self._claim in _in_use:
                return False
            lock = system.open_file(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                taken = system.try_lock(lock, by_process=True)
            except OSError:
                os.close(lock)
                raise
            if not taken:
                os.close(lock)
                return False
            self._lock = lock
            _in_use.add(self._claim)
            return True

    def _file(self, number: int) -> Path:
        return self.folder / f"checkpoint-{number:08}"

    def _read(self, number: int) -> dict[str, Any]:
        version, data = verified(self._file(number), self._bytes(self._file(number)))
        content: dict[str, Any] = pickle.loads(data)
        return content | {"format": version}

    def _bytes(self, path: Path) -> bytearray:
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if system.is_foreign(file.fileno()):  # opening a pickle can run code
                    raise CheckpointError(f"{path} belongs to another user, and is not trusted")
                data = bytearray(status.st_size)
                file.readinto(data)
                return data
        except FileNotFoundError:
            raise Damaged(f"{path.name} is missing") from None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None


class Bookmark:
    """A count in a file. A write for each survives the host, if not the machine."""

    def __init__(self, path: Path, identity: str, least: int) -> None:
        self._path, self._prefix, self._lock = path, f"{identity} ".encode(), system.MainLock()
        self._file = open(path, "r+b", 0, opener=_private)  # noqa: SIM115
        self.count = max(least, count_in(self._file.read(100), identity))
        self._write()

    def advance(self, count: int, durable: bool = False) -> None:
        if count:
            self.count += count
            self._write(durable)

    def reach(self, count: int, durable: bool = False) -> None:
        self.advance(max(count - self.count, 0), durable)

    def close(self) -> None:
        """An open file can keep its folder from being removed. `advance` opens it again."""
        with self._lock:
            self._file.close()

    def _write(self, durable: bool = False) -> None:
        with self._lock, suppress(OSError):  # it is in each checkpoint too
            if self._file.closed:  # perhaps as Python exits, when the built-in `open` has gone
                self._file = FileIO(self._path, "r+", opener=system.open_file)
                if self._file.read(len(self._prefix)) != self._prefix:  # another job's by now
                    self._file.close()
                    return
            system.write_at(self._file.fileno(), b"%s%020d" % (self._prefix, self.count), 0)
            if durable:
                system.sync(self._file.fileno())

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()


def checkpoint_files(folder: Path) -> dict[int, Path]:
    """By their numbers."""
    names = (re.fullmatch(r"checkpoint-(\d+)", file.name) for file in folder.iterdir())
    return {int(found[1]): folder / found[0] for found in names if found}


def verified(file: Path, stored: bytes | bytearray) -> tuple[int, bytes | bytearray]:
    """The format and the pickle in the bytes of a checkpoint's file."""
    line, _, data = stored.partition(b"\n")
    try:
        head = json.loads(line)
        version, checksum = head["format"], head["sha256"]
    except (ValueError, KeyError, TypeError):
        raise Damaged("its first line cannot be read") from None
    whole = next((n for n in range(FORMAT, 0, -1) if _checksum(data, n) == checksum), None)
    if not whole and version not in range(1, FORMAT + 1):
        raise CheckpointError(
            f"{file} has format {version}, and this Granules reads up to {FORMAT}"
        )
    if version != whole:
        raise Damaged("its checksum is wrong")
    return version, data


def count_in(bookmark: bytes, identity: str) -> int:
    """The count in the bytes of a `Bookmark`, or 0 if they are not that job's."""
    stored = bookmark.removeprefix(f"{identity} ".encode())
    return int(stored) if len(stored) == 20 and stored.isdigit() else 0


def is_in_use(folder: Path) -> bool:
    """Whether a job holds the folder. It keeps none from it."""
    with _claiming:
        if (os.getpid(), folder.resolve()) in _in_use:
            return True  # and to close the file would release this process's lock
        try:
            with open(folder / "lock", "rb") as file:
                return system.is_locked(file.fileno())
        except FileNotFoundError:
            return False


def _checksum(data: bytes | bytearray, version: int) -> str:
    """It covers the format too, so damage to that number is not taken for another format."""
    digest = hashlib.sha256(b"granules %d\n" % version)
    digest.update(data)
    return digest.hexdigest()


def _private(path: str, flags: int) -> int:
    return system.open_file(path, flags | os.O_CREAT, 0o600)


def _publish(path: Path, blocks: Iterable[Any], durable: bool = True) -> None:
    part = path.with_name(path.name + ".part")
    try:
        with open(part, "wb", opener=_private) as file:
            for block in blocks:
                file.write(block)
            file.flush()
            if durable:
                system.sync(file.fileno())
        system.replace(part, path)
    except OSError:
        part.unlink(missing_ok=True)
        raise
