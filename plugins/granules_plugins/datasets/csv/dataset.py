"""The `csv` dataset."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from typing import Any

from granules import DatasetError
from granules.plugin import Partition, Reader, Sink
from granules_plugins.datasets.csv.cuts import last_row_end, likely_row_starts, row_start
from granules_plugins.datasets.csv.layout import Layout, Options, find_layout
from granules_plugins.datasets.csv.reader import RowReader, dialect_of
from granules_plugins.datasets.lines.blocks import Excerpt, TextFile
from granules_plugins.datasets.lines.partitions import Span, SpanReader, split, targets
from granules_plugins.datasets.options import refuse_unknown
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.records import quoted
from granules_plugins.datasets.tables.dates import day_comes_first
from granules_plugins.datasets.tables.shape import OPTIONS, Shape, check_alike
from granules_plugins.datasets.text.tables import TableDataset

_OPTIONS = [
    "columns",
    "delimiter",
    "encoding",
    "follow",
    "header",
    "on_malformed",
    "quoting",
    "skip",
    "start",
    *OPTIONS,
]


class CsvDataset(TableDataset):
    """Delimited files. A record is a dict, keyed by its file's header.

    Args:
        *paths: Files, folders or globs. A name that ends in `.gz`, `.bz2`, `.xz` or `.zst` is
            compressed.
        delimiter: One character, where `" "` stands for a run of spaces. By default it is found in
            the file.
        skip: The lines to pass over at the top of each file, blank ones included.
        columns: The columns to give, in that order, if the header has them. Otherwise, names for
            all the columns of a file with no header.
        header: With True, the first row after `skip` is the header, whatever it looks like, and
            `columns` replaces its names if it has as many. With False that row is data, and
            `columns` is needed. By default it is judged from the file.
        quoting: With False, quotes are plain text, as in many TSV files. By default they enclose
            cells. With True, they do so even where the lines that they join each look like a row.
        encoding: The encoding of the text.
        on_malformed: What becomes of a row that has the wrong number of cells, does not decode or
            does not fit `types`. `"fail"` fails the job, and `"skip"` leaves it out. A dataset
            keeps it as a dead letter.
        follow: Goes on reading what is added, until the job is stopped.
        start: With `follow`, `"end"` gives only what comes after `submit`.
        batch: With `"arrow"`, `ctx.read` and `ctx.load` give a `pyarrow.Table` in place of a list.
            It has no rows if nothing is ready.
        types: Converts columns, by name, to `int`, `float`, `bool`, `str`, `date` or `datetime`.
        source: The name of one more column, which holds the absolute path of the file that each
            record is from.
        decimal: `"."` or `","`, the decimal mark of numbers that are written as text. By default it
            is found from the data.
        date_format: A `strptime` format, such as `"%d/%m/%Y"`. ISO 8601 is read as well. By default
            it is found from the data.
    """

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
        start: str = "beginning",
        batch: str = "list",
        types: Mapping[str, type] | None = None,
        source: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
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
        shape = Shape(
            "csv",
            batch=batch,
            types=types,
            source=source,
            columns=columns,
            decimal=decimal,
            date_format=date_format,
        )
        super().__init__("csv", paths, encoding, on_malformed, follow, start, shape)
        self._options = Options(delimiter, skip, shape.columns, header, quoting)
        self.telling_lines = 1 if columns else 2
        self._row_starts: dict[Any, list[int]] = {}  # those found so far, by file and version

    def spans(self, instances: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, offsets in targets(self.paths.files(), instances, self.least_piece):
            whole = self.whole(file.path)
            self.columns = self.columns or self.judge([whole])
            self._check_alike(whole)
            dialect = dialect_of(whole.layout, self._options.quoting)
            cutter = partial(likely_row_starts, whole.file, dialect, whole.start)
            whole.layout["top"] = whole.start
            partitions += split(whole, file, offsets, cutter)
        return partitions

    def whole(self, path: str) -> Span:
        file = self.text(path)
        return self._span(file, self._layout(file))

    def first_span(self, top: Excerpt) -> Span | None:
        layout = self._layout(top)
        below = top.data[layout.start :]
        if not layout.names or not (self._options.columns or below.strip(b",;| \t\r\n")):
            return None  # until a row is below it, a header may yet prove to be a title
        return self._span(top, layout)

    def records_end(self, span: Span) -> int:
        dialect = dialect_of(span.layout, self._options.quoting)
        return last_row_end(span.file, dialect, span.start, span.end or 0)

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        detail = partition.detail
        if not self.follow and (top := detail["layout"].get("top")) is not None:
            known = self._row_starts.setdefault((detail["path"], partition.version), [top])
            known += [] if cursor is None else [cursor]
            ends = {
                side: self._settle(detail, known, line)
                for side in ("start", "end")
                if (line := detail[side]) and (cursor is None or side == "end")
            }
            partition = partition._replace(detail=detail | ends)
        return super().open(partition, cursor, notify)

    def _settle(self, detail: dict[str, Any], known: list[int], line: int) -> int:
        """The row at which a partition starts or ends, of the line at which it was cut."""
        if line not in known:
            file, nearest = self.text(detail["path"]), max(at for at in known if at < line)
            dialect = dialect_of(detail["layout"], self._options.quoting)
            known.append(line := row_start(file, dialect, nearest, line))
        return line

    def judge(self, spans: Iterable[Span]) -> Any:
        """The first file that has a header, and the names to give."""
        found = ((span.file.path, span.layout["names"]) for span in spans)
        return next(((path, self.shape.columns or names) for path, names in found if names), None)

    def make_schema(self, columns: Any) -> Any:
        return self.shape.schema(columns[1])

    def dict_reader(self, span: Span, cursor: int | None) -> SpanReader:
        return RowReader(span, cursor, self._options.quoting, self.shape)

    def parser(self, span: Span, schema: Any) -> Callable[[bytes], tuple[Any, int] | None]:
        from granules_plugins.datasets.csv.arrow import CsvParser

        self._check_alike(span)
        span.file.delimiters = span.layout["delimiter"]
        return CsvParser(span, self._options.quoting, self.shape, schema)

    def _check_alike(self, span: Span) -> None:
        if self.shape.arrow and span.layout["names"] and not self.shape.columns:
            check_alike(span.file.path, span.layout["names"], *self.columns)

    def _layout(self, file: TextFile) -> Layout:
        """`columns` picks among those of a header that has them, and otherwise names them all."""
        options, respelled, failure = self._options, self.shape.respelled, None
        if not options.columns or options.header is False:
            return find_layout(file, options)
        wanted, unnamed = set(options.columns), options._replace(columns=None)
        try:
            named = find_layout(file, options)
        except DatasetError as error:  # what is above the header may have misled it
            failure = error
        else:
            if named.rows and not options.header and wanted <= set(respelled(named.rows[0].cells)):
                return find_layout(file, unnamed._replace(header=True))
        names: set[str] = set()
        with suppress(DatasetError):
            headed = find_layout(file, unnamed)
            names = set(respelled(headed.names))
            # If a wider header has only some of the names, the others are mistyped.
            if (wanted & names and len(names) > len(wanted)) or (
                wanted == names and not options.header
            ):
                return headed
        if failure:
            raise failure
        if wanted & names and options.header is None and headed.header:
            has, lacks = quoted(sorted(wanted & names)), quoted(sorted(wanted - names))
            raise file.error(
                headed.header.line,
                f"this row looks like a header with {has}, but lacks {lacks}; mend columns=, "
                "or pass header=True to rename its columns, or header=False if it is data",
            )
        return named

    def _span(self, file: TextFile, layout: Layout) -> Span:
        layout = layout._replace(names=self.shape.respelled(layout.names))
        plain, types = layout.plain(), self.shape.types
        if layout.names:
            self.shape.pick(file.name, layout.names)
        if types:
            kinds = list(enumerate(map(types.get, layout.names)))
            dated = [at for at, kind in kinds if kind in (date, datetime)]
            dates = (cell for row in layout.rows for at in dated for cell in row.cells[at : at + 1])
            plain["day_first"] = day_comes_first(dates)
            plain["decimal"] = layout.decimal([at for at, kind in kinds if kind in (int, float)])
        return Span(file, layout.start, None, plain)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.csv.sink import CsvSink

        return CsvSink(self.output(index), writer, self._options)
