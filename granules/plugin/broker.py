"""The contract of a broker, which carries a deployment's streams in place of the transport."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from concurrent.futures import Future


class Selection(NamedTuple):
    """What one instance wants of a broker's messages.

    All of them have a topic that fits `topic`, where `*` stands for any text. `takes(topic, key,
    number)` says whether one is for this instance, given a number that is the message's own for
    every reader. `ends_with(topic)` says whether `Broker.end` of that topic is its end. With
    `topics`, records are `(topic, value)` pairs.
    """

    topic: str
    takes: Callable[[str, str | int | None, int], bool]
    ends_with: Callable[[str], bool]
    topics: bool


class Subscription(ABC):
    """One instance's messages, each once and in order. No method waits, or calls `notify`."""

    skipped: int = 0
    """The malformed messages that it has left out, as it was asked to."""

    @abstractmethod
    def take(self, limit: int | None) -> list[Any]:
        """At most `limit` of the records that wait. After the last, it raises any failure."""

    @abstractmethod
    def state(self) -> tuple[bool, bool]:
        """Whether records or a failure wait, and whether more may yet come."""

    @abstractmethod
    def position(self) -> Any:
        """The position after all that has been taken, for a checkpoint."""

    @abstractmethod
    def stop(self) -> None:
        """Makes it end after all that has been published by now."""

    @abstractmethod
    def close(self) -> None:
        """Frees what it holds, here and in the broker."""


class Broker(ABC):
    """A log of messages by topic. Any thread may use it.

    It is built from the options of `Runtime(streams=)`, in the host and on each node that uses
    streams. Options whose names end in `_file` are paths, and have been made absolute. The
    constructor checks them and connects to nothing. Every failure is a `DatasetError`, and comes
    within a bounded time. What others can write to a broker must never be unpickled.

    A key is None, a short ASCII string with no spaces, or a whole number that stands for any other.
    """

    @abstractmethod
    def open(self) -> None:
        """Makes sure that the broker can be used. The host calls it before any node starts."""

    @abstractmethod
    def position(self) -> Any:
        """The end of all that has been published: a small value of built-in types, not None."""

    @abstractmethod
    def subscribe(
        self, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        """What follows a position. It does not wait, and `notify` says that its state changed."""

    @abstractmethod
    def publish(self, topic: str, values: Sequence[tuple[Any, str | int | None]]) -> Future[None]:
        """Stores values with their keys, as they are now, in order. A cancel stops the trying."""

    @abstractmethod
    def end(self, topic: str) -> Future[None]:
        """Marks the end of a topic or a pattern, after all that has been stored."""

    @abstractmethod
    def close(self) -> None:
        """Fails what is under way, and frees every thread and connection."""
