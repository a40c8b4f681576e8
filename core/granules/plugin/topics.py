"""The rules of topics, keys and cursors, which hold on every broker."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from granules.model.errors import DatasetError, GraphError
from granules.model.keys import Digest, digest_of, index_of


def check_topic(topic: object, published: bool = False) -> str:
    """Returns the topic, or raises `GraphError`. One that is `published` to may be no pattern."""
    if not isinstance(topic, str) or not topic:
        raise GraphError(f"a topic is a string that is not empty, not {topic!r}")
    if published and is_pattern(topic):
        raise GraphError(f"{topic!r} is a pattern, and only a topic can be published to")
    return topic


def is_pattern(topic: str) -> bool:
    """Whether the topic has a `*` or an `{index}`."""
    return "*" in topic or "{index}" in topic


def matcher(pattern: str) -> re.Pattern[str]:
    """`*` stands for any text, and `{index}`, which is the group `index`, for an instance's."""
    text = ".*".join(map(re.escape, pattern.split("*")))
    index = re.escape("{index}")
    text = text.replace(index, "(?<![0-9])(?P<index>0|[1-9][0-9]{0,8})", 1)
    return re.compile(text.replace(index, "(?P=index)"), re.DOTALL)


@lru_cache(4096)
def addressee(pattern: str, topic: str) -> int | None:
    """The index that a topic names, -1 if it is for any, and None if it does not fit."""
    found = matcher(pattern).fullmatch(topic)
    return found and int(found.groupdict().get("index", -1))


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


def key_number(key: str | int) -> int:
    """A whole number of 64 bits that has the same `owner` as a `portable` key."""
    return digest_of(key) if isinstance(key, str) else key


class StreamCursor(NamedTuple):
    """Where an instance is in a stream. It is stored as its `position` alone, when it can be.

    Attributes:
        position: The broker's position. After a change of size, the instances start where the
            slowest was.
        earlier: The number that each instance had reached, for each former size. It is kept until
            the new ones have passed the fastest.
    """

    position: Any
    earlier: Sequence[Sequence[int]] = ()
    removed: Sequence[tuple[int, Any]] = ()
    """For a topic with `{index}`: each instance that was just removed, and its position."""

    @classmethod
    def of(cls, stored: Any) -> "StreamCursor":
        """The cursor that `stored` gave this value for."""
        moved = isinstance(stored, dict) and stored.keys() == set(cls._fields)
        return cls(**stored) if moved else cls(stored)

    def stored(self) -> Any:
        """The value that a checkpoint keeps."""
        return self._asdict() if self.earlier else self.position


def stranded(pattern: str, index: int) -> DatasetError:
    """The error for values that wait for an instance which a rescale would remove."""
    return DatasetError(
        f"values wait on the topic {pattern.replace('{index}', str(index))!r}, and the stage would "
        f"have no instance {index} to take them: let it take them before it shrinks"
    )
