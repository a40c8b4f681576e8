"""`ctx`: what a task can do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from granules.kernel.life import OPEN, TRIGGER
from granules.kernel.mailbox import Taken
from granules.kernel.schedule import Schedule, Trigger
from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.model.errors import GraphError, unknown
from granules.model.graph import whole_number
from granules.model.task import Message, Upstream
from granules.node.gang.collectives import Collectives
from granules.wire.codec import ENVELOPE, LARGE, PLAIN, decode, encode, freeze
from granules.wire.keys import index_of

if TYPE_CHECKING:
    from numpy.random import Generator

    from granules.kernel.credit import Outlet
    from granules.node.data.source import Input
    from granules.node.instance import Instance


class Context(Collectives):
    """One instance's view of its job. It belongs to the thread that runs the round."""

    __slots__ = ("_box", "_direct", "_dirty", "_rng", "_seen", "index", "node", "size")

    def __init__(self, instance: Instance) -> None:
        self.index: int = instance.index
        self.size: int = instance.size
        self.node: int = instance.node.number
        self._instance = instance
        self._box = instance.life.box
        self._lock = instance.node.lock
        self._dirty = instance.node.dirty
        self._direct: Outlet | None = None  # where all goes, if there is only one place
        self._rng: Generator | None = None
        self._seen: set[Any] | None = None

    @property
    def round(self) -> int:
        """The number of this round, from 0."""
        return self._instance.life.round

    @property
    def now(self) -> float:
        """The time on the clock that schedules follow: `time.monotonic()`, or a test's own."""
        return self._instance.node.clock()

    @property
    def trigger(self) -> Trigger:
        """Why this round runs."""
        return TRIGGER[self._instance.votes]

    @property
    def inputs_ended(self) -> bool:
        """Whether all inputs had ended, and been taken, when this round began."""
        return not self._instance.votes & OPEN

    @property
    def cancelled(self) -> bool:
        """Whether the job has failed or been cancelled. A long round should then return."""
        return self._instance.job.cancelled

    @property
    def stopping(self) -> bool:
        """Whether `job.stop()` has been called. A source that loops in one round should end."""
        return self._instance.life.stopped or self.cancelled

    @property
    def rng(self) -> Generator:
        """A numpy generator of this instance's own, which follows from the job's seed."""
        if self._rng is None:
            from numpy.random import SeedSequence, default_rng

            instance = self._instance
            place = (instance.number, instance.index)
            self._rng = default_rng(SeedSequence(instance.job.plan.seed, spawn_key=place))
        return self._rng

    @property
    def upstream(self) -> list[Upstream]:
        """Each sender, by edge and then by index."""
        instance = self._instance
        sources = instance.job.sources[instance.number]
        with self._lock:
            unread = {inlet for inlet, _, _ in instance.life.box.hand}
            return [
                Upstream(
                    inlet.edge,
                    sources[inlet.edge],
                    inlet.sender,
                    inlet.sequence > inlet.finals + (inlet in unread),
                    inlet.finals > 0,
                    inlet.ended and not inlet.batches and inlet not in unread,
                )
                for inlet in instance.life.box.inlets
            ]

    def receive(self, edge: str | None = None, limit: int | None = None) -> list[Any]:
        """Takes the values that wait: all, or those of one edge, or at most `limit`."""
        box, lone = self._box, None
        if edge is None and limit is None and not box.unsettled:
            with self._lock:
                lone = box.take_lone()
                if box.owed:
                    self._repay()
        if lone is None:
            taken = self._take(edge, limit)
        else:
            inlet, values = lone
            if type(values[0]) is not tuple and (
                len(values) == 1 or tuple not in map(type, values)
            ):
                return values
            taken = [(inlet, 0, values)]
        found: list[Any] = []
        for run in taken:
            if tuple not in map(type, run[2]):
                found += run[2]
                continue
            for value in run[2]:
                if type(value) is tuple:
                    if value[0] == ENVELOPE:
                        if not self._admit(run[0], value):
                            continue
                        value = value[1]
                    value = decode(value)
                found.append(value)
        return found

    def messages(self, edge: str | None = None, limit: int | None = None) -> list[Message]:
        """As `receive`, with each value's edge, key, sender, sequence number and final flag."""
        return list(self._messages(self._take(edge, limit)))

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
        # The commonest case is written out here, as each further call would halve its rate.
        outlet = self._direct
        if (
            outlet is not None
            and type(value) in PLAIN
            and key is to is id is None
            and not final
            and outlet.emitted < outlet.mark
            and (size := value.__sizeof__()) < LARGE
        ):
            outlet.emitted += size
            outlet.pending.append(value)
            if not outlet.dirty:
                outlet.dirty = True
                self._dirty.append(outlet)
            return
        instance = self._instance
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot emit: use Schedule(at_start=True), and emit in run")
        ports = instance.ports
        if to is not None and to not in ports:
            raise GraphError(f"{unknown('edge', to, ports)} (from {instance.plan.name!r})")
        if not ports:
            raise GraphError(
                f"{instance.plan.name!r} has no edge to emit along: connect it to a stage, or use "
                "ctx.report to reach the host"
            )
        routed = [(p, p.choose(key, id)) for p in (ports.values() if to is None else [ports[to]])]
        encoded, size, buffers = encode(value)
        if key is not None or final or id is not None:
            if id is not None:
                index_of(id, 1)  # refuses an id whose copies might not be equal
            encoded = (ENVELOPE, encoded, freeze(key), bool(final), freeze(id))
            size += 64 + key.__sizeof__()
        for port, outlets in routed:
            for chosen in outlets or (None,):
                port.put(chosen, encoded, size, buffers)

    def report(self, value: Any) -> None:
        """Sends a value to the host, which gets it from the `Job`."""
        instance = self._instance
        if instance.job.cancelled and instance.life.state is not ACTIVATED:
            return  # the rest of a teardown must still run
        if not instance.restoring:  # or else its setup has reported this before
            instance.reports.put(instance.reports.outlets[0], *encode(value))

    def publish(self, topic: str, value: Any, key: Any = None) -> None:
        """Publishes a value to a stream, once all its subscribers have room."""
        self._instance.node.streams.publish(self._instance, topic, value, key)

    def read(self, name: str, limit: int | None = None) -> Any:
        """The next batch of a dataset's records. It is empty if none wait."""
        return self._feed(name).read(None if limit is None else whole_number("limit", limit))

    def load(self, name: str) -> Any:
        """All that is left of this instance's share of a dataset."""
        return self._feed(name).load()

    def write(self, name: str, records: Iterable[Any]) -> None:
        """Writes records to a dataset."""
        self._feed(name).write(records)

    def finish(self) -> None:
        """Makes this round the last, whatever the schedule says. In a gang, of all members."""
        with self._lock:
            self._instance.life.finish()

    def reschedule(self, schedule: Schedule) -> None:
        """Replaces the schedule after this round. Its count, delay and period start then."""
        if not isinstance(schedule, Schedule):
            raise GraphError(f"reschedule takes a Schedule, not {schedule!r}")
        self._instance.life.next_schedule = schedule

    def _open(self) -> None:
        """Setup is over, so emitting may start."""
        if len(self._instance.ports) == 1:
            (port,) = self._instance.ports.values()
            if len(port.outlets) == 1 and port.route in ("spread", "broadcast", "same"):
                self._direct = port.outlets[0]

    def _take(self, edge: str | None, limit: int | None) -> Taken:
        instance = self._instance
        if edge is not None and edge not in (sources := instance.job.sources[instance.number]):
            raise GraphError(f"{unknown('edge', edge, sources)} (to {instance.plan.name!r})")
        if limit is not None:
            limit = whole_number("limit", limit, least=0)
        box = instance.life.box
        with self._lock:
            if box.unsettled and not box.whole:
                box.settle()
            taken = box.take(edge, limit)
            if box.owed:
                self._repay()
        return taken

    def _repay(self) -> None:
        self._instance.node.repay(self._box)
        self._instance.node.pool.fill()

    def _admit(self, inlet: Any, envelope: tuple[Any, ...]) -> bool:
        """Notes what a message says of its sender. False means that it is a duplicate."""
        inlet.finals += envelope[3]
        if envelope[4] is None:
            return True
        id = decode(envelope[4])
        self._seen = seen = self._seen or set()
        if id in seen:
            inlet.duplicates += 1
            return False
        seen.add(id)
        return True

    def _messages(self, taken: Taken) -> Iterator[Message]:
        for inlet, first, values in taken:
            for sequence, value in enumerate(values, first):
                key, final = None, False
                if type(value) is tuple and value[0] == ENVELOPE:
                    if not self._admit(inlet, value):
                        continue
                    _, value, key, final, _ = value
                yield Message(decode(value), inlet.edge, decode(key), inlet.sender, sequence, final)

    def _feed(self, name: str) -> Input:
        feeds = self._instance.feeds
        if name not in feeds:
            raise GraphError(f"{unknown('dataset', name, feeds)} (of {self._instance.plan.name!r})")
        return feeds[name]
