"""The interface of `ctx`, and the records that it gives a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from datetime import datetime, timedelta
from math import inf
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
    runtime_checkable,
)

from granules.kernel.schedule import Schedule, Trigger

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import ArrayLike, DTypeLike, NDArray

T = TypeVar("T")
Array = TypeVar("Array", bound="NDArray[Any]")

# The first kind gives a value of the type that it was given. The second may give another.
Fold: TypeAlias = Literal["sum", "prod", "min", "max"] | Callable[[Any, Any], Any]
Summary: TypeAlias = Literal["mean", "any", "all"]
Op: TypeAlias = Fold | Summary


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
class Group(Protocol):
    """A gang's members, or some of them. All must make the same calls in the same order.

    An `op` is a function of two values, which is given them whole from left to right, or a name:
    sum, mean, prod, min, max, any or all. Those work on arrays, tuples and lists by element and on
    dicts by key, and pair neighbours. Either way the bits do not depend on where members run.

    `out` is an array that is filled and returned, and may be the input.
    """

    index: int
    """This member's number, from 0."""

    size: int
    """The number of members."""

    def send(self, index: int, value: Any) -> None:
        """Sends a value, as it is now, to a member. The next `sync` delivers it."""

    def sync(self, senders: bool = False, local: bool = False) -> list[Any]:
        """Ends the superstep. Returns what was sent here, by sender and then in order of sending.

        With `senders`, as `(index, value)` pairs. With `local`, only the members on this machine
        meet, and only what they sent each other is delivered.
        """

    def exchange(self, values: Mapping[int, T]) -> dict[int, T]:
        """Swaps values with those members, which must name this one, and waits for no others."""

    @overload
    def allreduce(self, value: int, op: Fold = "sum") -> int: ...
    @overload
    def allreduce(self, value: T, op: Fold = "sum", out: Any = None) -> T: ...
    @overload
    def allreduce(self, value: float, op: Literal["mean"]) -> float: ...
    @overload
    def allreduce(self, value: float, op: Literal["any", "all"]) -> bool: ...
    @overload
    def allreduce(self, value: NDArray[Any], op: Summary, out: Any = None) -> NDArray[Any]: ...
    @overload
    def allreduce(self, value: Any, op: Summary, out: Any = None) -> Any: ...
    def allreduce(self, value: Any, op: Op = "sum", out: Any = None) -> Any:
        """All members' values, folded into one."""

    @overload
    def reduce(self, value: T, op: Fold = "sum", root: int = 0) -> T | None: ...
    @overload
    def reduce(self, value: float, op: Literal["mean"], root: int = 0) -> float | None: ...
    @overload
    def reduce(self, value: Any, op: Summary, root: int = 0) -> Any: ...
    def reduce(self, value: Any, op: Op = "sum", root: int = 0) -> Any:
        """As `allreduce` at the root, and elsewhere None."""

    def reduce_scatter(self, array: ArrayLike, op: Op = "sum") -> NDArray[Any]:
        """This member's part of the `allreduce`, whose first axis is split as by `array_split`."""

    @overload
    def scan(self, value: T, op: Fold = "sum", exclusive: Literal[False] = False) -> T: ...
    @overload
    def scan(self, value: T, op: Fold = "sum", exclusive: bool = False) -> T | None: ...
    @overload
    def scan(self, value: Any, op: Summary, exclusive: bool = False) -> Any: ...
    def scan(self, value: Any, op: Op = "sum", exclusive: bool = False) -> Any:
        """The values up to this one, folded from the left. `exclusive` gives the first None."""

    @overload
    def broadcast(self, value: None = None, root: int = 0, out: Any = None) -> Any: ...
    @overload
    def broadcast(self, value: T | None, root: int = 0, out: Any = None) -> T: ...
    def broadcast(self, value: Any = None, root: int = 0, out: Any = None) -> Any:
        """The root's value."""

    @overload
    def allgather(self, value: T, out: None = None) -> list[T]: ...
    @overload
    def allgather(self, value: Any, out: Array) -> Array: ...
    def allgather(self, value: Any, out: Any = None) -> Any:
        """A list of all members' values, in index order. `out` has one more axis, by member."""

    def gather(self, value: T, root: int = 0) -> list[T] | None:
        """At the root, all members' values in index order. Elsewhere None."""

    @overload
    def scatter(self, values: None = None, root: int = 0) -> Any: ...
    @overload
    def scatter(self, values: Iterable[T] | None, root: int = 0) -> T: ...
    def scatter(self, values: Iterable[Any] | None = None, root: int = 0) -> Any:
        """This member's item of the root's `values`."""

    @overload
    def alltoall(self, values: Iterable[T], out: None = None) -> list[T]: ...
    @overload
    def alltoall(self, values: Iterable[Any], out: Array) -> Array: ...
    def alltoall(self, values: Iterable[Any], out: Any = None) -> Any:
        """Sends item i to member i, and returns one item from each, as `allgather` does."""

    @overload
    def split(self, color: int | str | tuple[Any, ...], key: Any = None) -> Group: ...
    @overload
    def split(self, color: object, key: Any = None) -> Group | None: ...
    def split(self, color: Any, key: Any = None) -> Group | None:
        """The members that gave an equal `color`, in the order of their keys. None gives None."""

    def shared(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
        """One zeroed, writable array for this machine's members. A `sync` orders their writes."""


@runtime_checkable
class Context(Group, Protocol):
    """One instance's view of its job. It belongs to the thread that runs the round.

    `index` and `size` are of its stage. The calls of a `Group` are for a gang.
    """

    node: int
    """The number of its node."""

    @property
    def round(self) -> int:
        """The number of this round, from 0."""

    @property
    def now(self) -> float:
        """The time on the clock that schedules follow: `time.monotonic()`, or a test's own."""

    @property
    def time(self) -> datetime:
        """The wall clock, in the zone of its schedule, or else in UTC."""

    @property
    def tick(self) -> datetime | None:
        """The calendar time that this round runs for. None if it runs for something else."""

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

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of its stage's input datasets."""

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of its stage's output datasets."""

    @property
    def input_edges(self) -> tuple[str, ...]:
        """The names of the edges that lead to its stage."""

    @property
    def output_edges(self) -> Mapping[str, str | Callable[[Any, int], int]]:
        """The edges that leave its stage: by name, their routes."""

    @property
    def watermark(self) -> float:
        """The event time, in seconds, before which no record is still to come.

        It stays the same during a round, and covers what earlier rounds took. It starts at minus
        infinity, and is infinite once all inputs have ended.
        """

    def advance_watermark(self, time: float | datetime) -> None:
        """Promises that after this round it emits no record of an earlier time."""

    @overload
    def state(
        self, name: str, default: type[T], ttl: float | timedelta | None = None
    ) -> MutableMapping[Any, T]: ...
    @overload
    def state(
        self, name: str, default: Callable[[], T], ttl: float | timedelta | None = None
    ) -> MutableMapping[Any, T]: ...
    @overload
    def state(
        self, name: str, default: None = None, ttl: float | timedelta | None = None
    ) -> MutableMapping[Any, Any]: ...
    def state(
        self,
        name: str,
        default: Callable[[], Any] | None = None,
        ttl: float | timedelta | None = None,
    ) -> MutableMapping[Any, Any]:
        """A mapping by key that the runtime saves as it changes, and moves with its keys.

        `default` makes the value of a missing key. An entry goes `ttl` after it was last written.
        """

    def set_timer(
        self,
        key: Any,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        watermark: float | datetime | None = None,
    ) -> None:
        """Brings a round after a while, at a time, or at a watermark. A key has one timer."""

    def cancel_timer(self, key: Any) -> None:
        """Removes the key's timer, if it has one."""

    def fired(self) -> list[Any]:
        """Takes the keys whose timers are due, earliest first."""

    def hold(
        self, watermark: float | datetime = inf, until: float = inf, busy: bool = False
    ) -> None:
        """Says that work goes on between rounds, so the instance must not end, even after a stop.

        Its input may wait meanwhile, and no later watermark than this goes downstream. A round
        comes when `ctx.now` is `until`. If threads are `busy`, a virtual clock waits for `wake`.
        Each call replaces the last. A checkpoint does not save it: call it again in `restored`.
        """

    def release(self) -> None:
        """Ends the `hold`."""

    def wake(self) -> None:
        """Brings one more round. Unlike the rest of `ctx`, any thread may call it."""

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

    def emit_many(
        self, values: Iterable[Any], key: Callable[[Any], Any] | None = None, to: str | None = None
    ) -> None:
        """As one `emit` for each value. `key` is a function of the value."""

    def emit_table(
        self, table: Any, by: str | Sequence[str] | None = None, to: str | None = None
    ) -> None:
        """Splits a table by the key in column `by`, and sends each instance its rows.

        It takes an Arrow, pandas or polars table, and they arrive as one `pyarrow.Table`. Several
        columns make a tuple for a key. Without `by`, the table goes whole.
        """

    def report(self, value: Any, now: bool = False) -> None:
        """Sends a value to the host, which gets it from the `Job`.

        With `now` it does not wait for a checkpoint, and so may come again after a recovery.
        """

    def publish(self, topic: str, value: Any, key: Any = None, now: bool = False) -> None:
        """Publishes a value, once the stream's subscribers have room. `now` is as in `report`."""

    def read(self, name: str, limit: int | None = None) -> Any:
        """The next batch of a dataset's records. It is empty if none wait."""

    def load(self, name: str) -> Any:
        """All that is left of this instance's share of a dataset."""

    def write(self, name: str, records: Iterable[Any]) -> None:
        """Writes records to a dataset."""

    def checkpoint(self, state: Any) -> None:
        """A barrier of a gang, at which the job saves each member's `state` if that is due."""

    def restore(self, default: Any = None) -> Any:
        """The state that this round last saved, or else `default`. All members call it, once."""

    def finish(self) -> None:
        """Makes this round the last, whatever the schedule says. In a gang, of all members."""

    def reschedule(self, schedule: Schedule) -> None:
        """Replaces the schedule after this round or call: count, delay and period start then."""
