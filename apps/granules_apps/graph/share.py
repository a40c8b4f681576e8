"""From one member's lines of an edge list, or of a list of vertices, to arrays.

pyarrow parses many lines at once. Only a block that it refuses is gone through line by line, to
pass over what is harmless or to name what is wrong.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from granules_apps.arrays import Array, chunks_of
from granules_apps.graph.edges import (
    COMMENT,
    COMMENT_AMONG_NAMES,
    Listing,
    is_leading,
    split_names,
)
from granules_plugins.datasets.csv.cells import is_word, number, readings

BYTES_AT_ONCE = 512 << 10
"""Few calls of the parser, yet the text stays in the cache while it is looked over."""

_ID = re.compile(r"[+-]?[0-9]{1,30}")
_PLAIN = re.compile(r"[-+.0-9eE]+")
_MAYBE_COMMENT = re.compile(rb"[\s,;|\"][#%]")


class Summary(NamedTuple):
    """What the other members must know of one's share."""

    problem: tuple[int, str] | None
    negative: bool
    huge: bool


class Share:
    """One member's run of lines, which come as blocks of text.

    Ids are kept as signed numbers with the same bits. `huge` says that some were 2**63 or more.
    """

    def __init__(self, listing: Listing, blocks: Iterable[str]) -> None:
        self.listing = listing
        self.places, self.weighted, self.delimiter, self.decimal, self.skip, *_ = listing
        self.width = len(self.places) - self.weighted
        self.lines = 0
        self.problem: tuple[int, str] | None = None
        self.negative = self.huge = False
        self._columns: list[list[Any]] = [[] for _ in self.places]
        self._top: list[bytes] = []  # lines that may prove to lie above the data
        waiting: list[bytes] = []
        for block in blocks:
            data = block.encode()
            if b"\r" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            data += b"" if data.endswith(b"\n") else b"\n"
            if len(self._top) < self.skip:
                *held, data = data.split(b"\n", self.skip - len(self._top))
                self._top += held
                self.lines += len(held)
            waiting.append(data)
            if sum(map(len, waiting)) >= BYTES_AT_ONCE:
                self.lines, waiting = self._parse(waiting, self.lines), []
            if self.problem:
                return
        self.lines = self._parse(waiting, self.lines)

    def finish(self, before: int) -> Summary:
        """Parses the first lines too, now that it is known how many come `before` the share."""
        skip = max(self.skip - before, 0)
        later, self._columns = self._columns, [[] for _ in self.places]
        self._parse([b"".join(line + b"\n" for line in self._top[skip:])], skip)
        for column, rest in zip(self._columns, later, strict=True):
            column += rest
        problem = self.problem and (before + self.problem[0], self.problem[1])
        return Summary(problem, self.negative, self.huge)

    def take(self) -> tuple[list[Any], Array]:
        """Each column of vertices, and the weights. Names are in Arrow's chunked arrays."""
        columns, self._columns = self._columns, []
        weights = np.concatenate([np.empty(0), *(columns.pop() if self.weighted else ())])
        if self.listing.named:
            return [pa.chunked_array(parts, pa.large_string()) for parts in columns], weights
        return [np.concatenate([np.empty(0, np.int32), *parts]) for parts in columns], weights

    def _parse(self, blocks: list[bytes], before: int) -> int:
        """Returns the number of lines up to the end of the blocks."""
        data = b"".join(blocks)
        lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        if not data or self._at_once(data, lines):
            return before + lines
        if len(blocks) == 1:
            self._one_by_one(data.decode().split("\n"), before)
            return before + lines
        for block in blocks:
            before = self._parse([block], before)
            if self.problem:
                break
        return before

    def _at_once(self, data: bytes, lines: int) -> bool:
        named = self.listing.named
        marked = b"#" in data or b"%" in data
        loose = named or not is_leading(self.places)  # a comment could pass for an edge
        if marked and loose and _MAYBE_COMMENT.search(b"\n" + data):
            return False
        if not named and any(x in data and b"0" + x in data for x in (b"x", b"X")):
            return False  # pyarrow would read it as hexadecimal
        if self.delimiter is None:
            if b'"' in data and (named or b"\t" in data):
                return False
            data = _single_spaced(data)
        for kind in [pa.large_string()] if named else [pa.int64(), pa.uint64()]:
            if (table := self._read(data, kind)) is not None:
                break
        else:
            return False
        if b'"' in data and len(table) != lines:  # an open quote has swallowed lines
            return False
        ends, weights = table.columns[: self.width], table.columns[self.width :]
        weights = [chunks_of(column, np.float64) for column in weights]
        if not all(p.min() >= 0 and p.max() < np.inf for parts in weights for p in parts):
            return False
        if named:
            from pyarrow import compute

            ends = [compute.utf8_trim_whitespace(column) for column in ends]
            if not all(compute.min(compute.binary_length(column)).as_py() for column in ends):
                return False
            ends = [column.chunks for column in ends]
        else:
            ends = [chunks_of(column, np.int64) for column in ends]
            signed = any(part.min() < 0 for parts in ends for part in parts)
            if not signed:
                ends = [list(map(_narrowed, parts)) for parts in ends]
            self.huge |= signed and kind == pa.uint64()
            self.negative |= signed and kind == pa.int64()
        for column, parts in zip(self._columns, ends + weights, strict=True):
            column += parts
        return True

    def _read(self, data: bytes, kind: pa.DataType) -> pa.Table | None:
        names = [f"f{place}" for place in self.places]
        types = dict(zip(names, [kind] * self.width + [pa.float64()], strict=False))
        try:
            return arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, autogenerate_column_names=True
                ),
                arrow_csv.ParseOptions(delimiter=self.delimiter or " "),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=names,
                    null_values=[],
                    decimal_point=self.decimal or ".",
                ),
            )
        except (pa.ArrowInvalid, pa.ArrowKeyError):
            return None

    def _one_by_one(self, lines: list[str], before: int) -> None:
        named = self.listing.named
        ends: list[Any] = []
        weights = []
        for at, line in enumerate(lines, before + 1):
            if (COMMENT_AMONG_NAMES if named else COMMENT).match(line):
                continue
            try:
                if named:
                    found, delimiter = self._names(line), self.delimiter
                else:
                    found, delimiter = _cells(line, self.delimiter, self.places[0])
                cells = [found[place] if place < len(found) else None for place in self.places]
                if None in cells[: self.width] or (named and "" in cells[: self.width]):
                    raise ValueError(f"an edge needs a source and a target, not {line[:40]!r}")
                ends += (cell if named else self._id(cell or "") for cell in cells[: self.width])
                if self.weighted:
                    weights.append(self._weight(cells[2], delimiter))
            except ValueError as error:
                self.problem = at, str(error)
                return
        for at, column in enumerate(self._columns):
            if at == self.width:
                column.append(np.array(weights))
            elif named:
                column.append(pa.array(ends[at :: self.width], pa.large_string()))
            else:
                ids = np.array(ends[at :: self.width], np.uint64).view(np.int64)
                column.append(ids if self.negative or self.huge else _narrowed(ids))

    def _names(self, line: str) -> list[str]:
        if line.lstrip().startswith(("#", "%")) and not self.listing.hashtags:
            raise ValueError(
                f"{line[:40]!r} could be a comment or start with a name; "
                f"put a space after its {line.lstrip()[0]}, or pass names=True"
            )
        return split_names(line, self.delimiter)

    def _id(self, cell: str) -> int:
        value = int(cell) if _ID.fullmatch(cell) else _whole(cell)
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"the vertex {value} does not fit in 64 bits")
        self.negative |= value < 0
        self.huge |= value >= 2**63
        return value % 2**64

    def _weight(self, cell: str | None, delimiter: str | None) -> float:
        if not cell:
            column = self.places[2] + 1
            raise ValueError(f"the edge has no weight in column {column}; without weights, use bfs")
        values = readings(cell)
        if len(values) > 1:
            mark = self.decimal or ("." if "." in cell else "," if delimiter == ";" else None)
            if mark is None:
                low, high = sorted(values)
                raise ValueError(f"the weight {cell!r} could be {low:g} or {high:g}; write one")
            values = {value for value in values if value == number(cell, mark)}
        if not values:
            raise ValueError(f"a weight must be a finite number such as 0.5, not {cell[:40]!r}")
        if min(values) < 0:
            raise ValueError(f"the weight {cell} is negative")
        return min(values)


def _cells(line: str, usual: str | None, first: int) -> tuple[list[str], str | None]:
    """A line's cells, and its delimiter, which in files that were joined may not be the usual."""
    for delimiter in usual, ",", ";", "|", None, usual:
        if '"' in line:
            text = line if delimiter else " ".join(line.split())
            cells = next(
                csv.reader([text[:100_000]], delimiter=delimiter or " ", skipinitialspace=True)
            )
        else:
            cells = (line if first else line.partition("#")[0]).split(delimiter)
        cells = [cell.partition("#")[0].strip() for cell in cells]
        if len(cells) > max(first, 1) and _PLAIN.fullmatch(cells[first]):
            break
    return cells, delimiter


def _whole(cell: str) -> int:
    """An id that was saved as a float, such as 12.0, unless that may have lost digits."""
    if len(cell) <= 30 and _PLAIN.fullmatch(cell) and (value := number(cell, ".")) is not None:
        digits, _, exponent = cell.lower().partition("e")
        exact = abs(value) < 2**53 and 0 <= int(exponent or 0) <= len(digits.partition(".")[2])
        if exact and value.is_integer():
            return int(value)
    if len(cell) <= 30 and not _PLAIN.fullmatch(cell):  # its digits may be grouped, as in 2,004
        whole = [value for value in readings(cell) if value.is_integer() and abs(value) < 2**53]
        if len(whole) == 1:
            return int(whole[0])
    cure = "; if vertices have names, pass names=True" if is_word(cell) else ""
    raise ValueError(f"a vertex must be a whole number, not {cell[:40]!r}{cure}")


def _narrowed(ids: Array) -> Array:
    """Ids that are not negative, in half the memory if they fit."""
    return ids.astype(np.int32) if ids.max(initial=0) < 2**31 else ids


def _single_spaced(data: bytes) -> bytes:
    """The text with one space between cells, and none before the first."""
    data = data.replace(b"\t", b" ").lstrip(b" ")
    codes = np.frombuffer(data, np.uint8)
    spaces = codes == ord(" ")
    spare = spaces[1:] & (spaces[:-1] | (codes[:-1] == ord("\n")))
    return data[:1] + codes[1:][~spare].tobytes() if spare.any() else data
