"""Where modules of version 0.1 are now. Its checkpoints may name their classes."""

from typing import Final

_DATASETS: Final = {
    "csv": "csv.dataset",
    "csv_layout": "csv.layout",
    "csv_rows": "csv.rows",
    "lines": "text.base",
    "jsonl": "text.jsonl",
    "npy": "npy.dataset",
    "npy_header": "npy.header",
    "spans": "lines.partitions",
    "sqlite": "sqlite.dataset",
    "sqlite_base": "sqlite.base",
    "text": "text.plain",
    "textfile": "lines.blocks",
}

MOVED: Final = {
    **{
        f"granules_plugins.datasets.{old}": f"granules_plugins.datasets.{new}"
        for old, new in _DATASETS.items()
    },
    **{
        f"granules_plugins.nats.{name}": f"granules_plugins.streams.nats.{name}"
        for name in ("broker", "messages", "options")
    },
}
