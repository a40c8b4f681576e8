"""What the datasets of CSV and JSON Lines have in common: the columns of their batches."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from granules import DatasetError
from granules.plugin import Partition, Reader
from granules_plugins.datasets.lines.blocks import Excerpt, whole_lines
from granules_plugins.datasets.lines.partitions import Span, SpanReader
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.tables.shape import Shape
from granules_plugins.datasets.text.base import LineDataset

TABLE_PIECE = 16 << 20
TABLE_EXCERPT = 1 << 20


class TableDataset(LineDataset):
    """In Arrow form, the columns are judged at `submit`, and travel in the partitions.

    Followed files may have no records by then. Each node then goes by the first that it sees.
    """

    def __init__(
        self,
        kind: str,
        paths: Iterable[PathArgument],
        encoding: str,
        on_malformed: str,
        follow: bool,
        start: str,
        shape: Shape,
    ) -> None:
        super().__init__(kind, paths, encoding, on_malformed, follow, start)
        self.shape = shape
        self.excerpt_size = TABLE_EXCERPT if shape.arrow else self.excerpt_size
        self.least_piece = TABLE_PIECE if shape.arrow else 0
        self.columns: Any = None
        """What `judge` found."""
        self._schema: Any = None

    @abstractmethod
    def judge(self, spans: Iterable[Span]) -> Any:
        """The columns of the first files, in built-in types. None if they hold nothing."""

    @abstractmethod
    def make_schema(self, columns: Any) -> Any:
        """The Arrow schema for what `judge` gave, without the `source` column."""

    @abstractmethod
    def whole(self, path: str) -> Span:
        """All the records of a file that is not followed."""

    @abstractmethod
    def dict_reader(self, span: Span, cursor: int | None) -> SpanReader: ...

    @abstractmethod
    def parser(self, span: Span, schema: Any) -> Callable[[bytes], tuple[Any, int] | None]: ...

    def partitions(self, instances: int) -> list[Partition]:
        self.columns = self._schema = None
        partitions = super().partitions(instances)  # which may judge them on its way
        if not self.shape.arrow:
            return partitions
        self.columns = self.columns or self.judge(self.tops())
        return [p._replace(detail=p.detail | {"columns": self.columns}) for p in partitions]

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Reader:
        if (columns := partition.detail.get("columns")) not in (None, self.columns):
            self.columns, self._schema = columns, None
        return super().open(partition, cursor, notify)

    def reader(self, span: Span, cursor: int | None) -> SpanReader:
        if not self.shape.arrow:
            return self.dict_reader(span, cursor)
        from granules_plugins.datasets.tables.reader import TableReader

        schema = self._known_schema(span)
        parser = self.parser(span, schema)
        return TableReader(
            span, cursor, self.shape, schema, parser, lambda lines: self.dict_reader(lines, None)
        )

    def join(self, batches: Sequence[Any]) -> Any:
        if not self.shape.arrow:
            return self.shape.join(batches)
        filled = [batch for batch in batches if len(batch)]
        return self.shape.join(filled, None if filled else self._known_schema())

    def tops(self) -> Iterator[Span]:
        """The records at the top of each file, in the order of the data."""
        if not self.follow:
            yield from (self.whole(file.path) for file in self.paths.files())
            return
        from granules_plugins.datasets.follow.listing import Listing

        for path in Listing(self.paths.patterns(), logs=True).files:
            file, span = self.text(path), None
            with suppress(DatasetError), closing(file.raw_blocks(0, None)) as blocks:
                _, data, _ = next(blocks, (0, b"", True))
                span = self.first_span(Excerpt(file, 0, whole_lines(data)))
            if span:  # if not, its reader will wait for more, or say what is wrong
                yield span

    def _known_schema(self, span: Span | None = None) -> Any:
        if self.columns is None:
            with suppress(DatasetError):  # a read says what is wrong
                self.columns = self.judge(self.tops())
        if self.columns is None and span:
            self.columns = self.judge([span])
        if self.columns is None:
            return self.shape.schema(self.shape.columns or self.shape.types)
        if self._schema is None:
            self._schema = self.make_schema(self.columns)
        return self._schema
