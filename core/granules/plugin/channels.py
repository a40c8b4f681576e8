"""What the runtime lends a broker: a way to reach the other ranks over the transport."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

Packed: TypeAlias = tuple[Any, int, Sequence[Any]]
"""A value as it travels, its size, and its large buffers, which still share the value's memory."""


class Channel(Protocol):
    """Carries values to one rank, in order, with credit-based flow control."""

    @property
    def full(self) -> bool:
        """Whether the bytes that have not been credited yet have reached its capacity."""

    @property
    def room(self) -> int:
        """The bytes that it takes before it is `full`."""

    def put(self, value: Packed) -> None:
        """Sends one packed value."""

    def put_all(self, values: Sequence[Packed]) -> None:
        """Sends one or more values that have no buffers, together."""

    def close(self) -> None:
        """Frees the channel."""


class Listener(Protocol):
    """Hears from the other ranks, with the lock held. It must not wait."""

    def on_note(self, sender: int, note: tuple[Any, ...]) -> None: ...

    def on_values(self, sender: int, name: Any, values: list[Any], size: int) -> None: ...

    def on_room(self) -> None:
        """A channel that was full has been given credit."""

    def on_node(self, rank: int, joined: bool) -> None:
        """In the host: a node has joined, or been lost."""


class Channels(ABC):
    """What a broker with no server uses to reach the other ranks, over the transport.

    The host is rank 0, and a rank may send to itself.

    Attributes:
        rank: The rank of this end.
        lock: Must be held for all methods but those that convert values.
        listener: The broker sets it. Its `on_note`, `on_values`, `on_room` and `on_node` are called
            with what arrives, while the lock is held.
    """

    rank: int
    lock: AbstractContextManager[Any]
    listener: Listener

    @abstractmethod
    def nodes(self) -> list[int]:
        """In the host, the ranks of the nodes that are up."""

    @abstractmethod
    def tell(self, rank: int, note: tuple[Any, ...]) -> None:
        """Sends a note of built-in types, behind all the values that have been put."""

    @abstractmethod
    def open(self, rank: int, name: Any, capacity: int) -> Channel:
        """A channel, under a name of built-in types that none of this rank's others has."""

    @abstractmethod
    def credit(self, sender: int, name: Any, total: int) -> None:
        """Tells a channel's sender how many of its bytes have been dealt with, in all."""

    @abstractmethod
    def pack(self, value: Any) -> Packed:
        """Turns a value into the form in which it travels."""

    @abstractmethod
    def with_topic(self, topic: str, value: Packed) -> Packed:
        """The pair of a topic and a small packed value, packed."""

    @abstractmethod
    def unpack(self, values: list[Any]) -> list[Any]:
        """Turns what has arrived back into values."""

    @abstractmethod
    def freeze(self, value: Any) -> bytes:
        """A value in a form that may be stored, and that every later release can `thaw`."""

    @abstractmethod
    def thaw(self, data: bytes, classes: Mapping[str, type]) -> Any:
        """The value that `freeze` stored. `classes` are those of a `Claimant`."""
