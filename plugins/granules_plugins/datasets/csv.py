"""The `csv` dataset."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from granules import DatasetError
from granules.plugin import Dataset, Partition, Reader
from granules_plugins.datasets.csv_layout import Layout, Options, survey
from granules_plugins.datasets.csv_rows import ParseError, Rows, row_starts
from granules_plugins.datasets.options import refuse_unknown, text_encoding
from granules_plugins.datasets.paths import PathArgument, Paths
from granules_plugins.datasets.spans import Span, SpanReader, split, targets
from granules_plugins.datasets.textfile import TextFile

_OPTIONS = ["columns", "delimiter", "encoding", "header", "on_malformed", "skip"]


class CsvDataset(Dataset):
    """Delimited files. A record is a dict of strings, keyed by its file's header."""

    def __init__(
        self,
        *paths: PathArgument,
        delimiter: str | None = None,
        skip: int = 0,
        columns: Sequence[str] | None = None,
        header: bool | None = None,
        encoding: str = "utf-8",
        on_malformed: str = "fail",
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
        if not isinstance(header, bool | None):
            raise DatasetError(f"header must be True or False, not {header!r}")
        if header is False and columns is None:
            raise DatasetError("header=False needs columns=[...], to name the columns")
        if on_malformed not in ("fail", "skip"):
            raise DatasetError(f"on_malformed must be 'fail' or 'skip', not {on_malformed!r}")
        self._paths = Paths("csv", paths)
        self._encoding = text_encoding(encoding)
        self._options = Options(delimiter, skip, _names(columns), header)
        self._lenient = on_malformed == "skip"

    def partitions(self, instances: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, offsets in targets(self._paths.files(), instances):
            text = TextFile(file.path, self._encoding)
            layout, start = survey(text, self._options)
            whole = Span(text, start, None, layout)
            partitions += split(whole, file, offsets, partial(row_starts, whole, layout.dialect))
        return partitions

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        return RowReader(partition.detail, cursor, self._lenient)


class RowReader(SpanReader):
    """If `lenient`, it counts ragged rows in `skipped`, and logs the count when it is closed."""

    def __init__(self, span: Span, cursor: int | None, lenient: bool) -> None:
        super().__init__(span, cursor)
        layout: Layout = span.layout
        self.skipped = 0
        self._names = layout.names
        self._rows = Rows(span.file, layout.dialect, self.cursor, span.end)
        self._lenient = lenient
        self._first_skipped = ""

    def step(self, limit: int) -> list[dict[str, str]]:
        rows, names, width = self._rows, self._names, len(self._names)
        reader = rows.reader
        records: list[dict[str, str]] = []
        lines = reader.line_num
        stop = 0
        try:
            for row in reader:
                if (len(row) == width > 0 and row[0].strip()) or self._is_record(row, lines):
                    records.append(dict(zip(names, row)))  # noqa: B905 (a keyword slows the call)
                lines = reader.line_num
                stop = stop or rows.fed
                if lines >= stop or len(records) == limit:
                    self.more = not rows.ended
                    break
            else:
                self.more = False
        except ParseError as error:
            raise rows.explain(error, lines) from None
        self.cursor = rows.place
        return records

    def _is_record(self, row: list[str], lines: int) -> bool:
        """Judges a row of the wrong width, or whose first cell is blank."""
        width = len(self._names)
        if not width or self._rows.is_empty(row):
            return False
        if len(row) >= width and not "".join(row[width:]).strip():
            return True
        if not self.skipped:
            cells = f"{len(row)} cell{'s' * (len(row) != 1)}"
            error = self._rows.file.error(
                self._rows.line_number(lines), f"the row has {cells} instead of {width}"
            )
            if not self._lenient:
                raise DatasetError(f"{error}; mend it, or pass on_malformed='skip'")
            self._first_skipped = str(error)
        self.skipped += 1
        return False

    def close(self) -> None:
        self._rows.close()
        if self._first_skipped:
            import logging  # here, since few nodes need it and it slows their start

            logging.getLogger("granules.datasets").warning(
                "skipped %d malformed row(s), the first at %s", self.skipped, self._first_skipped
            )
            self._first_skipped = ""


def _names(columns: Sequence[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = tuple(columns) if isinstance(columns, list | tuple) else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise DatasetError(f"columns must be a list of different names, not {columns!r}")
    return names
