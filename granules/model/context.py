"""The interface of `ctx`, and the records that it gives a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from granules.kernel.schedule import Schedule, Trigger

if TYPE_CHECKING:
    from numpy.random import Generator


class Message(NamedTuple):
    """A received value with its envelope. `sequence` counts from 0 per sender and receiver."""

    value: Any
    edge: str
    key: Any
    sender: int
    sequence: int
    final: bool


class Upstream(NamedTuple):
    """One sender, as far as this instance has taken its messages."""

    edge: str
    stage: str
    sender: int
    partial: bool
    final: bool
    ended: bool


@runtime_checkable
class Context(Protocol):
    """One instance's view of its job. It belongs to the thread that runs the round.

    `send` and all that follows it are for a gang, whose members must make the same calls in the
    same order.
    """

    index: int
    """This instance's number in its stage."""

    size: int
    """The number of instances in its stage."""

    node: int
    """The number of its node."""

    @property
    def round(self) -> int:
        """The number of this round, from 0."""

    @property
    def now(self) -> float:
        """The time on the clock that schedules follow: `time.monotonic()`, or a test's own."""

    @property
    def trigger(self) -> Trigger:
        """Why this round runs."""

    @property
    def inputs_ended(self) -> bool:
        """Whether all inputs had ended, and been taken, when this round began."""

    @property
    def cancelled(self) -> bool:
        """Whether the job has failed or been cancelled. A long round should then return."""

    @property
    def stopping(self) -> bool:
        """Whether `job.stop()` has been called. A source that loops in one round should end."""

    @property
    def rng(self) -> Generator:
        """A numpy generator of this instance's own, which follows from the job's seed."""

    @property
    def upstream(self) -> list[Upstream]:
        """Each sender, by edge and then by index."""

    def receive(self, edge: str | None = None, limit: int | None = None) -> list[Any]:
        """Takes the values that wait: all, or those of one edge, or at most `limit`."""

    def messages(self, edge: str | None = None, limit: int | None = None) -> list[Message]:
        """As `receive`, with each value's edge, key, sender, sequence number and final flag."""

    def emit(
        self,
        value: Any,
        key: Any = None,
        to: str | None = None,
        final: bool = False,
        id: Any = None,
    ) -> None:
        """Sends a value, as it is now, along every edge or along the one named `to`.

        It waits while the receiver has no room. A receiver drops a second message with one `id`.
        """

    def report(self, value: Any) -> None:
        """Sends a value to the host, which gets it from the `Job`."""

    def publish(self, topic: str, value: Any, key: Any = None) -> None:
        """Publishes a value to a stream, once all its subscribers have room."""

    def read(self, name: str, limit: int | None = None) -> Any:
        """The next batch of a dataset's records. It is empty if none wait."""

    def load(self, name: str) -> Any:
        """All that is left of this instance's share of a dataset."""

    def write(self, name: str, records: Iterable[Any]) -> None:
        """Writes records to a dataset."""

    def finish(self) -> None:
        """Makes this round the last, whatever the schedule says. In a gang, of all members."""

    def reschedule(self, schedule: Schedule) -> None:
        """Replaces the schedule after this round or call: count, delay and period start then."""

    def send(self, index: int, value: Any) -> None:
        """Sends a value, as it is now, to a member. The next `sync` delivers it."""

    def sync(self, senders: bool = False, local: bool = False) -> list[Any]:
        """Ends the superstep. Returns what was sent here, by sender and then in order of sending.

        With `senders`, as `(index, value)` pairs. With `local`, only the members on this machine
        meet, and only what they sent each other is delivered.
        """

    def allreduce(self, value: Any, op: str | Callable[[Any, Any], Any] = "sum") -> Any:
        """All members' values, folded in a fixed order, so that every member gets the same bits.

        A named `op` (sum, prod, min, max, any, all) works on arrays, tuples and lists element by
        element, and pairs neighbours. A function of two values is given them whole, left to right.
        """

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """The root's value."""

    def allgather(self, value: Any) -> list[Any]:
        """All members' values, in index order."""

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        """At the root, all members' values in index order. Elsewhere None."""

    def scatter(self, values: Iterable[Any] | None = None, root: int = 0) -> Any:
        """This member's item of the root's `values`."""

    def alltoall(self, values: Iterable[Any]) -> list[Any]:
        """Sends item i to member i, and returns one item from each, in index order."""
