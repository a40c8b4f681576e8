"""The `jsonl` dataset: files with a JSON value on each line."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import msgspec

from granules import DatasetError
from granules.plugin import Partition, Sink
from granules_plugins.datasets.lines.partitions import Span, SpanReader
from granules_plugins.datasets.options import refuse_unknown
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.tables.kinds import SAMPLE, check_fit, kinds_of, schema_of
from granules_plugins.datasets.tables.shape import OPTIONS, Shape
from granules_plugins.datasets.tables.values import Misfit
from granules_plugins.datasets.text.plain import LineReader
from granules_plugins.datasets.text.tables import TableDataset

SAMPLE_BYTES = 16 << 20  # of one file, when its keys are judged

_decode = json.JSONDecoder().decode
_decode_quickly = msgspec.json.Decoder().decode


class JsonlDataset(TableDataset):
    """Files with a JSON value on each line. Blank lines are left out.

    Args:
        *paths: Files, folders or globs. A name that ends in `.gz`, `.bz2`, `.xz` or `.zst` is
            compressed.
        encoding: The encoding of the text.
        on_malformed: What becomes of a line that is not JSON or does not fit `types`. `"fail"`
            fails the job, and `"skip"` leaves it out. A dataset keeps it as a dead letter.
        follow: Goes on reading what is added, until the job is stopped.
        start: With `follow`, `"end"` gives only what comes after `submit`.
        columns: The columns to give, in that order. Leaving out the others saves time.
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
        encoding: str = "utf-8",
        on_malformed: str = "fail",
        follow: bool = False,
        start: str = "beginning",
        columns: Sequence[str] | None = None,
        batch: str = "list",
        types: Mapping[str, type] | None = None,
        source: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        **unknown: object,
    ) -> None:
        refuse_unknown(
            "jsonl", unknown, ["columns", "encoding", "follow", "on_malformed", "start", *OPTIONS]
        )
        shape = Shape(
            "jsonl",
            batch=batch,
            types=types,
            source=source,
            columns=columns,
            decimal=decimal,
            date_format=date_format,
        )
        super().__init__("jsonl", paths, encoding, on_malformed, follow, start, shape)

    def spans(self, instances: int) -> list[Partition]:
        if (named := self.shape.columns or self.shape.types) and (keys := self.judge(self.tops())):
            self.columns = keys
            later = [name for name in named if name not in keys and self._mentions(name)]
            self.shape.pick(self.paths.files()[0].path, [*keys, *later])
        return super().spans(instances)

    def _mentions(self, key: str) -> bool:
        """Whether a key that the first records lack may come later, or else is mistyped."""
        spellings = {json.dumps(key, ensure_ascii=escaped) for escaped in (True, False)}
        spellings |= {each.replace("/", "\\/") for each in spellings}
        blocks = (block for span in self.tops() for block in span.file.blocks())
        return any(each in block.text for block in blocks for each in spellings)

    def whole(self, path: str) -> Span:
        return Span(self.text(path), 0, None)

    def judge(self, spans: Iterable[Span]) -> Any:
        """The kind of each key in the first records."""
        records = islice(chain.from_iterable(map(_objects, spans)), SAMPLE)
        return None if (first := next(records, None)) is None else kinds_of(chain([first], records))

    def make_schema(self, columns: Any) -> Any:
        kinds = {key: kind for key, kind in columns.items() if key != self.shape.source}
        return schema_of(kinds, self.shape)

    def dict_reader(self, span: Span, cursor: int | None) -> SpanReader:
        return ValueReader(span, cursor, self.shape, self.columns or {})

    def parser(self, span: Span, schema: Any) -> Callable[[bytes], tuple[Any, int] | None]:
        from granules_plugins.datasets.text.json_arrow import parse_objects

        return partial(parse_objects, self.shape, schema, span.file.codec)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.write.jsonl import JsonlSink

        return JsonlSink(self.output(index), writer)


def _objects(span: Span) -> Iterator[dict[str, Any]]:
    """The objects at the top of a span. Its reader will say what is wrong with any other line."""
    with suppress(DatasetError), closing(span.file.blocks(span.start)) as blocks:
        for block in blocks:
            for line in block.lines():
                try:
                    value = _value(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(value, dict):
                    yield value
            if block.end > span.start + SAMPLE_BYTES:
                return


def _value(line: str) -> Any:
    """What `json` reads. msgspec is faster, but refuses NaN and half a surrogate pair."""
    try:
        return _decode_quickly(line)
    except (ValueError, msgspec.DecodeError):
        # Files that were joined end to end have byte-order marks in the middle.
        return _decode(line.removeprefix("\ufeff"))


class ValueReader(LineReader):
    """What this accepts and refuses defines the format. `kinds` are those of an Arrow table."""

    def __init__(self, span: Span, cursor: int | None, shape: Shape, kinds: dict[str, Any]) -> None:
        super().__init__(span, cursor)
        self._shape, self._kinds = shape, kinds
        self._shaped = bool(shape.arrow or shape.types or shape.columns or shape.source)

    def records(self, lines: list[str], start: int) -> Any:
        # msgspec also refuses what did not decode.
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            values = list(map(_decode_quickly, filter(None, lines)))
            values = list(map(self._record, values)) if self._shaped else values
            return self._shape.label(values, self.file.path)
        return self._shape.label(self._one_by_one(lines, start), self.file.path)

    def _record(self, value: Any) -> dict[str, Any]:
        shape = self._shape
        if not isinstance(value, dict):
            raise Misfit("the value is not a JSON object, so it has no columns")
        record = {name: value.get(name) for name in shape.columns} if shape.columns else value
        if shape.source in record:
            raise Misfit(shape.taken, malformed=False)
        shape.convert(record, shape.spelling)
        if shape.arrow:
            check_fit(record, self._kinds, shape)
        return record

    def _one_by_one(self, lines: list[str], start: int) -> list[Any]:
        values = []
        damaged = self.file.damaged
        for at, line in enumerate(lines):
            if damaged and not self.decoded(line, start, at):
                continue
            try:
                value = _value(line)
                values.append(self._record(value) if self._shaped else value)
            except Misfit as misfit:
                if not misfit.malformed:
                    raise self.file.error(self.file.line_number(start) + at, str(misfit)) from None
                self.malformed(start, at, line, str(misfit))
            except (ValueError, RecursionError) as error:
                # Skipping bad lines is no advice for a file that is one indented document.
                if line.strip() in ("[", "{") and not (start or at or self.file.lenient):
                    raise self.file.error(
                        1,
                        f"{_cause(error, line)}; rewrite the file with one record on each line",
                    ) from None
                if line.strip():
                    self.malformed(start, at, line, _cause(error, line))
        return values


def _cause(error: Exception, line: str) -> str:
    if "\0" in line:
        return "the text has NUL characters"
    if not isinstance(error, json.JSONDecodeError):
        return f"not a JSON value that can be read ({error})"
    if line.strip() in ("[", "{"):
        return "a JSON value goes on over several lines, but each must be on one"
    return f"not a JSON value ({error.msg.removesuffix(' at').lower()} at column {error.colno})"
