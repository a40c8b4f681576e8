"""Writing CSV."""

from typing import Any

from granules import DatasetError
from granules_plugins.datasets.csv.layout import Options, find_layout
from granules_plugins.datasets.csv.reader import has_line
from granules_plugins.datasets.csv.spelling import Speller
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.packing import unpacked_name
from granules_plugins.datasets.records import (
    blaming_output,
    check_columns,
    columns_of,
    converted,
    keys,
)
from granules_plugins.datasets.write.sink import LineSink
from granules_plugins.datasets.write.tables import taken


class _Heading(dict[str, str]):
    """The header, as a record."""


class CsvSink(LineSink):
    """Appends rows. The first sink to write gives the file its header, and the others follow it."""

    def __init__(self, file: TextFile, writer: str | None, options: Options) -> None:
        super().__init__(file, writer)
        self._options = options
        tabs = unpacked_name(file.path).lower().endswith(".tsv")
        self._use((), options.delimiter or ("\t" if tabs else ","))

    def _use(self, names: tuple[str, ...], delimiter: str) -> None:
        self._names = names
        self._speller = Speller(delimiter, len(names), self._options.quoting is not False)

    def write(self, records: Any) -> None:
        records = taken(self.file.path, records)
        pieces = None
        if not self._names and (names := self._options.columns or self._names_in(records)):
            try:
                pieces = self._settle(names, records)
            except BaseException:
                self._names = ()
                raise
        self.hold(self.encode(records) if pieces is None else pieces, len(records))

    def lines(self, records: list[Any]) -> bytes:
        header = () if records and isinstance(records[0], _Heading) else self._names
        return self._speller.rows(columns_of(records, self._names), header).encode()

    def table_lines(self, batch: Any) -> bytes:
        from granules_plugins.datasets.csv.table_spelling import table_rows

        check_columns(batch.schema.names, self._names)
        rows = table_rows(list(map(batch.column, self._names)), self._speller)
        textual = all("string" in str(kind) for kind in batch.schema.types)
        if textual and has_line(
            bytes(rows), self._speller.rows([[n] for n in self._names]).encode()
        ):
            return self.lines(batch.to_pylist())  # which tells that row from the header
        return rows

    def heading(self) -> bytes:
        if not self._names or self._options.header is False:
            return b""
        return self.encode([_Heading(zip(self._names, self._names, strict=True))])[0]

    def _names_in(self, records: Any) -> tuple[str, ...]:
        if not isinstance(records, list):
            return tuple(records.column_names)
        return converted(self.file.path, records[:1], keys)[0] if records else ()

    def _settle(self, names: tuple[str, ...], records: Any) -> list[bytes] | None:
        """Takes the file's columns, or gives it these. Returns the records if it encoded them."""
        path = self.file.path
        with self.output.locked() as descriptor:
            if self._adopt(descriptor, names):
                return None
        if self._options.skip:
            message = f"{path}: skip= is for a file that is there, not a new one"
            raise DatasetError(message, outage=True)
        if odd := [name for name in names if not name or name != name.strip()]:
            raise DatasetError(
                f"{path}: a column cannot be named {odd[0]!r}, which would not read back"
            )
        self._use(names, delimiter := self._speller.delimiter)
        pieces = self.encode(records)  # bad records must not leave their header
        with self.output.locked() as descriptor:
            if self._adopt(descriptor, names):  # another writer came first
                alike = (self._names, self._speller.delimiter) == (names, delimiter)
                return pieces if alike else None
            heading = self.seal(self.heading() if self.last_byte(descriptor) else b"")
            self.output.append(descriptor, self.frame(descriptor, heading, 0)[0], 0)
        return pieces

    @blaming_output()
    def _adopt(self, descriptor: int, names: tuple[str, ...]) -> bool:
        if not self.last_byte(descriptor):
            return False
        try:
            layout = find_layout(self.file, self._options)
        except DatasetError as doubt:
            # A first row of just these names is the header, whatever it looks like.
            layout = find_layout(self.file, self._options._replace(header=True))
            if set(layout.names) != set(names):
                raise doubt from None
        if layout.names:
            self._use(layout.names, layout.dialect.delimiter)
        return bool(layout.names)
