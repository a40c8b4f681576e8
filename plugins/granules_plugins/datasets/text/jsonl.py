"""The `jsonl` dataset: files with a JSON value on each line."""

import json
from typing import Any

from granules.plugin import Sink
from granules_plugins.datasets.lines.partitions import Span, SpanReader
from granules_plugins.datasets.options import refuse_unknown
from granules_plugins.datasets.paths import PathArgument
from granules_plugins.datasets.text.base import LineDataset
from granules_plugins.datasets.text.plain import LineReader

_decode = json.JSONDecoder().decode


class JsonlDataset(LineDataset):
    """Files with a JSON value on each line. Blank lines are left out."""

    def __init__(
        self,
        *paths: PathArgument,
        encoding: str = "utf-8",
        on_malformed: str = "fail",
        follow: bool = False,
        **unknown: object,
    ) -> None:
        refuse_unknown("jsonl", unknown, ["encoding", "follow", "on_malformed"])
        super().__init__("jsonl", paths, encoding, on_malformed, follow)

    def reader(self, span: Span, cursor: int | None) -> SpanReader:
        return ValueReader(span, cursor)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        from granules_plugins.datasets.write.sink import LineSink

        return LineSink(self.output(index), writer, json_line)


class ValueReader(LineReader):
    def records(self, lines: list[str], start: int) -> list[Any]:
        values = []
        damaged = self.file.damaged
        for at, line in enumerate(lines):
            if damaged and not self.decoded(line, start, at):
                continue
            try:
                # Files that were joined end to end have byte-order marks in the middle.
                values.append(_decode(line.removeprefix("\ufeff")))
            except (ValueError, RecursionError) as error:
                # Skipping bad lines is no advice for a file that is one indented document.
                if line.strip() in ("[", "{") and not (start or at or self.file.lenient):
                    raise self.file.error(
                        1,
                        f"{_cause(error, line)}; rewrite the file with one record on each line",
                    ) from None
                if line.strip():
                    self.refuse(start, at, _cause(error, line))
        return values


def _cause(error: Exception, line: str) -> str:
    if "\0" in line:
        return "the text has NUL characters"
    if not isinstance(error, json.JSONDecodeError):
        return f"not a JSON value that can be read ({error})"
    if line.strip() in ("[", "{"):
        return "a JSON value goes on over several lines, but each must be on one"
    return f"not a JSON value ({error.msg.removesuffix(' at').lower()} at column {error.colno})"


def _plain(value: Any) -> Any:
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufU":
        plain = value.tolist()
        if type(plain) is not type(value):  # a long double stays one
            return plain
    raise ValueError(f"JSON has no {type(value).__name__}; convert it first")


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode


def json_line(record: object) -> str:
    try:
        line = _encode(record)
    except (ValueError, TypeError, RecursionError) as error:
        if "Out of range" in str(error):
            raise ValueError("JSON has no NaN or infinity; write None instead") from None
        raise ValueError(str(error)) from None
    _check_keys(record)
    return line


def _check_keys(value: object) -> None:
    """Refuses keys that are not strings, which would read back as something else."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"JSON's keys are strings, and {key!r} is not")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, dict | list | tuple):
                _check_keys(item)
