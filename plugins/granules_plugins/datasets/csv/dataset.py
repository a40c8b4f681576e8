"""The `csv` dataset."""

from collections.abc import Sequence
from functools import partial

from granules import DatasetError
from granules.plugin import Partition, Sink
from granules_plugins.datasets.csv.cells import unguard
from granules_plugins.datasets.csv.layout import Options, find_layout
from granules_plugins.datasets.csv.rows import Dialect, ParseError, Rows, row_starts
from granules_plugins.datasets.lines.blocks import UNDECODED, Excerpt
from granules_plugins.datasets.lines.partitions import Span, SpanReader, split, targets
from granules_plugins.datasets.options import refuse_unknown
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.text.base import LineDataset

_OPTIONS = [
    "columns",
    "delimiter",
    "encoding",
    "follow",
    "header",
    "on_malformed",
    "quoting",
    "skip",
]


class CsvDataset(LineDataset):
    """Delimited files. A record is a dict of strings, keyed by its file's header."""

    def __init__(
        self,
        *paths: PathArgument,
        delimiter: str | None = None,
        skip: int = 0,
        columns: Sequence[str] | None = None,
        header: bool | None = None,
        quoting: bool | None = None,
        encoding: str = "utf-8",
        on_malformed: str = "fail",
        follow: bool = False,
        **unknown: object,
    ) -> None:
        refuse_unknown("csv", unknown, _OPTIONS)
        if delimiter is not None and (
            not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'
        ):
            raise DatasetError(
                f"delimiter must be one character, and no quote or line end, not {delimiter!r}"
            )
        if isinstance(skip, bool) or not isinstance(skip, int) or skip < 0:
            raise DatasetError(f"skip must be a number of lines, not {skip!r}")
        for name, value in ("header", header), ("quoting", quoting):
            if not isinstance(value, bool | None):
                raise DatasetError(f"{name} must be True or False, not {value!r}")
        if header is False and columns is None:
            raise DatasetError("header=False needs columns=[...], to name the columns")
        super().__init__("csv", paths, encoding, on_malformed, follow)
        self._options = Options(delimiter, skip, _names(columns), header, quoting)
        self.telling_lines = 1 if columns else 2

    def spans(self, instances: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, offsets in targets(self.paths.files(), instances):
            text = self.text(file.path)
            layout = find_layout(text, self._options)
            whole = Span(text, layout.start, None, layout.plain())
            partitions += split(whole, file, offsets, partial(row_starts, whole, layout.dialect))
        return partitions

    def first_span(self, top: Excerpt) -> Span | None:
        layout = find_layout(top, self._options)
        below = top.data[layout.start :]
        if not layout.names or not (self._options.columns or below.strip(b",;| \t\r\n")):
            return None  # until a row is below it, a header may yet prove to be a title
        return Span(top, layout.start, None, layout.plain())

    def reader(self, span: Span, cursor: int | None) -> SpanReader:
        return RowReader(span, cursor, self._options.quoting)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.csv.sink import CsvSink

        return CsvSink(self.output(index), writer, self._options)


class RowReader(SpanReader):
    def __init__(self, span: Span, cursor: int | None, quoting: bool | None) -> None:
        super().__init__(span, cursor)
        self._file = span.file
        self._names: tuple[str, ...] = span.layout["names"]
        dialect = Dialect(span.layout["delimiter"], span.layout["padded"], quoting=quoting)
        self._rows = Rows(span.file, dialect, self.cursor, span.end)

    def step(self, limit: int) -> list[dict[str, str]]:
        rows, names, width, file = self._rows, self._names, len(self._names), self._file
        reader = rows.reader
        records: list[dict[str, str]] = []
        lines = reader.line_num
        stop = rows.unparsed = 0
        try:
            for row in reader:
                if file.damaged and UNDECODED.search("".join(row)):
                    self._refuse(lines, f"not {file.encoding} text")
                elif (len(row) == width > 0 and row[0].strip()) or self._is_record(row, lines):
                    if rows.guarded:
                        row = list(map(unguard, row))
                    records.append(dict(zip(names, row)))  # noqa: B905 (a keyword slows the call)
                lines += 1
                if lines != reader.line_num:
                    rows.check_joined(row, lines - 1)
                    lines = reader.line_num
                stop = stop or rows.fed
                if lines >= stop or len(records) == limit:
                    self.more = not rows.ended
                    break
            else:
                self.more = False
        except ParseError as error:
            if not rows.unfinished(error):
                raise rows.explain(error, lines) from None
            self.cursor, self.more = rows.place_after(lines), False
            return records
        self.cursor = rows.place
        return records

    def _is_record(self, row: list[str], lines: int) -> bool:
        """Judges a row of the wrong width, or whose first cell is blank."""
        width = len(self._names)
        if not width or self._rows.is_empty(row):
            return False
        if len(row) >= width and not "".join(row[width:]).strip():
            return True
        self._refuse(
            lines, f"the row has {len(row)} cell{'s' * (len(row) != 1)} instead of {width}"
        )
        return False

    def _refuse(self, lines: int, cause: str) -> None:
        file = self._file
        self.malformed(lambda: file.error(self._rows.line_number(lines), cause), file.lenient)

    def close(self) -> None:
        self._rows.close()
        super().close()


def _names(columns: Sequence[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = tuple(columns) if isinstance(columns, list | tuple) else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise DatasetError(f"columns must be a list of different names, not {columns!r}")
    return names
