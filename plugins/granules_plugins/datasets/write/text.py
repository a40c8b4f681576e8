"""Writing plain text."""

from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.write.sink import LineSink


class TextSink(LineSink):
    def __init__(self, file: TextFile, writer: str | None) -> None:
        super().__init__(file, writer, _line)


def _line(record: object) -> str:
    if not isinstance(record, str):
        raise ValueError(f"a line must be a str, not {type(record).__name__}")
    if "\n" in record or "\r" in record:
        raise ValueError("it holds a line end; give each line as a record, without its end")
    return record
