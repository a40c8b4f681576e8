"""`ctx`, as `model.context` documents it. Names that are not there are for the engine.

What a task passes in is typed `Any`, since compiled code would refuse what plain code takes, such
as numpy's integers, or explains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from granules.kernel.ballot import Ballot
from granules.kernel.mailbox import Taken
from granules.kernel.schedule import Schedule, Trigger
from granules.kernel.state import ACTIVATED
from granules.kernel.votes import TIMER, TRIGGER
from granules.model.context import Message, Upstream
from granules.model.errors import GraphError, unknown
from granules.model.graph import whole_number
from granules.model.times import epoch_seconds
from granules.node.data.bindings import Bindings
from granules.node.data.retries import Tracked
from granules.node.edges.duplicates import SeenIds
from granules.node.edges.port import EdgePort
from granules.node.edges.receiving import Opener
from granules.node.edges.sending import Emitter
from granules.node.gang.group import Group
from granules.node.gang.resident import Server
from granules.node.instance import Instance
from granules.node.services.console import Console
from granules.wire.codec import ENVELOPE, encode
from granules.wire.protocol.frames import HOST
from granules.wire.protocol.plan import REPORT_WINDOW
from granules.wire.recipes import Reported

if TYPE_CHECKING:
    from numpy.random import Generator


class TaskContext(Group):
    __slots__ = (
        "_box", "_console", "_data", "_emitter", "_loaded", "_opener", "_rng", "_shift",
        "_tracked", "_unsplit", "aside", "calls", "emit", "lock", "midround", "node", "ports",
        "reports",
    )  # fmt: skip

    def __init__(self, instance: Instance, data: Bindings, console: Console) -> None:
        super().__init__(instance, instance.index, instance.size)
        self.lock, self._console = instance.links.lock, console
        self.node: int = instance.links.number
        self._emitter, self._opener = Emitter(instance), Opener()
        self.ports: dict[str, EdgePort] = self._emitter.ports
        self.reports = EdgePort(instance, "reports", "same")
        self.reports.connect(instance.stage + instance.index, HOST, REPORT_WINDOW)
        self._box, self._data = instance.life.box, data
        self.emit: Callable[..., None] = self._emitter.emit
        self._rng: Generator | None = None
        self._loaded: int | None = None  # its `_results`, when this round loaded a dataset
        self._tracked: list[Tracked] | None = [] if instance.plan.on_error == "continue" else None
        self._unsplit = 0  # records of this round that cannot be given back singly
        self.aside = False  # whether its reports must be told from what a program returns
        self.calls: Any = None  # as `hold` was last given them
        self._shift = 0.0
        self.midround: Any = None  # in a gang with checkpoints

    @property
    def round(self) -> int:
        return self.instance.life.round

    @property
    def now(self) -> float:
        return self.instance.links.clock() + self._shift

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.instance.links.wall(), self.instance.life.schedule.zone)

    @property
    def tick(self) -> datetime | None:
        life = self.instance.life
        if life.calendar is None or not life.cause & TIMER or life.calendar.taken == -inf:
            return None
        return datetime.fromtimestamp(life.calendar.taken, life.schedule.zone)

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

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self._data.sources)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self._data.outputs)

    @property
    def malformed_names(self) -> tuple[str, ...]:
        letters = {plan.letters for plan in self.instance.plan.datasets.values()}
        return tuple([name for name in self._data.outputs if name in letters])

    @property
    def input_edges(self) -> tuple[str, ...]:
        return tuple(self.instance.job.sources[self.instance.number])

    @property
    def output_edges(self) -> dict[str, Any]:
        return {name: port.route for name, port in self.ports.items()}

    @property
    def watermark(self) -> float:
        time: float = self.keyed().watermark.time
        return time

    @property
    def watermark_by_key(self) -> Any:
        return self.keyed().by_key()

    def advance_watermark(self, time: Any) -> None:
        self.keyed().watermark.promise(epoch_seconds(time))

    def state(self, name: Any, default: Any = None, ttl: Any = None) -> Any:
        return self.keyed().state(name, default, ttl)

    def set_timer(self, key: Any, after: Any = None, at: Any = None, watermark: Any = None) -> None:
        self.keyed().set_timer(key, after, at, watermark, self._shift)

    def cancel_timer(self, key: Any) -> None:
        self.keyed().cancel_timer(key)

    def fired(self) -> list[Any]:
        return [] if self.instance.restoring else list(self.keyed().fired())

    def hold(
        self, watermark: Any = None, until: Any = None, busy: Any = False, calls: Any = None
    ) -> None:
        if calls is not None and type(calls) is not dict:
            raise GraphError(f"calls= is a dict, not a {type(calls).__name__}")
        self.calls = calls
        time = inf if watermark is None else epoch_seconds(watermark)
        latest = inf if until is None else float(until) - self._shift
        self.keyed().hold(True, time, latest, bool(busy))

    def release(self) -> None:
        self.calls = None
        self.keyed().hold(False, inf, inf, False)

    def wake(self) -> None:
        instance = self.instance
        with self.lock:
            instance.links.virtual.wait_for(instance, False)
            instance.life.wake()
            instance.changed_outside()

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
        if lone is not None:
            inlet, batch = lone
            if len(batch) == 1 and type(batch[0]) is not list:  # a tenth of a round trip's time
                return batch
            return self._opener.values(inlet, batch)
        found: list[Any] = []
        for inlet, _, batch in self._take(edge, limit):
            found += self._opener.values(inlet, batch)
        return found

    def messages(self, edge: Any = None, limit: Any = None) -> list[Message]:
        if self.instance.restoring:
            return []
        if self._tracked is not None:
            return self._track_messages(edge, limit, whole=True)
        found: list[Message] = []
        for inlet, first, batch in self._take(edge, limit):
            found += self._opener.messages(inlet, first, batch)
        return found

    def emit_many(self, values: Any, key: Any = None, to: Any = None) -> None:
        self._emitter.emit_many(values, key, to)

    def emit_table(self, table: Any, by: Any = None, to: Any = None) -> None:
        self._emitter.emit_table(table, by, to)

    def report(self, value: Any, now: Any = False) -> None:
        instance = self.instance
        if instance.job.cancelled and instance.life.state is not ACTIVATED:
            return  # the rest of a teardown must still run
        if not instance.restoring:  # or else it has reported this before
            encoded, size, buffers = encode(Reported(value) if self.aside else value)
            if now and instance.job.plan.checkpointed:  # the host looks at the last of a batch
                encoded = [ENVELOPE, encoded]
            self.reports.put(self.reports.outlets[0], encoded, size, buffers)
            if now:
                with self.lock:
                    instance.links.flush()

    def publish(self, topic: Any, value: Any, key: Any = None, now: Any = False) -> None:
        self._data.publisher.publish(topic, ((value, key),), now)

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

    def keyed(self) -> Any:
        """Its `Keyed`. It is called without the node's lock."""
        if (keyed := self.instance.keyed) is None:
            with self.lock:
                keyed = self.start_keyed()
                if self.instance.life.last:  # or else this round's messages would count as past
                    keyed.update()
        return keyed

    def start_keyed(self) -> Any:
        if self.instance.keyed is None:
            from granules.node.keyed.keyed import Keyed

            self.instance.keyed = Keyed(self.instance, self._data, self.ports)
        return self.instance.keyed

    def serve_calls(self, model: Any) -> None:
        assert self.seat is not None
        Server(self.seat, self, model, self._console).serve()

    def exits(self, to_host: bool = False) -> list[EdgePort]:
        """All its ports, or those that lead to the host."""
        own = filter(None, [self.reports, self._data.publisher.port])
        return [*own, *(() if to_host else self.ports.values())]

    def allow_emitting(self) -> None:
        if not self.instance.restoring:
            self.emit = self._emitter.open()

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
        if (keyed := self.instance.keyed) and keyed.works_apart and self._data.tally.first_error:
            self._data.tally.doubt()
        if self._data.tally.batched and self._results():
            self._data.tally.gave = True
        seen = self._opener.seen
        if seen and not self.instance.job.plan.checkpointed:  # or else it is yet to be saved
            seen.close()

    def save_state(self) -> dict[str, Any]:
        """Its part of a checkpoint. The keys belong to the stored format."""
        return {
            "rng": self.rng_state(),
            "ids": self._opener.seen and self._opener.seen.all(),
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
        self._opener.seen = SeenIds(saved["ids"]) if saved["ids"] else None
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
        taken = [
            (inlet, entries, message)
            for inlet, first, batch in self._take(edge, limit)
            for entries, message in self._opener.singly(inlet, first, batch)
        ]

        def give_back(count: int) -> None:
            for inlet, entries, message in taken[::-1][:count]:
                self._opener.forget(entries)
                with self.lock:
                    inlet.note(-message.final, False)
                    self._box.put_back(inlet, entries)

        found: list[Any] = self._track([m if whole else m.value for _, _, m in taken], give_back)
        return found
