"""grep: threads or nodes search pieces of files, and the host hands on what they find in order.

The host asks for only a few pieces ahead of the one that is being used. So memory stays flat
whatever matches, and a slow reader holds the search back.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import granules
from granules import DatasetError
from granules_apps.grep.pattern import Pattern
from granules_apps.grep.pieces import Piece, batches
from granules_apps.grep.search import Found, Search
from granules_apps.grep.threads import on_threads

if TYPE_CHECKING:
    from granules import Runtime

__all__ = ["Match", "grep"]

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Starter: TypeAlias = "Callable[[], AbstractContextManager[Runtime]]"


class Match(NamedTuple):
    """A line, without its end. Bytes that are not UTF-8 are kept by `surrogateescape`."""

    path: str
    number: int
    line: str


def grep(
    pattern: str,
    paths: Paths,
    runtime: Runtime | None = None,
    *,
    ignore_case: bool = False,
    backtrack: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Generator[Match, None, None]:
    """The lines that match, in order. `progress` is called with the lines searched so far.

    Without a `runtime` it uses threads, and starts one only if that pays. `backtrack` allows what
    cannot be matched in linear time. A bad pattern raises `GranulesError`, and a file that cannot
    be read `DatasetError`.
    """

    def start() -> AbstractContextManager[Runtime]:
        return granules.Runtime() if runtime is None else nullcontext(runtime)

    search, searched = Search(Pattern(pattern, ignore_case, backtrack), True, True), 0
    with closing(scan(search, paths, start, nodes=runtime is not None)) as pieces:
        for found in pieces:
            if found.error:
                raise DatasetError(f"{found.path}: {found.error}")
            lines = found.text.decode(errors="surrogateescape").split("\n")[:-1]
            for number, line in zip(found.numbers, lines, strict=True):
                yield Match(found.path, number, line.removesuffix("\r"))
            if progress:
                progress(searched := searched + found.length)


def scan(
    search: Search,
    paths: Paths,
    start: Starter,
    *,
    nodes: bool,
    output: os.stat_result | None = None,
) -> Generator[Found, None, None]:
    """What each piece holds, in order, with lines numbered in their file. `output` is not read.

    `start` gives a runtime, which is used from the first piece on if `nodes` is true.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    work, before = batches((os.fspath(path) for path in paths), output), 0
    with closing(_answers(search, work, start, nodes)) as answers:
        for found in chain.from_iterable(answers):
            yield found._replace(numbers=map(before.__add__, found.numbers))
            before = 0 if found.last else before + found.length


def _answers(
    search: Search, work: Iterator[list[Piece]], start: Starter, nodes: bool
) -> Generator[list[Found], None, None]:
    if not nodes:
        if not (yield from on_threads(search, work)) or not (batch := next(work, None)):
            return
        work = chain([batch], work)

    from granules_apps.grep.nodes import on_nodes

    with start() as runtime:
        yield from on_nodes(runtime, search, work)
