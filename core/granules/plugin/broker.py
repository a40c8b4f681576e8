"""The contract of a broker, which carries a deployment's streams."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from granules.model.errors import DatasetError
from granules.plugin.channels import Channels, Packed
from granules.plugin.dataset import Dataset
from granules.plugin.topics import StreamCursor, addressee, stranded

if TYPE_CHECKING:
    from concurrent.futures import Future

Keyed: TypeAlias = Sequence[tuple[Any, str | int | None]]
"""Values, each with its key."""


class Selection(NamedTuple):
    """Which of a broker's messages one instance wants.

    Attributes:
        topic: A pattern that all their topics fit, where `*` stands for any text.
        takes: `takes(topic, key, number)` says whether a message is for this instance. A message's
            number must be the same for every reader.
        ends_with: `ends_with(topic)` says whether `Broker.end` of that topic ends the subscription.
        topics: Whether records are `(topic, value)` pairs.
        earlier: After the stage has changed its size, the number that each instance had reached,
            for each former size. `takes` leaves out what they took, so few brokers need it. One
            that loses messages and gives their numbers to others lowers these in place.
    """

    topic: str
    takes: Callable[[str, str | int | None, int], bool]
    ends_with: Callable[[str], bool]
    topics: bool
    earlier: Sequence[list[int]] = ()


class Claimant(NamedTuple):
    """One instance of a stage that subscribes.

    Attributes:
        claim: The id of its stage's `Claim`.
        index: The instance's number.
        journalled: Whether the claim has a journal.
        classes: Its job's classes, for `Channels.thaw`.
    """

    claim: int
    index: int  # type: ignore[assignment]
    journalled: bool
    classes: Mapping[str, type]


class Claim(NamedTuple):
    """A stage's subscription to a topic, as the host knows it.

    In an update, a new claim with the same `journal` is leased before the old one is released, and
    may have another size.

    Attributes:
        id: The claim's number.
        topic: The topic or pattern.
        topics: Whether records are `(topic, value)` pairs.
        ranks: The rank of each instance. With checkpoints, these may change.
        journal: With checkpoints, the path of a file that the broker may keep in their folder.
    """

    id: int
    topic: str
    topics: bool
    ranks: Sequence[int]
    journal: str | None


class Lease:
    """What a broker holds in the host for a `Claim`. One that is itself a log needs nothing.

    All but `sync` and `narrow` are called with the lock of its `Channels` held.
    """

    backlog: int = 0
    """The bytes that it holds until the next checkpoint. Many bring that forward."""

    def start(self) -> None:
        """What is published from now on is for the stage."""

    def stop(self) -> None:
        """Its instances' input is to end, after all that has been published by now."""

    def sync(self, last: bool) -> None:
        """A checkpoint is being written: makes what has been published as safe as that."""

    def narrow(self) -> None:
        """An update is about to be stored, and this is the new graph's lease, not yet started.

        It refuses further values for the instances that the update removes, and waits for those on
        their way. `check_rescale` follows. If the update fails, `release` must undo this.
        """

    def release(self) -> None:
        """The job has ended."""


class Subscription(ABC):
    """One instance's messages, each once and in order. No method waits, or calls `notify`."""

    skipped: int = 0
    """The malformed messages that it has left out, as it was asked to."""

    def traffic(self) -> tuple[int, int]:
        """The bytes that have been taken and the messages that wait, if it can tell."""
        return 0, 0

    @abstractmethod
    def take(self, limit: int | None) -> list[Any]:
        """At most `limit` of the records that wait. After the last, it raises any failure."""

    @abstractmethod
    def state(self) -> tuple[bool, bool]:
        """Whether records or a failure wait, and whether more may yet come."""

    @abstractmethod
    def position(self) -> Any:
        """The position after all that has been taken, for a checkpoint."""

    def committed(self, position: Any) -> None:  # noqa: B027 (a log keeps its messages anyway)
        """No recovery will go back before this position."""

    def catch_up(self) -> Callable[[], bool]:
        """Gives a test: is all that has been published by now taken, or counted by `traffic`?

        A stop asks, to learn in which order to end a job's stages. What was sent through
        `Channels` has arrived by then. The test must also pass once nothing more will come.
        """
        return lambda: True

    @abstractmethod
    def stop(self) -> None:
        """Makes it end after all that has been published by now."""

    @abstractmethod
    def close(self) -> None:
        """Frees what it holds, here and in the broker."""


class Broker(ABC):
    """Messages by topic. Any thread may use it.

    It is built from the options of `Runtime(streams=)`, in the host and on each node that uses
    streams. Options whose names end in `_file` are paths, and have been made absolute. The
    constructor checks them and connects to nothing. Every failure is a `DatasetError`, and comes
    within a bounded time. What others can write to a broker must never be unpickled.

    A key is None, a short ASCII string with no spaces, or a whole number that stands for any other.
    """

    withdraws: bool = False
    """Whether a `publish` that is cancelled in time has surely reached nobody."""

    numbered: bool = False
    """Whether a position is the number of the last message passed, or a tuple that starts with it.

    Only then can a subscribing stage change its size. Numbers are those that `Selection` is given.
    """

    def attach(self, channels: Channels) -> None:  # noqa: B027 (most have a network of their own)
        """Follows the constructor, or in the host `open`, with a way to reach the other ranks."""

    def lease(self, claim: Claim) -> Lease:
        """The host calls it for each stage that subscribes, before its instances do."""
        return Lease()

    def check_rescale(self, claim: Claim, cursors: Sequence[Any], start: Any) -> None:
        """In the host: raises if a stage that is about to change its size would miss messages.

        `cursors` are from its dataset's `rescale`, and `start` is where its job began.
        """
        if not self.numbered:
            raise DatasetError(
                f"the positions in {claim.topic!r} cannot move to other instances, since those of "
                f"a {type(self).__name__} are not numbered: keep the stage's size"
            )
        for index, position in StreamCursor.of(cursors[0]).removed:
            if self._has_messages(claim.topic, index, start if position is None else position):
                raise stranded(claim.topic, index)

    def _has_messages(self, pattern: str, index: int, position: Any) -> bool:
        selection = Selection(
            pattern.replace("{index}", str(index)),
            lambda topic, *_: addressee(pattern, topic) == index,
            lambda _: False,
            False,
        )
        changed = threading.Event()
        with closing(self.subscribe(selection, position, changed.set)) as subscription:
            subscription.stop()
            while subscription.state() == (False, True):
                changed.wait()
                changed.clear()
            return bool(subscription.take(1))

    @abstractmethod
    def open(self) -> None:
        """Makes sure that the broker can be used. The host calls it before any node starts."""

    @abstractmethod
    def position(self) -> Any:
        """The end of all that has been published: a small value of built-in types.

        None means that it is no log, and carries only what has been claimed.
        """

    @abstractmethod
    def subscribe(
        self, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        """What follows a position. It does not wait, and `notify` says that its state changed."""

    def subscribe_as(
        self, claimant: Claimant, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        """What the runtime calls, for a broker that must know who subscribes."""
        return self.subscribe(selection, position, notify)

    @abstractmethod
    def publish(self, topic: str, values: Keyed) -> Future[None] | None:
        """Stores values, as they are now, in order. A cancel stops the trying. None is done."""

    def room(self, topic: str) -> tuple[int, int]:
        """In the host: the bytes that `send` surely takes now, of values with keys and without.

        It is called with the lock of its `Channels`. Ctrl-C may come at any point in it, so it
        changes nothing. A broker's other methods are called where none can come.
        """
        return 0, 0

    def send(self, values: Iterable[tuple[str, str | int | None, Packed]]) -> None:  # noqa: B027
        """With that lock: publishes small values that had `room`, each behind its topic and key.

        Here a key may be any short string.
        """

    def check(self, topic: str, values: Keyed) -> None:  # noqa: B027 (some take anything)
        """Raises what `publish` would, for values that must first wait for a checkpoint."""

    def publish_once(
        self, topic: str, values: Keyed, writer: str, first: int
    ) -> Future[None] | None:
        """As `publish`, in the host, of a writer's values from number `first`. It may repeat."""
        return self.publish(topic, values)

    def awaits(self, publishing: Future[None]) -> int | None:
        """The claim whose lack of room holds a `publish` back, so that a deadlock can be found."""
        return None

    @abstractmethod
    def end(self, topic: str) -> Future[None] | None:
        """Marks the end of a topic or a pattern, after all that has been stored."""

    @abstractmethod
    def close(self) -> None:
        """Fails what is under way, and frees every thread and connection."""


class Access(Protocol):
    """A stage's way to the broker, through the runtime, which knows of waits and checkpoints."""

    def subscribe(
        self, index: int, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        """As the broker's, for that instance. The position None is where the job started."""

    def publish(self, index: int, topic: str, values: Sequence[tuple[Any, Any]]) -> None:
        """As `ctx.publish` of that instance, for each value and key."""


class TopicDataset(Dataset):
    """A dataset that lives on the runtime's broker, as `"stream"` does. Its readers are `Feed`s.

    Attributes:
        topic: The topic or pattern that it claims as an input.
        topics: Whether records are `(topic, value)` pairs.
    """

    follow = pushed = True
    topic: str
    topics: bool

    access: Access
    """The runtime sets it, before `open` or `sink`."""
