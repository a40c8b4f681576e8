"""The interface of `ctx`, and the records that it gives a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from datetime import datetime, timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    SupportsIndex,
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
    """A received value, and where it came from. `ctx.messages` gives it.

    Attributes:
        value: What was emitted.
        edge: The name of the edge that it came along.
        key: Its key, or None.
        sender: The index of the instance that sent it.
        sequence: Its number among that sender's messages to this instance, from 0.
        final: Whether the sender marked it as a complete result.
    """

    value: Any
    edge: str
    key: Any
    sender: int
    sequence: int
    final: bool


class Upstream(NamedTuple):
    """What this instance has taken so far from one sender. `ctx.upstream` gives it.

    Attributes:
        edge: The name of the edge.
        stage: The name of the sender's stage.
        sender: The sender's index.
        partial: Whether a message that is not final has been taken.
        final: Whether a final message has been taken.
        ended: Whether the sender has ended.
    """

    edge: str
    stage: str
    sender: int
    partial: bool
    final: bool
    ended: bool


@runtime_checkable
class Group(Protocol):
    """The members of a gang, or some of them. All must make the same calls in the same order.

    A gang's `ctx` is the group of all its members, and `split` makes smaller ones.

    An `op` is `"sum"`, `"mean"`, `"prod"`, `"min"`, `"max"`, `"any"` or `"all"`. These work on
    arrays, tuples and lists by element, and on dicts by key, and combine neighbouring members in
    pairs. An `op` may also be a function of two whole values, which is applied from left to right.
    Either way, the result is the same to the last bit wherever the members run.

    `root` is a member's index. `out` is an array that is filled and returned, and may be the input.
    """

    index: int
    """This member's number, from 0."""

    size: int
    """The number of members."""

    def send(self, index: int, value: Any) -> None:
        """Sends a value, as it is now, to a member. The next `sync` delivers it."""

    @overload
    def sync(self, senders: Literal[True], local: bool = False) -> list[tuple[int, Any]]: ...
    @overload
    def sync(self, senders: bool = False, local: bool = False) -> list[Any]: ...
    def sync(self, senders: bool = False, local: bool = False) -> list[Any]:
        """Ends the superstep, and returns the values that were sent to this member.

        They are ordered by sender, and then as they were sent.

        Args:
            senders: Gives `(index, value)` pairs.
            local: Only the members on this machine meet. What was sent to others waits for a full
                `sync`.
        """

    def exchange(self, values: Mapping[int, T]) -> dict[int, T]:
        """Sends each value to the member whose index is its key, and returns theirs by index.

        Those members must name this one too. It waits for no others.
        """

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
        """Combines all members' values with `op`, and gives every member the result."""

    @overload
    def reduce(self, value: int, op: Fold = "sum", root: int = 0) -> int | None: ...
    @overload
    def reduce(self, value: T, op: Fold = "sum", root: int = 0) -> T | None: ...
    @overload
    def reduce(self, value: float, op: Literal["mean"], root: int = 0) -> float | None: ...
    @overload
    def reduce(self, value: Any, op: Summary, root: int = 0) -> Any: ...
    def reduce(self, value: Any, op: Op = "sum", root: int = 0) -> Any:
        """As `allreduce`, but only the root gets the result. The others get None."""

    def reduce_scatter(self, array: ArrayLike, op: Op = "sum") -> NDArray[Any]:
        """Combines all members' arrays with `op`, and gives each member its part of the result.

        The first axis is split as by `numpy.array_split`.
        """

    @overload
    def scan(self, value: int, op: Fold = "sum", exclusive: Literal[False] = False) -> int: ...
    @overload
    def scan(self, value: T, op: Fold = "sum", exclusive: Literal[False] = False) -> T: ...
    @overload
    def scan(self, value: T, op: Fold = "sum", exclusive: bool = False) -> T | None: ...
    @overload
    def scan(self, value: Any, op: Summary, exclusive: bool = False) -> Any: ...
    def scan(self, value: Any, op: Op = "sum", exclusive: bool = False) -> Any:
        """Combines the values of the members up to this one, from the left.

        With `exclusive`, this member's own value is left out, and the first member gets None.
        """

    @overload
    def broadcast(self, value: None = None, root: int = 0, out: Any = None) -> Any: ...
    @overload
    def broadcast(self, value: T | None, root: int = 0, out: Any = None) -> T: ...
    def broadcast(self, value: Any = None, root: int = 0, out: Any = None) -> Any:
        """Gives every member the root's value. The others' values are ignored."""

    @overload
    def allgather(self, value: T, out: None = None) -> list[T]: ...
    @overload
    def allgather(self, value: Any, out: Array) -> Array: ...
    def allgather(self, value: Any, out: Any = None) -> Any:
        """Gives every member a list of all members' values, in index order.

        With `out`, the values fill that array, whose first axis is the member's index.
        """

    def gather(self, value: T, root: int = 0) -> list[T] | None:
        """Gives the root a list of all members' values, in index order. The others get None."""

    @overload
    def scatter(self, values: None = None, root: int = 0) -> Any: ...
    @overload
    def scatter(self, values: Iterable[T] | None, root: int = 0) -> T: ...
    def scatter(self, values: Iterable[Any] | None = None, root: int = 0) -> Any:
        """Gives member i item i of the root's `values`."""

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
        """Returns the group of the members that gave an equal `color`, or None if that is None.

        They are numbered in the order of `key`, and then of their index here. Only the new group's
        members meet in its calls, and its messages are its own.
        """

    def shared(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = "float64"
    ) -> NDArray[Any]:
        """Returns one zeroed, writable array for the members on this machine.

        All of them must call it. What one writes before a `sync`, the others can read after it.
        """


@runtime_checkable
class Context(Group, Protocol):
    """The type of `ctx`, through which an instance of a task reaches its job.

    Annotate with it: `def run(self, ctx: Context) -> None`. Only the thread that runs the round may
    use it. `index` is the instance's number, and `size` the number of instances in its stage. In a
    gang, it also has all the calls of a `Group`.
    """

    node: int
    """The number of its node."""

    @property
    def round(self) -> int:
        """The number of this round, from 0."""

    @property
    def now(self) -> float:
        """The time on the clock that schedules follow: `time.monotonic()`, or a test's own.

        It never goes back across a checkpoint.
        """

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
    def malformed_names(self) -> tuple[str, ...]:
        """Those of `output_names` that an input's `on_malformed` sends records to."""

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

    @property
    def watermark_by_key(self) -> Callable[[Any], float] | None:
        """After an upgrade, a function that gives how far the watermark has come for a key.

        A rescaling or a drop can take `watermark` back, so a key may have seen a later one. It is
        None at other times, and once `watermark` has caught up.
        """

    def advance_watermark(self, time: float | datetime) -> None:
        """Promises that, after this round, the instance emits no record from before `time`."""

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
        """Returns a mapping that is saved in checkpoints, and whose keys move in a rescale.

        Args:
            name: Tells it from the instance's other mappings. The same name gives the same mapping.
            default: Makes the value of a missing key, as in a `defaultdict`.
            ttl: An entry is removed this long after it was last written.
        """

    def set_timer(
        self,
        key: Any,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        watermark: float | datetime | None = None,
    ) -> None:
        """Sets a timer, which brings a round when it is due. `fired` then gives its key.

        Args:
            key: The timer's key. A key has one timer, so this replaces any other.
            after: It is due after so many seconds, or a `timedelta`.
            at: It is due at a `datetime`, a `time.time()`, or a time on the scale of `ctx.now`.
            watermark: It is due once `ctx.watermark` has reached this time.
        """

    def cancel_timer(self, key: Any) -> None:
        """Removes the key's timer, if it has one."""

    def fired(self) -> list[Any]:
        """Takes the keys whose timers are due, earliest first."""

    def hold(
        self,
        watermark: float | datetime | None = None,
        until: float | None = None,
        busy: bool = False,
        calls: dict[Any, tuple[float, Any]] | None = None,
    ) -> None:
        """Keeps the instance from ending, even after a stop, while work goes on between rounds.

        Its input may wait meanwhile, and a stop brings a round. Each call replaces the last. A
        checkpoint does not save the hold, so call it again in `restored`.

        Args:
            watermark: No later watermark than this goes downstream.
            until: A round comes when `ctx.now` reaches this.
            busy: Whether other threads are at work. A virtual clock then waits for `wake`.
            calls: The work under way, for `job.stacks()`. Any thread may keep this dict up to date.
                Each value is a pair: the `time.monotonic()` at which a call began, and its thread
                or coroutine.
        """

    def release(self) -> None:
        """Ends the `hold`."""

    def wake(self) -> None:
        """Brings one more round. Unlike the rest of `ctx`, any thread may call it."""

    def receive(self, edge: str | None = None, limit: int | None = None) -> list[Any]:
        """Takes the values that wait: all, or those of one `edge`, or at most `limit`.

        What is left stays queued, and holds its senders back.
        """

    def messages(self, edge: str | None = None, limit: int | None = None) -> list[Message]:
        """As `receive`, but gives each value as a `Message`, with its key and its sender."""

    def emit(
        self,
        value: Any,
        key: Any = None,
        to: str | None = None,
        final: bool = False,
        id: Any = None,
    ) -> None:
        """Sends a value, as it is now, to the next stages. It waits while a receiver has no room.

        Args:
            value: Anything that can be pickled.
            key: Chooses the receiver on an edge that routes by key.
            to: The name of one edge. By default the value goes along every edge.
            final: Marks the value as a complete result.
            id: A receiver drops a second message with the same id. It remembers each id until it
                ends, all but the last 20,000 in a temporary file.
        """

    def emit_many(
        self, values: Iterable[Any], key: Callable[[Any], Any] | None = None, to: str | None = None
    ) -> None:
        """As one `emit` for each value. `key` is a function of the value."""

    def emit_table(
        self, table: Any, by: str | Sequence[str] | None = None, to: str | None = None
    ) -> None:
        """Splits a table by key, and sends each instance its rows as one `pyarrow.Table`.

        It needs the extra `arrow`.

        Args:
            table: An Arrow, pandas or polars table.
            by: The column that holds the key, or a list of columns whose values make a tuple. A row
                goes where `emit` would send its key, and a null key is an error. Without `by`, the
                table goes whole.
            to: As in `emit`.
        """

    def report(self, value: Any, now: bool = False) -> None:
        """Sends a value to the host, which gets it from the `Job`.

        With `now` it does not wait for a checkpoint, and so may come again after a recovery.
        """

    def publish(self, topic: str, value: Any, key: Any = None, now: bool = False) -> None:
        """Publishes a value, once the topic's subscribers have room.

        Values with one `key` go to one instance, and `now` is as in `report`. A task's end does not
        close the topic.
        """

    def read(self, name: str, limit: int | None = None) -> Any:
        """Takes the next batch of the named dataset, of at most `limit` records.

        The batch is empty if none wait.
        """

    def load(self, name: str) -> Any:
        """Takes all that is left of this instance's share of the named dataset, as one batch."""

    def write(self, name: str, records: Iterable[Any]) -> None:
        """Writes records, or a table, to the named dataset."""

    def checkpoint(self, state: Any) -> None:
        """Waits for all members of the gang, and saves each one's `state` if that is due."""

    def restore(self, default: Any = None) -> Any:
        """Returns the state that this round last saved with `checkpoint`, or else `default`.

        All members must call it, once.
        """

    def finish(self) -> None:
        """Makes this round the last, whatever the schedule says. In a gang, it ends all members."""

    def reschedule(self, schedule: Schedule) -> None:
        """Replaces the schedule. Its count, delay and period start when this round or call ends."""
