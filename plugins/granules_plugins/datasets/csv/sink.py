"""Writing CSV."""

import datetime
import numbers
import re
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from granules import DatasetError
from granules_plugins.datasets.csv.cells import guard
from granules_plugins.datasets.csv.layout import DELIMITERS, Options, find_layout
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.packing import unpacked_name
from granules_plugins.datasets.records import blaming_output, converted, keys, listed, quoted
from granules_plugins.datasets.write.sink import LineSink

_BREAK = re.compile("[\r\n]").search
_SCALARS = numbers.Number, Decimal, datetime.date, datetime.time, PurePath, UUID


class CsvSink(LineSink):
    """Appends rows. The first sink to write gives the file its header, and the others follow it."""

    def __init__(self, file: TextFile, writer: str | None, options: Options) -> None:
        super().__init__(file, writer, self._row)
        self._options = options
        self._names: tuple[str, ...] = ()
        tabs = unpacked_name(file.path).lower().endswith(".tsv")
        self._use(options.delimiter or ("\t" if tabs else ","))

    def _use(self, delimiter: str) -> None:
        self._delimiter = delimiter
        # Whatever a reader might take for the delimiter, padding or a comment is quoted too.
        empty = "|^$" if delimiter == " " else ""
        self._awkward = re.compile(
            f'["\r\n{re.escape(DELIMITERS + delimiter)}]|^(\\s|#|%|//){empty}'
        ).search

    def write(self, records: Any) -> None:
        records = listed(self.file.path, records)
        if not self._names and (records or self._options.columns):
            try:
                self._settle(records)
            except BaseException:
                self._names = ()
                raise
        super().write(records)

    def heading(self) -> bytes:
        if not self._names or self._options.header is False:
            return b""
        return self.encode(dict(zip(self._names, self._names, strict=True)))

    def _settle(self, records: list[Any]) -> None:
        path = self.file.path
        names = self._options.columns or converted(path, records[:1], keys)[0]
        with self.output.locked() as descriptor:
            with blaming_output():
                if self.last_byte(descriptor) and self._adopt(names):
                    return
                if self._options.skip:
                    raise DatasetError(f"{path}: skip= is for a file that is there, not a new one")
            if odd := [name for name in names if not name or name != name.strip()]:
                raise DatasetError(
                    f"{path}: a column cannot be named {odd[0]!r}, which would not read back"
                )
            self._names = names
            converted(path, records, self.encode)  # bad records must not leave their header
            heading = self.heading() if self.last_byte(descriptor) else b""
            self.output.append(descriptor, self.frame(descriptor, heading, 0)[0], 0)

    def _adopt(self, names: tuple[str, ...]) -> bool:
        try:
            layout = find_layout(self.file, self._options)
        except DatasetError as doubt:
            # A first row of just these names is the header, whatever it looks like.
            layout = find_layout(self.file, self._options._replace(header=True))
            if set(layout.names) != set(names):
                raise doubt from None
        self._names = layout.names
        if layout.names:
            self._use(layout.dialect.delimiter)
        return bool(layout.names)

    def _row(self, record: Any) -> str:
        names = self._names
        if type(record) is not dict or len(record) != len(names):
            self._check(record)
        try:
            cells = [_text(record[name]) for name in names]
        except KeyError:
            self._check(record)
            raise
        delimiter, awkward = self._delimiter, self._awkward
        if self._options.quoting is False:
            if not "".join(cells).strip() or re.search(
                f"[\r\n{re.escape(delimiter)}]", "".join(cells)
            ):
                raise ValueError("an empty row, a delimiter or a line end needs quoting=True")
            return delimiter.join(cells)
        # Or a reader might take a lone cell for several, or one row for two.
        every = (
            " " in cells[0] if len(cells) == 1 else delimiter in "\t|" and _BREAK("".join(cells))
        )
        cells = ['"' + c.replace('"', '""') + '"' if every or awkward(c) else c for c in cells]
        if not any(cells):  # or it would be an empty row, which readers leave out
            cells[0] = '""'
        return delimiter.join(cells)

    def _check(self, record: Any) -> None:
        given = keys(record)
        if unknown := [key for key in given if key not in self._names]:
            raise ValueError(f"no column {unknown[0]!r}; the file has {quoted(self._names)}")
        if missing := [name for name in self._names if name not in given]:
            raise ValueError(f"it lacks the column {missing[0]!r}; give None for an empty cell")


def _text(value: object) -> str:
    if isinstance(value, str):
        return guard(value)
    if value is None:
        return ""
    if isinstance(value, _SCALARS) or getattr(value, "shape", None) == ():
        return str(value) if isinstance(value, numbers.Number) else guard(str(value))
    raise ValueError(f"a cell cannot hold a {type(value).__name__}; convert it to a string")
