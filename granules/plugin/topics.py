"""The rules of topics and keys, which hold on every broker."""

import re
from typing import Any

from granules.model.errors import GraphError
from granules.model.keys import Digest, digest_of, index_of


def check_topic(topic: object, published: bool = False) -> str:
    if not isinstance(topic, str) or not topic:
        raise GraphError(f"a topic is a string that is not empty, not {topic!r}")
    if published and is_pattern(topic):
        raise GraphError(f"{topic!r} is a pattern, and only a topic can be published to")
    return topic


def is_pattern(topic: str) -> bool:
    return "*" in topic or "{index}" in topic


def matcher(pattern: str) -> re.Pattern[str]:
    """`*` stands for any text, and `{index}`, which is the group `index`, for an instance's."""
    text = ".*".join(map(re.escape, pattern.split("*")))
    index = re.escape("{index}")
    text = text.replace(index, "(?<![0-9])(?P<index>0|[1-9][0-9]{0,8})", 1)
    return re.compile(text.replace(index, "(?P=index)"), re.DOTALL)


def covers(closed: str, pattern: str) -> bool:
    """Whether the end of the pattern `closed` leaves nothing for a subscriber to `pattern`."""
    return bool(matcher(closed.replace("{index}", "*")).fullmatch(pattern))


def portable(key: Any) -> str | int | None:
    """A key that any broker can carry, and that goes to the same instance."""
    if type(key) is str and 0 < len(key) <= 200 and key.isascii():
        return key if key.isprintable() and " " not in key else digest_of(key)
    return None if key is None else digest_of(key)


def owner(key: str | int, size: int) -> int:
    """The instance that a `portable` key belongs to."""
    return index_of(key if isinstance(key, str) else Digest(key), size)
