"""Writing plain text."""

from typing import Any

from granules_plugins.datasets.records import listed
from granules_plugins.datasets.write.sink import LineSink


class TextSink(LineSink):
    def write(self, records: Any) -> None:
        super().write(listed(self.file.path, records))  # which refuses a table

    def lines(self, records: list[Any]) -> bytes:
        try:
            text = "\n".join([*records, ""])
        except TypeError:
            other = next(record for record in records if not isinstance(record, str))
            raise ValueError(f"a line must be a str, not {type(other).__name__}") from None
        if text.count("\n") != len(records) or "\r" in text:
            raise ValueError("it holds a line end; give each line as a record, without its end")
        return text.encode()
