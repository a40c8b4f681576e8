"""How topics, keys and values look on NATS. Outside programs depend on it: it must not change."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final, NoReturn, TypeAlias
from urllib.parse import quote, unquote

from granules import DatasetError
from granules_plugins.datasets.write.json_text import json_line

Message: TypeAlias = tuple[bytes, dict[str, str]]
"""A body and its headers."""

ID: Final = "Nats-Msg-Id"
KEY: Final = "Granules-Key"
NUMBER: Final = "Granules-Key-Number"
TYPE: Final = "Content-Type"
BYTES: Final = "application/octet-stream"

END: Final = "%end"
"""The subject, under the prefix, of the marks that close topics. No topic is escaped to it."""

WRITER: Final = "%writer"
"""Likewise the start of the subjects on which writers mark how far they have got."""

LONGEST_SUBJECT: Final = 2048

_UNFIT = re.compile(r"[\s\x00-\x1f\x7f>%]")


@lru_cache(4096)
def subject_of(prefix: str, topic: str) -> str:
    """The subject of a topic, or the narrowest filter that covers a pattern."""
    tokens = [prefix]
    for token in topic.split("."):
        if "*" in token:
            tokens.append(">")
            break
        tokens.append(_UNFIT.sub(lambda found: quote(found[0]), token) or "%")
    try:
        size = len((subject := ".".join(tokens)).encode())
    except UnicodeError:
        raise DatasetError(f"the topic {topic[:40]!r} cannot be written in UTF-8") from None
    if size > LONGEST_SUBJECT:
        raise DatasetError(f"the topic {topic[:40]!r}... is over {LONGEST_SUBJECT} bytes long")
    return subject


@lru_cache(4096)
def topic_of(prefix: str, subject: str) -> str:
    tokens = subject[len(prefix) + 1 :].split(".")
    return ".".join("" if token == "%" else unquote(token) for token in tokens)


def encode(topic: str, value: Any, key: str | int | None) -> Message:
    headers = {} if key is None else {KEY if isinstance(key, str) else NUMBER: str(key)}
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), headers | {TYPE: BYTES}
    try:
        return json_line(value).encode(), headers
    except ValueError as error:
        raise DatasetError(
            f"a value for {topic!r} on NATS must be JSON or bytes: {error}"
        ) from None


def size_of(data: bytes, headers: Mapping[str, str] | None) -> int:
    """As the server counts it. nats-py leaves the headers out, and is then cut off."""
    if not headers:
        return len(data)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return len(data) + len(f"NATS/1.0\r\n{lines}\r\n".encode(errors="replace"))


def key_of(headers: Mapping[str, str]) -> str | int | None:
    if (number := headers.get(NUMBER)) is None:
        return headers.get(KEY)
    if not re.fullmatch("[0-9]{1,20}", number):
        raise ValueError(f"its header {NUMBER} is not a whole number")
    return int(number)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_decode = json.JSONDecoder(parse_constant=_refuse).decode


def decode(data: bytes, headers: Mapping[str, str] | None) -> Any:
    if headers and BYTES in (headers.get(TYPE), headers.get("content-type")):
        return data
    try:
        return _decode(data.decode())
    except (ValueError, RecursionError) as error:
        cause = "not UTF-8" if isinstance(error, UnicodeError) else error
        raise ValueError(f"it is not JSON ({cause}), and has no header {TYPE}: {BYTES}") from None
