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
        from granules_plugins.datasets.write.jsonl import JsonlSink

        return JsonlSink(self.output(index), writer)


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
