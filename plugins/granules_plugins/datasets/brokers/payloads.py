"""The payloads of a broker's messages, as values and back. Nothing is ever unpickled."""

import json
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from granules import DatasetError
from granules_plugins.datasets.records import converted, together
from granules_plugins.datasets.write.json_text import json_lines

MAX_BYTES = 16 << 20

_decode_quickly = msgspec.json.Decoder().decode


class Payloads:
    """A dataset's `format=` and `max_bytes=`."""

    def __init__(self, format: object = "json", max_bytes: object = MAX_BYTES) -> None:
        if format not in ("json", "bytes"):
            raise DatasetError(f"format must be 'json' or 'bytes', not {format!r}")
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, int) or max_bytes < 1:
            raise DatasetError(f"max_bytes must be a number of bytes, not {max_bytes!r}")
        self.is_json, self.max_bytes = format == "json", max_bytes

    def decode(self, payloads: Sequence[bytes]) -> tuple[list[Any], dict[int, str]]:
        """The values of the good payloads, and what is wrong with each other one, by its index."""
        if max(map(len, payloads), default=0) <= self.max_bytes:
            with suppress(ValueError, RecursionError):
                return list(map(_decode_quickly, payloads) if self.is_json else payloads), {}
        values, faults = [], {}
        for index, payload in enumerate(payloads):
            try:
                values.append(self._value(payload))
            except ValueError as error:
                faults[index] = str(error)
        return values, faults

    def encode(self, place: str, records: list[Any]) -> list[bytes]:
        """A payload for each record. If one cannot be written, it raises `DatasetError`."""
        if self.is_json:
            payloads = together(place, records, json_lines).splitlines()
        else:
            payloads = converted(place, records, _bytes)
        if payloads and (size := len(largest := max(payloads, key=len))) > self.max_bytes:
            record = reprlib.repr(records[payloads.index(largest)])
            raise DatasetError(f"{place}: cannot write {record}: {self._oversized(size)}")
        return payloads

    def _value(self, payload: bytes) -> Any:
        if len(payload) > self.max_bytes:
            raise ValueError(self._oversized(len(payload)))
        if not self.is_json:
            return payload
        with suppress(ValueError, RecursionError):
            return _decode_quickly(payload)
        try:
            return json.loads(payload)  # which also takes NaN and a byte-order mark
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{reprlib.repr(payload)} is not JSON ({error}); format='bytes' reads any payload"
            ) from None

    def _oversized(self, size: int) -> str:
        return f"it has {size:,} bytes, and max_bytes is {self.max_bytes:,}"


def malformed(place: str, fault: str) -> DatasetError:
    """The error of a reader that is not to pass over a payload that `decode` found at fault."""
    return DatasetError(
        f"{place}: {fault}. To go past such messages, set on_malformed to 'skip' or to a dataset"
    )


def _bytes(record: object) -> bytes:
    if not isinstance(record, bytes | bytearray | memoryview):
        raise ValueError(f"format='bytes' takes bytes, not {type(record).__name__}")
    return bytes(record)
