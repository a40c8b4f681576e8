"""`ctx`, as `model.context` documents it. Names that are not there are for the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from granules.kernel.credit import Inlet
from granules.kernel.life import OPEN, TRIGGER
from granules.kernel.mailbox import Taken
from granules.kernel.routing import Misrouted
from granules.kernel.schedule import Schedule, Trigger
from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.model.context import Message, Upstream
from granules.model.errors import GraphError, unknown
from granules.model.graph import whole_number
from granules.model.keys import index_of
from granules.node.data.bindings import Bindings
from granules.node.edges.port import EdgePort
from granules.node.gang.collectives import Collectives
from granules.node.instance import Instance
from granules.wire.codec import ENVELOPE, LARGE, PLAIN, decode, encode, freeze
from granules.wire.frames import HOST
from granules.wire.plan import REPORT_WINDOW

if TYPE_CHECKING:
    from numpy.random import Generator


class TaskContext(Collectives):
    __slots__ = ("_box", "_data", "_rng", "_seen", "_shift", "emit", "node", "ports", "reports")

    def __init__(self, instance: Instance, data: Bindings) -> None:
        super().__init__(instance)
        self.node: int = instance.links.number
        self.ports: dict[str, EdgePort] = {}
        self.reports = EdgePort(instance, "reports", "same")
        self.reports.connect(instance.stage + instance.index, HOST, REPORT_WINDOW)
        self._box, self._data = instance.life.box, data
        self.emit: Callable[..., None] = self._emit
        self._rng: Generator | None = None
        self._seen: set[Any] | None = None
        self._shift = 0.0

    @property
    def round(self) -> int:
        return self.instance.life.round

    @property
    def now(self) -> float:
        return self.instance.links.clock() + self._shift

    @property
    def trigger(self) -> Trigger:
        return TRIGGER[self.instance.life.cause]

    @property
    def inputs_ended(self) -> bool:
        return not self.instance.life.cause & OPEN

    @property
    def cancelled(self) -> bool:
        return self.instance.job.cancelled

    @property
    def stopping(self) -> bool:
        return self.instance.life.stopped or self.cancelled

    @property
    def rng(self) -> Generator:
        if self._rng is None:
            from numpy.random import SeedSequence, default_rng

            seed, place = self.instance.job.plan.seed, (self.instance.number, self.index)
            self._rng = default_rng(SeedSequence(seed, spawn_key=place))
        return self._rng

    @property
    def upstream(self) -> list[Upstream]:
        sources = self.instance.job.sources[self.instance.number]
        with self.lock:
            unread = {inlet for inlet, _, _ in self._box.hand}
            return [
                Upstream(
                    inlet.edge,
                    sources[inlet.edge],
                    inlet.sender,
                    inlet.sequence > inlet.finals + (inlet in unread),
                    inlet.finals > 0,
                    inlet.ended and not inlet.batches and inlet not in unread,
                )
                for inlet in self._box.inlets
            ]

    def receive(self, edge: str | None = None, limit: int | None = None) -> list[Any]:
        box, lone = self._box, None
        if edge is None and limit is None and not box.unsettled:
            with self.lock:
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
        return list(self._messages(self._take(edge, limit)))

    def _emit(
        self,
        value: Any,
        key: Any = None,
        to: str | None = None,
        final: bool = False,
        id: Any = None,
    ) -> None:
        instance, ports = self.instance, self.ports
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot emit: use Schedule(at_start=True), and emit in run")
        if to is not None and to not in ports:
            raise GraphError(f"{unknown('edge', to, ports)} (from {instance.plan.name!r})")
        if not ports:
            raise GraphError(
                f"{instance.plan.name!r} has no edge to emit along: connect it to a stage, or use "
                "ctx.report to reach the host"
            )
        try:
            along = ports.values() if to is None else [ports[to]]
            routed = [(port, port.choose(key, id)) for port in along]
        except Misrouted as error:
            raise GraphError(*error.args) from None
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
        instance = self.instance
        if instance.job.cancelled and instance.life.state is not ACTIVATED:
            return  # the rest of a teardown must still run
        if not instance.restoring:  # or else its setup has reported this before
            self.reports.put(self.reports.outlets[0], *encode(value))

    def publish(self, topic: str, value: Any, key: Any = None) -> None:
        self._data.publisher.publish(topic, ((value, key),))

    def read(self, name: str, limit: int | None = None) -> Any:
        limit = None if limit is None else whole_number("limit", limit)
        return source.read(limit) if (source := self._data.source(name)) else []

    def load(self, name: str) -> Any:
        return source.load() if (source := self._data.source(name)) else []

    def write(self, name: str, records: Iterable[Any]) -> None:
        self._data.write(name, records)

    def finish(self) -> None:
        with self.lock:
            self.instance.life.finish()

    def reschedule(self, schedule: Schedule) -> None:
        if not isinstance(schedule, Schedule):
            raise GraphError(f"reschedule takes a Schedule, not {schedule!r}")
        self.instance.life.reschedule(schedule)

    def exits(self, to_host: bool = False) -> list[EdgePort]:
        """All its ports, or those that lead to the host."""
        own = filter(None, [self.reports, self._data.publisher.port])
        return [*own, *(() if to_host else self.ports.values())]

    def allow_emitting(self) -> None:
        if len(self.ports) == 1 and (only := next(iter(self.ports.values())).only()):
            self.emit = only.shortcut(PLAIN, LARGE, self._emit)

    def set_now(self, now: float) -> None:
        """Makes `now` go on from this time, as a checkpoint came from another clock."""
        self._shift = now - self.instance.links.clock()

    def save_state(self) -> dict[str, Any]:
        """Its part of a checkpoint. The keys belong to the stored format."""
        return {
            "rng": self._rng and self._rng.bit_generator.state,
            "ids": self._seen,
            "letters": self.seat.unsent() if self.seat else [],
            "ended edges": [name for name, port in self.ports.items() if port.outlets[0].ended],
        }

    def restore_state(self, saved: dict[str, Any]) -> None:
        self._seen = saved["ids"]
        if saved["rng"]:
            self.rng.bit_generator.state = saved["rng"]
        for to, value in saved["letters"]:
            assert self.seat is not None
            self.seat.outbox.append(self.seat.letter(to, value))

    def _take(self, edge: str | None, limit: int | None) -> Taken:
        instance, box = self.instance, self._box
        if edge is not None and edge not in (sources := instance.job.sources[instance.number]):
            raise GraphError(f"{unknown('edge', edge, sources)} (to {instance.plan.name!r})")
        if limit is not None:
            limit = whole_number("limit", limit, least=0)
        with self.lock:
            if box.unsettled and not box.whole:
                box.settle()
            taken = box.take(edge, limit)
            if box.owed:
                self._repay()
        return taken

    def _repay(self) -> None:
        self.instance.links.repay(self._box)
        self.instance.links.pool.fill()

    def _admit(self, inlet: Inlet, envelope: tuple[Any, ...]) -> bool:
        """Notes what a message says of its sender. False means that it is a duplicate."""
        duplicate = False
        if envelope[4] is not None:
            id, self._seen = decode(envelope[4]), self._seen or set()
            duplicate = id in self._seen
            self._seen.add(id)
        if duplicate or envelope[3]:
            inlet.note(envelope[3], duplicate)
        return not duplicate

    def _messages(self, taken: Taken) -> Iterator[Message]:
        for inlet, first, values in taken:
            for sequence, value in enumerate(values, first):
                key, final = None, False
                if type(value) is tuple and value[0] == ENVELOPE:
                    if not self._admit(inlet, value):
                        continue
                    _, value, key, final, _ = value
                yield Message(decode(value), inlet.edge, decode(key), inlet.sender, sequence, final)
