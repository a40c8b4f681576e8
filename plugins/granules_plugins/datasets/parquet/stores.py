"""Where rows are kept: in one file, or in the parts of a folder.

Every file is written under a hidden name and then renamed, so none is ever seen without its
footer. A named writer's count of records takes effect in the same rename as its rows.
"""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

from granules import DatasetError
from granules.plugin import system
from granules_plugins.datasets.parquet.files import opened
from granules_plugins.datasets.parquet.joining import Joiner, Piece, empty_footer
from granules_plugins.datasets.parquet.places import ENDINGS
from granules_plugins.datasets.parquet.schemas import bare, common_schema
from granules_plugins.datasets.write.append import journal_of, lock, sync
from granules_plugins.datasets.write.replace import inherit

COUNTS = b"granules.writers"
"""The key, in a file's metadata, of each named writer's count."""
JOURNAL = ".granules"
_PART = re.compile(r"part-(\d{8,})\.parquet")


class Contents(NamedTuple):
    """What a footer says. A file that is not there has no columns."""

    schema: Any
    rows: int
    metadata: dict[bytes, bytes]

    @classmethod
    def of(cls, path: str | None) -> "Contents":
        if path is None or not os.path.exists(path) or not os.path.getsize(path):
            return cls(pa.schema([]), 0, {})
        with opened(path) as file:
            metadata = dict(file.metadata.metadata or {})
            metadata.pop(b"ARROW:schema", None)
            return cls(bare(file.schema_arrow), file.metadata.num_rows, metadata)


class Addition(NamedTuple):
    """The rows of one flush. `done` is how many the writer has stored before."""

    pieces: Iterable[Piece]
    schema: Any
    rows: int
    writer: str | None = None
    done: int = 0


class Store(ABC):
    def __init__(self, path: str, compression: str, place: str | None = None) -> None:
        """Errors name the `place`, if that is not the path."""
        self.path, self.compression, self.place = path, compression, place or path
        self.added = 0
        """How many additions have taken effect. One may have, though `add` raised."""

    @abstractmethod
    def folder(self) -> str:
        """Where its files lie."""

    @abstractmethod
    def state(self) -> tuple[Any, dict[str, int]]:
        """The schema, and the writers' counts."""

    @abstractmethod
    def add(self, addition: Addition) -> None:
        """It raises `ValueError` if the rows do not go with those that are there."""

    def counted(self, counts: dict[str, int], addition: Addition) -> dict[str, int]:
        if addition.writer is None:
            return counts
        if counts.get(addition.writer, 0) != addition.done:
            message = f"{self.place}: another process is writing as {addition.writer!r}"
            raise DatasetError(message, outage=True)
        return {**counts, addition.writer: addition.done + addition.rows}

    def rename(self, old: str, new: str) -> None:
        """The moment at which an addition takes effect."""
        self.added += 1  # first, since a cancel may interrupt just after the rename
        try:
            system.replace(old, new)
        except OSError:
            self.added -= 1
            raise


class FileStore(Store):
    """Each addition makes a new file, of the old one's row groups and its own."""

    _precious = False  # whether it held rows before this writer came

    def folder(self) -> str:
        return os.path.dirname(self.path)

    def state(self) -> tuple[Any, dict[str, int]]:
        old = Contents.of(self.path)
        self._precious = old.rows > 0
        return old.schema, json.loads(old.metadata.get(COUNTS, b"{}"))

    def add(self, addition: Addition) -> None:
        with _claimed(journal_of(self.path) + "-new") as new, ExitStack() as stack:
            old = Contents.of(self.path)
            counts = self.counted(json.loads(old.metadata.get(COUNTS, b"{}")), addition)
            whole = self._after(old, addition, stack)
            if addition.rows or not old.schema:
                self._install(new, whole, old.metadata, counts, self._precious)

    def replace(self, addition: Addition, counts: dict[str, int]) -> None:
        with _claimed(journal_of(self.path) + "-new") as new:
            self._install(new, addition, {}, counts, True)

    def create(self, addition: Addition, counts: dict[str, int]) -> None:
        """Makes the file. If another job has made it meanwhile, its rows are kept."""
        with _claimed(journal_of(self.path) + "-new") as new, ExitStack() as stack:
            old = Contents.of(self.path)
            known = json.loads(old.metadata.get(COUNTS, b"{}"))
            if counts.keys() & known.keys():  # it is this job's own, from before a recovery
                return
            whole = self._after(old, addition, stack)
            self._install(new, whole, old.metadata, known | counts, old.rows > 0)

    def _after(self, old: Contents, addition: Addition, stack: ExitStack) -> Addition:
        """The file's rows, and then the new ones. A file that may not be written is refused."""
        schema = common_schema(old.schema, addition.schema)
        kept = stack.enter_context(closing(self._kept(old.rows)))
        pieces = chain([*islice(kept, 1)], kept, addition.pieces)
        return Addition(pieces, schema, old.rows + addition.rows)

    def _kept(self, rows: int) -> Generator[Piece]:
        """The old file, which is closed once it has been copied, so that it can be replaced."""
        if rows:
            with open(self.path, "r+b") as file:
                yield Piece.whole(file)

    def _install(
        self,
        new: IO[bytes],
        whole: Addition,
        metadata: dict[bytes, bytes],
        counts: dict[str, int],
        durable: bool,
    ) -> None:
        if counts:
            metadata, durable = {**metadata, COUNTS: json.dumps(counts).encode()}, True
        inherit(new.name, self.path)
        footer = empty_footer(whole.schema, metadata)
        Joiner(new, self.place, footer, self.compression).join(whole.pieces)
        if durable:
            system.sync(new.fileno())
        self.rename(new.name, self.path)
        if durable:
            sync(self.folder())


class FolderStore(Store):
    """Each addition is a new part, which never changes, and which others may take away.

    So the counts and the last part's number are in a journal. Saving that commits the part, and
    whoever comes next gives the part its name if its writer did not live to.
    """

    def __init__(self, path: str, compression: str, place: str | None = None) -> None:
        super().__init__(path, compression, place)
        # It lies beside the folder if it can, since polars takes hidden files inside for parts.
        inside, parent = os.path.join(path, JOURNAL), os.path.dirname(path)
        closed = os.path.ismount(path) or (os.path.isdir(path) and not os.access(parent, os.W_OK))
        self.journal = inside if closed or os.path.exists(inside) else journal_of(path)

    def folder(self) -> str:
        return self.path

    def parts(self) -> list[str]:
        """Those that Granules wrote, in their order."""
        found = filter(None, map(_PART.fullmatch, self._names()))
        return [self._part(number) for number in sorted(int(match[1]) for match in found)]

    def state(self) -> tuple[Any, dict[str, int]]:
        counts = self._recover()[1]
        return self._last()[1].schema, counts

    def add(self, addition: Addition) -> None:
        with _claimed(f"{self.journal}-new") as journal:
            number, counts = self._recover()
            counts, durable = self.counted(counts, addition), addition.writer is not None
            last, old = self._last()
            schema = common_schema(old.schema, addition.schema)
            if last and not addition.rows and schema == old.schema:
                return
            own = _PART.fullmatch(os.path.basename(last or ""))
            number = max(number, int(own[1]) if own else 0) + 1
            self._write(self._hidden(number), addition._replace(schema=schema), durable)
            journal.write(json.dumps({"format": 1, "done": counts, "part": number}).encode())
            journal.flush()
            if durable:
                sync(journal.name, os.path.dirname(self.journal))
            self.rename(journal.name, self.journal)
        if durable:
            sync(os.path.dirname(self.journal))
        self._show(number)
        if durable:
            sync(self.path)
        if own and last and not old.rows:  # it only stood for an output with no rows
            with suppress(FileNotFoundError):
                system.remove(last)

    def _write(self, path: str, addition: Addition, durable: bool) -> None:
        with open(path, "wb", opener=_shared) as file:
            try:
                footer = empty_footer(addition.schema, {})
                Joiner(file, self.place, footer, self.compression).join(addition.pieces)
                if durable:
                    system.sync(file.fileno())
            except BaseException:
                system.remove(path)
                raise

    def _names(self) -> list[str]:
        return os.listdir(self.path) if os.path.exists(self.path) else []

    def _part(self, number: int) -> str:
        return os.path.join(self.path, f"part-{number:08}.parquet")

    def _hidden(self, number: int) -> str:
        return f"{self.journal}-part-{number}"

    def _last(self) -> tuple[str | None, Contents]:
        """The newest part has the widest types. Another program's file stands in for none."""
        files = self.parts() or [
            os.path.join(self.path, name)
            for name in sorted(self._names())
            if name.endswith(ENDINGS) and name[0] != "."
        ]
        for path in reversed(files):
            try:
                return path, Contents.of(path)
            except (DatasetError, FileNotFoundError):
                if os.path.exists(path):
                    raise
        return None, Contents.of(None)

    def _recover(self) -> tuple[int, dict[str, int]]:
        try:
            with open(self.journal, "rb") as file:
                state = json.load(file)
            number, counts = state["part"], state["done"]
        except FileNotFoundError:
            return 0, {}
        except (ValueError, KeyError, TypeError):
            raise DatasetError(f"{self.journal}: the journal is damaged", outage=True) from None
        self._show(number)
        return number, counts

    def _show(self, number: int) -> None:
        with suppress(FileNotFoundError):
            system.replace(self._hidden(number), self._part(number))


@contextmanager
def _claimed(path: str) -> Iterator[IO[bytes]]:
    """An empty file that one process has at a time, until it is renamed or the block ends."""
    while True:
        with open(path, "ab", opener=_shared) as file:
            lock(file.fileno())
            if _is_at(file, path):
                try:
                    file.truncate(0)  # what a killed writer left
                    file.seek(0)
                    yield file
                finally:
                    if _is_at(file, path):
                        system.remove(path)
                return


def _shared(path: str, flags: int) -> int:
    return system.open_file(path, flags, 0o666)


def _is_at(file: IO[bytes], path: str) -> bool:
    with suppress(FileNotFoundError):
        return os.fstat(file.fileno()).st_ino == os.stat(path).st_ino
    return False
