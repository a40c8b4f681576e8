"""Writing JSON Lines."""

import json
from typing import Any

from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.write.sink import LineSink


class JsonlSink(LineSink):
    def __init__(self, file: TextFile, writer: str | None) -> None:
        super().__init__(file, writer, json_line)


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
