"""Writing JSON Lines."""

from typing import Any

from granules_plugins.datasets.write.json_text import json_lines
from granules_plugins.datasets.write.sink import LineSink


class JsonlSink(LineSink):
    def lines(self, records: list[Any]) -> bytes:
        return json_lines(records)

    def table_lines(self, batch: Any) -> bytes:
        from granules_plugins.datasets.write.json_tables import table_lines

        return table_lines(batch)
