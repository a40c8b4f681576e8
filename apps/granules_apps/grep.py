"""grep: the nodes search pieces of files, and the host hands on what they find in order.

The host asks for only a few pieces ahead of the one that is being used. So memory stays flat
whatever matches, and a slow reader holds the search back.
"""

from __future__ import annotations

import glob
import io
import os
import re
import stat
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import compress, count, islice
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import granules
from granules import DatasetError, GranulesError, NoSubscriber, Task, dataset
from granules_apps.jobs import attending
from granules_plugins.datasets.packing import damage, packing

if TYPE_CHECKING:
    from granules import Context, Runtime

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

STDIN = "/dev/stdin"
PIECE = 1 << 20
AHEAD = 3  # batches for each core
OPENING = 8 << 10  # the cost of opening a file, in bytes searched
_SPACE = r"[^\S\x1c-\x1f\x85\xa0\u2007\u202f]"
_GRAPH = rf"(?!{_SPACE})[^\x00-\x1f\x7f-\x9f\udc80-\udcff]"
_CLASSES = {
    "alnum": r"[^\W_]",
    "alpha": r"[^\W\d_]",
    "blank": r"[ \t\u1680\u2000-\u2006\u2008-\u200a\u205f\u3000]",
    "cntrl": r"[\x00-\x1f\x7f-\x9f\u2028\u2029]",
    "digit": "[0-9]",
    "graph": _GRAPH,
    "print": r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\udc80-\udcff]",
    "punct": rf"(?![^\W_]){_GRAPH}",
    "space": _SPACE,
    "xdigit": "[0-9A-Fa-f]",
}
# In a set, `\]` is a bracket as in Python if the set goes on, and else a backslash that ends it.
_ESCAPE_OR_SET = re.compile(
    r"\\.|\[(\^?+)(\]?+(?:\[:\w+:\]|\[[.=].[.=]\]|\\[^]]|\\\](?=(?:\\.|\[:|\[\]|[^[])*?\])|[^]])*+)\]"
)
_ELEMENT = re.compile(r"\[[.=](.)[.=]\]|(\\.)|\\\Z")
_CLASS = re.compile(r"\[:(\w+):\]")


class Match(NamedTuple):
    """A line, without its end. Bytes that are not UTF-8 are kept by `surrogateescape`."""

    path: str
    number: int
    line: str


class Piece(NamedTuple):
    """The lines of a file that start between two offsets, or `data` that the host has read."""

    path: str
    start: int
    end: int
    last: bool
    data: bytes | None = None
    error: str | None = None


class Found(NamedTuple):
    """What one piece holds. `lines` keep the CR of a CRLF, and `last` says that the file ends."""

    path: str
    last: bool
    matches: int = 0
    numbers: Iterable[int] = ()
    lines: Iterable[str] = ()
    length: int = 0
    binary: bool = False
    error: str | None = None


def grep(
    pattern: str,
    paths: Paths,
    runtime: Runtime | None = None,
    *,
    ignore_case: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Generator[Match, None, None]:
    """The lines that match, in order. `progress` is called with the lines searched so far.

    Without a `runtime` it starts one of its own. A bad pattern raises `GranulesError`, and a file
    that cannot be read `DatasetError`.
    """
    regex = compile_pattern(pattern, ignore_case)
    with (
        granules.Runtime() if runtime is None else nullcontext(runtime) as rt,
        closing(scan(regex, paths, rt, progress=progress)) as pieces,
    ):
        for found in pieces:
            if found.error:
                raise DatasetError(f"{found.path}: {found.error}")
            for number, line in zip(found.numbers, found.lines, strict=True):
                yield Match(found.path, number, line.removesuffix("\r"))


def compile_pattern(pattern: str, ignore_case: bool = False) -> re.Pattern[str]:
    """Python's syntax, and what it would misread of `grep -E`: `[[:digit:]]`, `\\<`, `\\>`."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            translated = _ESCAPE_OR_SET.sub(_translate, pattern).replace("\n", "|")
            return re.compile(translated, re.IGNORECASE if ignore_case else 0)
    except (re.error, OverflowError, RecursionError) as error:
        raise GranulesError(f"bad pattern {pattern!r}: {getattr(error, 'msg', error)}") from None


def _translate(found: re.Match[str]) -> str:
    if not found[2]:
        return {r"\<": r"\b(?=\w)", r"\>": r"\b(?<=\w)"}.get(found[0], found[0])
    if re.fullmatch(r":\w+:", found[2]) and found[2][1:-1] in (*_CLASSES, "lower", "upper"):
        raise re.error(f"a class is written [{found[0]}]")
    members = _ELEMENT.sub(lambda one: one[2] or re.escape(one[1] or "\\"), found[2])
    if not (names := _CLASS.findall(members)):
        return f"[{found[1]}{members}]"
    choices = []
    for name in names:
        if name in ("lower", "upper"):  # no letter beyond the first 2**17 has a case
            letters = filter(getattr(str, f"is{name}"), map(chr, range(1 << 17)))
            choices.append(f"[{''.join(letters)}]")
        elif name in _CLASSES:
            choices.append(_CLASSES[name])
        else:
            raise re.error(f"there is no class [:{name}:]")
    if rest := _CLASS.sub("", members):
        choices.append(f"[\\{rest}]" if rest.startswith("^") else f"[{rest}]")
    return f"(?:(?!{'|'.join(choices)}).)" if found[1] else f"(?:(?={'|'.join(choices)}).)"


def scan(
    regex: re.Pattern[str],
    paths: Paths,
    runtime: Runtime,
    *,
    count_only: bool = False,
    output: os.stat_result | None = None,
    progress: Callable[[int], object] | None = None,
) -> Generator[Found, None, None]:
    """What each piece holds, in order, with lines numbered in their file. `output` is not read."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    batches = _batches(piece for path in paths for piece in _named(os.fspath(path), output))
    before = total = 0
    with closing(_in_order(runtime, Search(regex, count_only), batches)) as answers:
        for answer in answers:
            for found in answer:
                yield found._replace(numbers=map(before.__add__, found.numbers))
                before = 0 if found.last else before + found.length
                total += found.length
            if progress:
                progress(total)


class Search(Task):
    """Answers each numbered batch of pieces."""

    def __init__(self, regex: re.Pattern[str], count_only: bool) -> None:
        self.regex, self.count_only, self.folder = regex, count_only, os.getcwd()

    def run(self, ctx: Context) -> None:
        for number, pieces in ctx.read("pieces", 1):
            found = [_search(self.regex, self.folder, piece, self.count_only) for piece in pieces]
            ctx.report((number, found))


def _in_order(
    runtime: Runtime, search: Search, batches: Iterable[list[Piece]]
) -> Generator[list[Found], None, None]:
    topic, size = f"grep-{os.urandom(8).hex()}", runtime.cores
    pieces = dataset("stream", topic + "-{index}")
    job = runtime.submit(search, instances=size, datasets={"pieces": pieces})
    with attending(job, None):
        streams = [runtime.stream(f"{topic}-{index}") for index in range(size)]
        reports, numbered = iter(job), enumerate(batches)
        early: dict[int, list[Found]] = {}
        asked = 0
        for due in count():
            for number, batch in islice(numbered, due + AHEAD * size - asked):
                try:
                    streams[number % size].publish((number, batch))
                except NoSubscriber:
                    job.result()  # raises the cause
                    raise
                asked += 1
            if due == asked:
                break
            while due not in early:
                early.update([next(reports)])
            yield early.pop(due)
        job.stop()
        job.result()


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.end - piece.start + OPENING
        if size >= PIECE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _named(name: str, output: os.stat_result | None) -> Iterator[Piece]:
    name = STDIN if name == "-" else name
    matches = [] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    if "**" in name:  # which has gone through the folders already
        matches = [match for match in matches if not os.path.isdir(match)]
    for path in matches or [name]:
        yield from _pieces(path, output)


def _pieces(path: str, output: os.stat_result | None) -> Iterator[Piece]:
    try:
        status = os.stat(0 if path == STDIN else path)
        if stat.S_ISDIR(status.st_mode):
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if not entry.is_symlink() and (entry.is_file() or entry.is_dir()):
                    yield from _pieces(entry.path, output)
        elif output and stat.S_ISREG(status.st_mode) and os.path.samestat(status, output):
            raise OSError("input file is also the output")
        elif path == STDIN:  # opening it anew would fail for a socket, and rewind a file
            with open(0, "rb", closefd=False) as file:
                yield from _read_through(path, file)
        elif packing(path) or not status.st_size or path.startswith(("/dev/", "/proc/")):
            with packing(path).open(path) if packing(path) else open(path, "rb") as file:
                yield from _read_through(path, file)
        else:
            for at in range(0, status.st_size, PIECE):
                yield Piece(path, at, min(at + PIECE, status.st_size), at + PIECE >= status.st_size)
    except Exception as error:
        cause = damage(path, error) or getattr(error, "strerror", None)
        if not cause and not isinstance(error, OSError):
            raise
        yield Piece(path, 0, 0, True, error=cause or str(error))


def _read_through(path: str, file: io.BufferedIOBase) -> Iterator[Piece]:
    """The pieces of a file that nodes cannot split. What precedes an error is searched too."""
    held, at = bytearray(), 0
    try:
        while chunk := file.read1(PIECE):
            held += chunk
            if len(held) >= PIECE and b"\n" in chunk:
                cut = held.rindex(b"\n") + 1
                yield Piece(path, at, at + cut, False, bytes(held[:cut]))
                del held[:cut]
                at += cut
    except Exception:
        yield Piece(path, at, at + len(held), False, bytes(held))
        raise
    yield Piece(path, at, at + len(held), True, bytes(held))


def _search(regex: re.Pattern[str], folder: str, piece: Piece, count_only: bool) -> Found:
    if piece.error:
        return Found(piece.path, piece.last, error=piece.error)
    try:
        data = _read(folder, piece) if piece.data is None else piece.data
    except OSError as error:
        return Found(piece.path, piece.last, error=error.strerror)
    if not piece.start and data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return Found(piece.path, piece.last, error="is UTF-16 text; save it as UTF-8")
    text = data.decode("utf-8" if piece.start else "utf-8-sig", "surrogateescape")
    lines = text.split("\n")
    if not lines[-1]:
        lines.pop()
    bare = [line.removesuffix("\r") for line in lines] if "\r" in text else lines
    numbers = list(compress(range(1, len(lines) + 1), map(regex.search, bare)))
    found = Found(piece.path, piece.last, len(numbers), length=len(lines), binary=b"\0" in data)
    if count_only:
        return found
    return found._replace(numbers=numbers, lines=[lines[number - 1] for number in numbers])


def _read(folder: str, piece: Piece) -> bytes:
    with open(os.path.join(folder, piece.path), "rb") as file:
        if piece.start:
            file.seek(piece.start - 1)
            file.readline(piece.end - piece.start + 1)  # the rest of an earlier piece's line
        data = file.read(max(piece.end - file.tell(), 0))
        return data if not data or data.endswith(b"\n") else data + file.readline()
