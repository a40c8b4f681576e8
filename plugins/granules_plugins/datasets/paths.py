"""Turns the files, folders and globs that a user names into files to read or write."""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple, TypeAlias

from granules import DatasetError
from granules.plugin import system
from granules_plugins.datasets.packing import damage, packing

PathArgument: TypeAlias = str | os.PathLike[str] | Sequence["PathArgument"]

# These mean something else in each process, even where they stand for a regular file.
_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
SLASHES = ("/", os.sep)
MOST_HASHED = 1 << 30  # bytes of one dataset
WIDEST_GAP = 1000  # between the numbers that `{index}` stands for: past it is a year or a date


class File(NamedTuple):
    path: str
    size: int
    modified: int

    @property
    def version(self) -> tuple[int, int]:
        return self.size, self.modified


class Paths:
    """The paths given to a dataset, tied to the directory that is current when it is built."""

    def __init__(self, kind: str, given: Iterable[PathArgument]) -> None:
        self._root = os.getcwd()
        self._names = [os.path.expanduser(name) for name in _flatten(given)]
        if not self._names:
            raise DatasetError(f"the {kind} dataset needs a file, a folder or a glob")

    def files(self) -> list[File]:
        """Each file once, in the order given. A folder's or a glob's files are sorted."""
        found = {file.path: file for name in self._names for file in self._expand(name)}
        return [found[path] for path in first_spellings(found)]

    def patterns(self) -> tuple[tuple[str, str | None], ...]:
        """Each name as an absolute path and, if it is a glob, as an absolute pattern."""
        found = []
        for name in self._names:
            path = str(Path(self._root, name))
            pattern = str(Path(glob.escape(self._root), name)) if _is_glob(name, path) else None
            found.append((path, pattern))
        return tuple(found)

    def folders(self) -> list[str]:
        """For each name, the deepest folder above it that no wildcard stands for."""
        return [fixed_folder(path, pattern) for path, pattern in self.patterns()]

    def digest(self, named: bool = False) -> str | None:
        """Of the files' bytes, or past `MOST_HASHED` their sizes and times, and perhaps names."""
        files, whole = self.files(), hashlib.sha256()
        large = sum(file.size for file in files) > MOST_HASHED
        for file in files:
            whole.update(os.fsencode(os.path.basename(file.path) * named) + b"/")
            if large:
                whole.update(b"%d %d/" % file.version)
                continue
            try:
                with open(file.path, "rb") as stream:
                    whole.update(hashlib.file_digest(stream, "sha256").digest())
            except OSError:  # whoever reads it will say why
                return None
        return whole.hexdigest()

    def exists(self) -> bool:
        """Whether any of the files is there. Paths that cannot be written count as there."""
        try:
            self.target(0)
        except DatasetError:
            return True
        ((path, pattern),) = self.patterns()
        return bool(os.path.exists(path) or self.numbered() or (pattern and glob.glob(pattern)))

    def numbered(self) -> list[tuple[int, str]]:
        """The files that are there for a path with `{index}`, each with its number."""
        return _numbered(self._root, self._names[0])

    def numbers_within(self, folders: str) -> list[int]:
        """For a path with `{index}`: the numbers whose names are in such folders, a level down."""
        if "{index}" not in (name := self._names[0]):
            return []
        pattern, form = _number_forms(name)
        above, last = os.path.split(pattern)
        matches = map(Path, glob.glob(os.path.join(above, folders, last), root_dir=self._root))
        found = (form.fullmatch(str(match.parent.parent / match.name)) for match in matches)
        return [int(each[1]) for each in found if each]

    def output(self, index: int) -> str:
        """The file that an instance writes. Its folder is made if need be."""
        folder = os.path.dirname(path := self.target(index))
        with naming(folder):
            os.makedirs(folder, exist_ok=True)
        return path

    def target(self, index: int) -> str:
        if len(self._names) > 1:
            raise DatasetError(f"a dataset that is written takes one path, not {len(self._names)}")
        name = self._names[0].replace("{index}", str(index))
        path = str(Path(self._root, name))
        if os.path.isdir(path) or name.endswith(SLASHES) or (_is_glob(name, path) and "*" in name):
            raise DatasetError(
                f"{path}: a folder or a glob cannot be written; name a file, "
                "with {index} in it for one per instance"
            )
        if path.startswith(_DESCRIPTORS) or (os.path.exists(path) and not os.path.isfile(path)):
            raise DatasetError(f"{path}: a pipe or a device cannot be written; name a file")
        return os.path.realpath(path)

    def check_followable(self) -> None:
        """What is followed may be yet to come, but the folder that will hold it must be there."""
        for path, pattern in self.patterns():
            if path.startswith(_DESCRIPTORS) or (
                os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
            ):
                raise _not_a_file(path)
            if not os.path.isdir(folder := fixed_folder(path, pattern)):
                raise DatasetError(f"{folder}: no such folder")

    def _expand(self, name: str) -> list[File]:
        path = str(Path(self._root, name))
        if path.startswith(_DESCRIPTORS):
            raise _not_a_file(path)
        if numbered := _numbered(self._root, name):
            return [file for _, each in numbered for file in _walk(each)]
        if not _is_glob(name, path):
            if files := list(_walk(path, named=True)):
                return files
            raise DatasetError(f"{path}: the folder has no files, or only hidden ones")
        matches = glob.glob(name, root_dir=self._root, recursive=True)
        paths = sorted((Path(self._root, match) for match in matches), key=lambda path: path.parts)
        if files := [file for match in paths for file in _walk(str(match))]:
            return files
        raise DatasetError(f"{path}: no file matches this pattern")


def first_spellings(paths: Iterable[str]) -> Iterator[str]:
    """Leaves out a path that names an earlier one's file by way of `..`, or in another case."""
    alike: dict[str, list[str]] = {}
    for path in paths:
        earlier = alike.setdefault(os.path.normpath(path).casefold(), [])
        with suppress(FileNotFoundError):
            if any(os.path.samefile(path, other) for other in earlier):
                continue
        earlier.append(path)
        yield path


def fixed_folder(path: str, pattern: str | None) -> str:
    """The deepest folder above a path that no wildcard stands for."""
    folder = os.path.dirname(path)
    while pattern and _is_glob(folder, folder):
        folder = os.path.dirname(folder)
    return folder


def _numbered(root: str, name: str) -> list[tuple[int, str]]:
    if "{index}" not in name:
        return []
    pattern, form = _number_forms(name)
    matches = glob.glob(pattern, root_dir=root)
    found: list[tuple[int, str]] = []
    for index, match in sorted((int(m[1]), m[0]) for x in matches if (m := re.fullmatch(form, x))):
        path = str(Path(root, match))
        if index <= (found[-1][0] if found else 0) + WIDEST_GAP and os.path.isfile(path):
            found.append((index, path))
    return found


def _number_forms(name: str) -> tuple[str, re.Pattern[str]]:
    """For a name with `{index}`: a glob, and an expression whose group is the number."""
    first, *rest = str(Path(name)).split("{index}")
    form = re.escape(first) + "(0|[1-9][0-9]*)" + r"(?:\1)".join(map(re.escape, rest))
    return "[0-9]*".join(map(glob.escape, [first, *rest])), re.compile(form)


def _is_glob(name: str, path: str) -> bool:
    return bool(set(os.path.splitdrive(name)[1]) & set("*?[")) and not os.path.lexists(path)


def compressed(path: str) -> bool:
    return packing(path) is not None


@contextmanager
def opened(path: str) -> Iterator[BufferedIOBase]:
    """The bytes of a file, unpacked if need be. A failure to read them names the file."""
    with naming(path):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for its writer
            raise _not_a_file(path)
        if compressed(path) and not status.st_size:  # which gzip would read as no data
            raise EOFError
        with (
            system.patiently(lambda: open(path, "rb", opener=system.open_file)) as file,
            packing(path).open(file) if compressed(path) else file as stream,
        ):
            yield stream


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Turns the errors of reading a file into one line that names it."""
    try:
        yield
    except FileNotFoundError:
        raise DatasetError(f"{path}: no such file or folder") from None
    except Exception as error:
        if cause := damage(path, error):
            raise DatasetError(f"{path}: {cause}", outage=True) from None
        if isinstance(error, OSError):
            raise DatasetError(f"{path}: {(error.strerror or str(error)).lower()}") from None
        raise


def _flatten(given: Iterable[PathArgument]) -> Iterator[str]:
    for item in given:
        if isinstance(item, str | bytes | os.PathLike):
            name = os.fsdecode(item)
            if not name or "\0" in name:
                raise DatasetError(f"{name!r} is not a path")
            yield name
        elif isinstance(item, set | frozenset):  # whose order differs between nodes
            yield from sorted(_flatten(item))
        elif isinstance(item, list | tuple):
            yield from _flatten(item)
        else:
            raise DatasetError(
                f"a path must be a string, a Path or a list of them, not {type(item).__name__}"
            )


def _walk(path: str, named: bool = False, above: tuple[object, ...] = ()) -> Iterator[File]:
    """The files at or under `path`. Links are followed, but not back to a folder `above`."""
    with naming(path):
        status = os.stat(path)
        identity = status.st_dev, status.st_ino
        if above and system.is_hidden(status):
            return
        if stat.S_ISREG(status.st_mode):
            yield File(path, status.st_size, status.st_mtime_ns)
        elif not stat.S_ISDIR(status.st_mode):
            if named:
                raise _not_a_file(path)
        elif identity not in above:
            for name in sorted(os.listdir(path)):
                if not name.startswith("."):
                    yield from _walk(os.path.join(path, name), above=(*above, identity))


def _not_a_file(path: str) -> DatasetError:
    return DatasetError(
        f"{path}: nodes cannot split or reopen a pipe or a device; save the data to a file first"
    )
