"""The rows of a CSV file as lists of cells, and the places between them."""

import io
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec, module_from_spec
from itertools import chain
from typing import Any, NamedTuple

from granules import DatasetError
from granules_plugins.datasets.csv.cells import MAYBE_GUARDED
from granules_plugins.datasets.lines.blocks import MOST_DELIMITERS, Block, TextFile

LONGEST_CELL = 64 << 20
_PLAIN_QUOTES = "; if quotes are plain text in this file, pass quoting=False"


def _own_parser() -> Any:
    """A second instance of the standard library's parser.

    Its limit on a cell, 128 Ki characters, is state of the module. Raising it in the shared
    instance would change it for the user's program, whose process a node may be part of.
    """
    spec = find_spec("_csv")
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(LONGEST_CELL)
    return module


_parser = _own_parser()
ParseError: type[Exception] = _parser.Error


class Dialect(NamedTuple):
    delimiter: str
    padded: bool = False
    """Whether spaces after a delimiter belong to it."""
    comment: re.Pattern[str] | None = None
    """Finds where a comment starts in a line."""
    tabs: bool = False
    """Whether tabs count as spaces."""
    quoting: bool | None = None
    """Whether quotes enclose cells. None: they do, unless that would join rows that look whole."""

    @property
    def may_join_rows(self) -> bool:
        """Files with tabs or pipes often have no quoting, and then two stray quotes join rows."""
        return not self.quoting and self.delimiter in "\t|"


def parse(lines: Iterable[str], dialect: Dialect) -> Any:
    """A `csv.reader`, which raises `ParseError`."""
    return _parser.reader(
        lines,
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.padded,
        quoting=_parser.QUOTE_NONE if dialect.quoting is False else _parser.QUOTE_MINIMAL,
        strict=True,
    )


def within_limits(size: int) -> bool:
    """Whether text of that length is sure to have no cell or row that is too long."""
    return size <= min(_parser.field_size_limit(), MOST_DELIMITERS)


class Rows:
    """Parses from a place onward. Iterate over `reader`, which raises `ParseError`.

    Set `unparsed` to 0 after a row, at least once in each block: that keeps a row within its limit.
    """

    def __init__(
        self,
        file: TextFile,
        dialect: Dialect,
        start: int,
        end: int | None,
        blocks: Iterator[Block] | None = None,
    ) -> None:
        """`blocks` are those from `start` on, if the caller has begun to read them."""
        self.file, file.delimiters = file, file.delimiters or dialect.delimiter
        self.fed = 0
        """The lines up to the end of the block that is being parsed."""
        self.comments: list[int] = []
        """For each comment that was cut off, the lines that came before it."""
        self.unparsed = 0
        """The characters fed since a row last ended."""
        self.guarded = False
        """Whether a cell may have been written by `guard`."""
        self._delimiters = 0
        self._earlier: list[str] = []
        self.start, self._dialect = start, dialect
        self._blocks = file.blocks(start, end)
        self._block: Block | None = None
        self._lines: list[str] = []
        lines = chain.from_iterable(map(self._feed, blocks or self._blocks))
        self.reader = parse(lines, dialect)

    def _feed(self, block: Block) -> list[str]:
        self._delimiters *= self.unparsed > 0
        if not self.unparsed:
            self._earlier = []
        self._earlier += self._lines  # a row may have begun there
        self.unparsed += len(block.text)
        if self.unparsed > 1 << 20:
            self._delimiters += block.text.count(self._dialect.delimiter)
            if self._delimiters > MOST_DELIMITERS:
                raise self.file.too_wide(self.line_number(self.fed))
        self._block = block
        self.guarded = self.guarded or bool(MAYBE_GUARDED.search(block.text))
        self._lines = io.StringIO(block.text, newline="").readlines()
        if comment := self._dialect.comment:
            for at, found in enumerate(map(comment.search, self._lines)):
                if found:
                    self._lines[at] = found.string[: found.start()]
                    self.comments.append(self.fed + at)
        if self._dialect.tabs:
            self._lines = [" ".join(line.split()) for line in self._lines]
        self.fed += len(self._lines)
        return self._lines

    @property
    def place(self) -> int:
        """Where the next row starts."""
        if self._block is None:
            return self.start
        left = self.fed - self.reader.line_num
        return self._block.offset_after(len(self._lines) - left) if left else self._block.end

    @property
    def ended(self) -> bool:
        return self._block is not None and self._block.last and self.fed == self.reader.line_num

    def is_empty(self, row: list[str]) -> bool:
        """Whether the row just parsed is only delimiters and spaces. Quotes make it data."""
        if "".join(row).strip():
            return False
        return '"' not in self._lines[self.reader.line_num - self.fed - 1]

    def text(self, lines: int) -> str:
        """The row just parsed, which follows the first `lines`, as the file has it."""
        before = self.fed - len(self._lines)
        first, end = lines - before, self.reader.line_num - before
        found = self._lines[first:end] if first >= 0 else self._earlier[first:] + self._lines[:end]
        return "".join(found).rstrip("\r\n")

    def check_joined(self, row: list[str], lines: int) -> None:
        """Checks a row of several lines, which follows the first `lines`."""
        delimiter = self._dialect.delimiter
        if not self._dialect.may_join_rows or len(row) < 2:
            return
        parts = re.split("[\r\n]+", delimiter.join(row))
        if any(part.count(delimiter) != len(row) - 1 for part in parts):
            return
        text = self.text(lines)
        if not (text.startswith('"') and text.rstrip().endswith('"') and f'"{delimiter}"' in text):
            raise self.file.error(
                self.line_number(lines),
                f"quotes join {len(parts)} lines that each look like a row; pass quoting=False "
                "if quotes are plain text in this file, or quoting=True if this is one row",
            )

    def line_number(self, lines: int) -> int:
        """The number in the file of the line that follows the first `lines` parsed here."""
        return self.file.line_number(self.start) + lines

    def unfinished(self, error: Exception) -> bool:
        """Whether a `ParseError` only means that the rest of a quoted cell is yet to be written."""
        return self.file.growing and "end of data" in str(error)

    def place_after(self, lines: int) -> int:
        """The place after the first `lines` of an excerpt, which is one block."""
        return self._block.offset_after(lines) if self._block else self.start

    def explain(self, error: Exception, lines: int) -> DatasetError:
        """The message for a `ParseError` in the row that follows the first `lines`."""
        line = self.line_number(lines)
        more = self.reader.line_num - lines - 1
        if "end of data" in str(error):
            cause = "a quote opens in this row and is never closed" + _PLAIN_QUOTES
        elif "field limit" in str(error):
            cause = (
                f"a cell is longer than the limit of {LONGEST_CELL:,} characters; "
                "is a quote left unclosed?"
            )
        elif more:
            cause = f"a quote opens in this row and is not closed rightly on line {line + more}"
            cause += _PLAIN_QUOTES
        else:
            cause = "text follows a closing quote" + _PLAIN_QUOTES
        return self.file.error(line, cause)

    def close(self) -> None:
        self._blocks.close()
