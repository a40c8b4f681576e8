"""`ctx`, as `model.context` documents it. Names that are not there are for the engine.

What a task passes in is typed `Any`, since compiled code would refuse what plain code takes, such
as numpy's integers, or explains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from granules.kernel.ballot import Ballot
from granules.kernel.credit import Inlet
from granules.kernel.life import TRIGGER
from granules.kernel.mailbox import Taken
from granules.kernel.routing import Misrouted
from granules.kernel.schedule import Schedule, Trigger
from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.model.context import Message, Upstream
from granules.model.errors import GraphError, unknown
from granules.model.graph import whole_number
from granules.model.keys import index_of
from granules.node.data.bindings import Bindings
from granules.node.data.retries import Tracked
from granules.node.edges.duplicates import SeenIds
from granules.node.edges.port import EdgePort
from granules.node.gang.group import Group
from granules.node.gang.resident import Server
from granules.node.instance import Instance
from granules.node.services.console import Console
from granules.wire.codec import ENVELOPE, LARGE, PLAIN, decode, encode, freeze
from granules.wire.frames import HOST
from granules.wire.plan import REPORT_WINDOW
from granules.wire.recipes import Reported

if TYPE_CHECKING:
    from numpy.random import Generator


class TaskContext(Group):
    __slots__ = (
        "_box", "_console", "_data", "_loaded", "_rng", "_seen", "_shift", "_tracked",
        "_unsplit", "aside", "emit", "lock", "midround", "node", "ports", "reports",
    )  # fmt: skip

    def __init__(self, instance: Instance, data: Bindings, console: Console) -> None:
        super().__init__(instance, instance.index, instance.size)
        self.lock, self._console = instance.links.lock, console
        self.node: int = instance.links.number
        self.ports: dict[str, EdgePort] = {}
        self.reports = EdgePort(instance, "reports", "same")
        self.reports.connect(instance.stage + instance.index, HOST, REPORT_WINDOW)
        self._box, self._data = instance.life.box, data
        self.emit: Callable[..., None] = self._emit
        self._rng: Generator | None = None
        self._seen: SeenIds | None = None
        self._loaded: int | None = None  # its `_results`, when this round loaded a dataset
        self._tracked: list[Tracked] | None = [] if instance.plan.on_error == "continue" else None
        self._unsplit = 0  # records of this round that cannot be given back singly
        self.aside = False  # whether its reports must be told from what a program returns
        self._shift = 0.0
        self.midround: Any = None  # in a gang with checkpoints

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
        return self.instance.life.has_ended()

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

    def receive(self, edge: Any = None, limit: Any = None) -> list[Any]:
        box, lone = self._box, None
        if self.instance.restoring:
            return []
        if self._tracked is not None:
            return self._track_messages(edge, limit, whole=False)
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

    def messages(self, edge: Any = None, limit: Any = None) -> list[Message]:
        if self.instance.restoring:
            return []
        if self._tracked is not None:
            return self._track_messages(edge, limit, whole=True)
        return [message for _, _, message in self._messages(self._take(edge, limit))]

    def _emit(
        self,
        value: Any,
        key: Any = None,
        to: Any = None,
        final: Any = False,
        id: Any = None,
    ) -> None:
        instance, ports = self.instance, self.ports
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot emit: use Schedule(at_start=True), and emit in run")
        if instance.restoring:
            return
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
        if instance.life.loops and all(port.is_shut() for port in along):
            self._refuse_feedback([port.name for port in along])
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
        if not instance.restoring:  # or else it has reported this before
            self.reports.put(
                self.reports.outlets[0], *encode(Reported(value) if self.aside else value)
            )

    def publish(self, topic: Any, value: Any, key: Any = None) -> None:
        self._data.publisher.publish(topic, ((value, key),))

    def read(self, name: Any, limit: Any = None) -> Any:
        limit = None if limit is None else whole_number("limit", limit)
        if (source := self._data.source(name)) is None:
            return []
        if self._is_withheld(name):
            return source.dataset.join([])
        if self._tracked is None:
            return source.read(limit)
        records = source.read(1 if limit is None and self._is_single() else limit)
        return self._track(records, partial(source.put_back, records))

    def load(self, name: Any) -> Any:
        if (source := self._data.source(name)) is None:
            return []
        if self._is_withheld(name):
            return source.dataset.join([])
        if self.instance.life.state is ACTIVATED:
            self._loaded, self.instance.reviews_round = self._results(), True
        records = source.load()
        return self._track(records, partial(source.put_back, records))

    def write(self, name: Any, records: Iterable[Any]) -> None:
        self._data.write(name, records)

    def checkpoint(self, state: Any) -> None:
        self._check_in_gang_round("checkpoint")
        if self.midround is None:
            self.is_vetoed("checkpoint", False)
        else:
            self.midround.checkpoint(state)

    def restore(self, default: Any = None) -> Any:
        self._check_in_gang_round("restore")
        return default if self.midround is None else self.midround.restore(default)

    def finish(self) -> None:
        with self.lock:
            self.instance.life.finish()

    def reschedule(self, schedule: Any) -> None:
        if not isinstance(schedule, Schedule):
            raise GraphError(f"reschedule takes a Schedule, not {schedule!r}")
        self.instance.life.reschedule(schedule)

    @property
    def ballot(self) -> Ballot | None:
        return self.seat.gang.ballot if self.seat else None

    def serve_calls(self, model: Any) -> None:
        assert self.seat is not None
        Server(self.seat, self, model, self._console).serve()

    def exits(self, to_host: bool = False) -> list[EdgePort]:
        """All its ports, or those that lead to the host."""
        own = filter(None, [self.reports, self._data.publisher.port])
        return [*own, *(() if to_host else self.ports.values())]

    def allow_emitting(self) -> None:
        if self.instance.restoring:
            return
        if len(self.ports) == 1 and (only := next(iter(self.ports.values())).only()):
            self.emit = only.shortcut(PLAIN, LARGE, self._emit)

    def set_now(self, now: float) -> None:
        """Makes `now` go on from this time, as a checkpoint came from another clock."""
        self._shift = now - self.instance.links.clock()

    def review_round(self, failed: bool) -> int:
        """Follows a round that loaded or tracked anything. Gives the records that it cost."""
        self.instance.reviews_round, loaded, self._loaded = False, self._loaded, None
        if not failed and loaded is not None and self._results() != loaded:
            with self.lock:
                self.instance.life.spend()
        if failed and self._results():
            self._data.tally.gave = True
        cost, self._unsplit = self._unsplit, 0
        while self._tracked:
            batch = self._tracked.pop()
            cost += batch.abandon() if failed else 0
        return cost

    def close(self) -> None:
        if self._data.tally.batched and self._results():
            self._data.tally.gave = True
        if self._seen and not self.instance.job.plan.checkpointed:  # or else it is yet to be saved
            self._seen.close()

    def save_state(self) -> dict[str, Any]:
        """Its part of a checkpoint. The keys belong to the stored format."""
        return {
            "rng": self.rng_state(),
            "ids": self._seen and self._seen.all(),
            "letters": self.unsent(),
            "ended edges": [name for name, port in self.ports.items() if port.outlets[0].ended],
        }

    def rng_state(self) -> Any:
        return self._rng and self._rng.bit_generator.state

    def has_result(self) -> bool | None:
        """Whether this round has given a result since it loaded a dataset. None if it has not."""
        return None if self._loaded is None else self._loaded != self._results()

    def restore_result(self, given: bool | None) -> None:
        self._loaded = None if given is None else -1 if given else self._results()
        self.instance.reviews_round = True

    def restore_state(self, saved: dict[str, Any]) -> None:
        self._seen = SeenIds(saved["ids"]) if saved["ids"] else None
        if saved["rng"]:
            self.rng.bit_generator.state = saved["rng"]
        self.resend(saved["letters"])

    def _check_in_gang_round(self, name: str) -> None:
        instance = self.instance
        if self.seat is None:
            raise GraphError(f"ctx.{name} needs a gang: add {instance.plan.name!r} with gang=True")
        if instance.life.state != ACTIVATED:
            raise GraphError(f"ctx.{name} works inside a round, and not in setup or teardown")

    def _is_withheld(self, name: Any) -> bool:
        """Whether a dataset's next records belong after the `restore` that is yet to come."""
        repeats = self.instance.restoring and self.instance.life.state == ACTIVATED
        return repeats and not self.midround.can_read_again(name)

    def _take(self, edge: Any, limit: Any) -> Taken:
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
        if not self.instance.job.cancelled:  # an abandoned round may be interrupted anywhere
            self.instance.links.repay(self._box)
            self.instance.links.pool.fill()

    def _admit(self, inlet: Inlet, envelope: tuple[Any, ...]) -> bool:
        """Notes what a message says of its sender. False means that it is a duplicate."""
        duplicate = False
        if envelope[4] is not None:
            self._seen = self._seen or SeenIds()
            duplicate = not self._seen.add(decode(envelope[4]))
        if duplicate or envelope[3]:
            inlet.note(envelope[3], duplicate)
        return not duplicate

    def _messages(self, taken: Taken) -> Iterator[tuple[Inlet, Any, Message]]:
        for inlet, first, values in taken:
            for number, sent in enumerate(values, first):
                value, key, final = sent, None, False
                if type(sent) is tuple and sent[0] == ENVELOPE:
                    if not self._admit(inlet, sent):
                        continue
                    _, value, key, final, _ = sent
                opened = Message(
                    decode(value), inlet.edge, decode(key), inlet.sender, number, final
                )
                yield inlet, sent, opened

    def _refuse_feedback(self, edges: list[str]) -> None:
        if not self.stopping:  # which may cut a loop short
            raise GraphError(
                f"edge {edges[0]!r} has closed, as its cycle was quiet, so the message would be "
                "lost: send feedback sooner, and none once ctx.inputs_ended"
            )

    def _results(self) -> int:
        sent = sum(outlet.emitted for port in self.exits() for outlet in port.outlets)
        return sent + self._data.writes + self.instance.meter.published

    def _is_single(self) -> bool:
        life = self.instance.life
        return life.state is ACTIVATED and life.takes_singly() and not life.box.whole

    def _track(self, records: Any, give_back: Callable[[int], None]) -> Any:
        if self._tracked is None or self.instance.life.state is not ACTIVATED:
            return records
        if len(records):
            self._data.tally.feed(self.instance.life.round)
        if len(records) < 2:
            return records
        self.instance.reviews_round = True
        if type(records) is not list or self._box.whole:
            self._unsplit += len(records)
            return records
        self._tracked.append(Tracked(records, give_back))
        return self._tracked[-1]

    def _track_messages(self, edge: Any, limit: Any, whole: bool) -> list[Any]:
        limit = 1 if limit is None and self._is_single() else limit
        taken = list(self._messages(self._take(edge, limit)))

        def give_back(count: int) -> None:
            for inlet, sent, message in taken[::-1][:count]:
                if (
                    self._seen
                    and type(sent) is tuple
                    and sent[0] == ENVELOPE
                    and sent[4] is not None
                ):
                    self._seen.remove(decode(sent[4]))
                with self.lock:
                    inlet.note(-message.final, False)
                    self._box.put_back(inlet, [sent])

        found: list[Any] = self._track([m if whole else m.value for _, _, m in taken], give_back)
        return found
