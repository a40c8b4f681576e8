"""An instance's datasets by name, each an input or an output, and how that is settled."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from math import inf
from typing import Any, Final, NoReturn

from granules.model.errors import DatasetError, GraphError, unknown
from granules.node.data.outages import cause_of, is_outage, located, outage
from granules.node.data.output import HeldOutput, Output, Writer
from granules.node.data.publisher import Publisher
from granules.node.data.source import Source
from granules.node.data.tally import Tally
from granules.node.instance import Instance, Scope
from granules.node.services.broker import NodeBroker
from granules.plugin.broker import Claimant, Selection, Subscription, TopicDataset
from granules.plugin.dataset import Dataset, Partition, Replacement, Sink
from granules.wire.datasets import event_time
from granules.wire.protocol.failure import describe
from granules.wire.protocol.plan import DatasetPlan, Listing, Settings

PIECE: Final = 1 << 20  # of weight, which for a file is bytes
MOST_CUTTERS: Final = 256


def survey(
    dataset: Dataset, mode: str | None, instances: int, settings: Settings, digested: bool
) -> Listing:
    """With no `mode`, it is an input if it is followed or exists, and otherwise a new output."""
    topic = (dataset.topic, dataset.topics) if isinstance(dataset, TopicDataset) else None
    if mode == "write" and not dataset.follow:
        raise DatasetError("mode='write' is for a stream: pass mode='append' or mode='replace'")
    if mode not in (None, "read"):
        return Listing("append" if mode == "write" else mode, topic=topic)
    mode = "read" if mode or dataset.follow or dataset.exists(instances) else "new"
    timed = (timing := event_time(dataset)) is not None
    may_stall = bool(timing and dataset.follow and timing.idle == inf)
    try:
        with located(settings):
            partitions = list(dataset.partitions(instances))
            if timed and not dataset.follow and instances > 1:
                partitions = _finer(dataset, partitions, instances)
            digest = dataset.digest(partitions) if digested and not dataset.follow else None
    except Exception as error:
        failure = describe(error, f"listing a {type(dataset).__name__}")
        if mode == "new" and dataset.creation("", instances) is not None:
            mode = "replace"
        return Listing(mode, (), failure, bool(dataset.follow), topic)
    return Listing(mode, partitions, None, bool(dataset.follow), topic, digest, timed, may_stall)


def _finer(dataset: Dataset, partitions: list[Partition], instances: int) -> list[Partition]:
    """Small partitions, so that instances which take them in turn stay near each other in time."""
    mean = sum(partition.weight for partition in partitions) / max(len(partitions), 1)
    as_if = min(int(mean / PIECE + 1) * instances, MOST_CUTTERS)
    return list(dataset.partitions(as_if)) if as_if > instances else partitions


def replacement_of(dataset: Dataset, listing: Listing, name: str, instances: int) -> Replacement:
    """Of an output that goes through a draft."""
    creation = dataset.creation(name, instances) if listing.is_new else None
    return creation or dataset.replacement(name, instances)


def _named_sink(dataset: Dataset, listing: Listing, job: str, name: str, writer: Writer) -> Sink:
    index, size, label = writer
    named = f"{job}-{label}-{index}-{name}"
    if listing.mode == "replace":
        return replacement_of(dataset, listing, job, size).sink(index, named)
    return dataset.sink(index, size, named)


class StageAccess:
    """The `Access` of one of a stage's datasets."""

    def __init__(self, job: Scope, broker: NodeBroker, claim: int) -> None:
        self.job, self.broker, self.claim = job, broker.broker(), claim
        self.publishers: dict[int, Publisher] = {}
        self.subscriptions: dict[int, Subscription] = {}

    def subscribe(
        self, index: int, selection: Selection, position: Any, notify: Callable[[], None]
    ) -> Subscription:
        claimant = Claimant(self.claim, index, self.job.plan.checkpointed, self.job.names)
        plans = (data for stage in self.job.plan.stages for data in stage.datasets.values())
        added = next(data.layout.start for data in plans if data.claim == self.claim)
        start = next((p for p in (position, added) if p is not None), self.job.plan.position)
        self.subscriptions[index] = self.broker.subscribe_as(claimant, selection, start, notify)
        return self.subscriptions[index]

    def publish(self, index: int, topic: str, values: Sequence[tuple[Any, Any]]) -> None:
        self.publishers[index].publish(topic, values)


def _watched(records: Iterator[Any], errors: list[Exception]) -> Iterator[Any]:
    """Notes what the task's own code raises while a sink draws its records."""
    try:
        for record in records:  # noqa: UP028 (`yield from` would close the task's generator)
            yield record
    except Exception as error:
        errors.append(error)
        raise


class Bindings:
    __slots__ = (
        "instance", "outputs", "publisher", "sources", "tally", "unacknowledged", "writes",
        "written",
    )  # fmt: skip

    def __init__(
        self, instance: Instance, datasets: Mapping[str, Dataset], broker: NodeBroker
    ) -> None:
        self.instance, self.publisher = instance, Publisher(instance, broker)
        self.sources: dict[str, Source] = {}
        self.outputs: dict[str, Output] = {}
        self.written: list[Output] = []  # since the last flush
        self.unacknowledged: dict[Source, None] = {}
        self.writes, self.tally = 0, Tally()
        for name, plan in instance.plan.datasets.items():
            if plan.listing.mode == "read":
                set_aside = None if plan.letters is None else partial(self._write, plan.letters)
                self.sources[name] = Source(
                    instance, name, datasets[name], plan, self.unacknowledged, set_aside
                )
            else:
                self.outputs[name] = self._output(name, datasets[name], plan)

    def source(self, name: str) -> Source | None:
        """None for a dataset that is neither there, nor an error to read."""
        if name in self.outputs:
            listing = self.instance.plan.datasets[name].listing
            if listing.failure is not None:
                raise outage(cause_of(listing.failure))
            if listing.mode != "new":
                raise DatasetError(
                    f"dataset {name!r} is an output: to read it too, bind it under a second name",
                    outage=True,
                )
            return None
        return self.sources.get(name) or self._unknown(name)

    def write(self, name: str, records: Any) -> None:
        if name in self.sources:
            modes = "'append' to keep what is there, or mode='replace'"
            if self.instance.plan.datasets[name].listing.topic:
                modes = "'write'"
            elif type(self.sources[name].dataset).replacement is Dataset.replacement:
                modes = "'append'"
            error = DatasetError(f"dataset {name!r} is an input: to write it, pass mode={modes}")
            with self.instance.links.lock:
                self.instance.fail(error, "writing in")
            raise error
        self._write(name, records)
        self.writes += 1

    def _write(self, name: str, records: Any) -> None:
        output = self.outputs.get(name) or self._unknown(name)
        if output not in self.written:
            self.written.append(output)
        handled, own = sys.exception(), list[Exception]()
        try:
            output.write(_watched(records, own) if isinstance(records, Iterator) else records)
        except Exception as error:
            if not own and is_outage(error, handled):
                outage(error)
            raise

    def flush(self) -> None:
        try:
            while self.written:
                self.written.pop(0).flush()
        except Exception as error:
            if is_outage(error):
                outage(error)
            raise

    def acknowledge(self) -> None:
        """Without checkpoints: tells sources that the task is done with what it has read."""
        if self.unacknowledged and not self.instance.job.cancelled:
            self.flush()
            for source in list(self.unacknowledged):
                source.acknowledge()

    def note_stop(self) -> None:
        """Tallies whether a stop has kept an instance that is ending from its finite work."""
        instance, life = self.instance, self.instance.life
        self.tally.cut = False
        if life.stopped_early and not life.quit and life.left > 0:
            if self.sources or life.box.inlets:
                replaces = instance.job.replaces
                self.tally.cut = replaces and any(one.is_cut() for one in self.sources.values())
            else:
                self.tally.cut = life.schedule.count is not None

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.publisher.close)
            for one in (self.sources | self.outputs).values():
                stack.callback(one.close)

    def _output(self, name: str, dataset: Dataset, plan: DatasetPlan) -> Output:
        instance, job = self.instance, self.instance.job.plan
        dataset.is_cancelled = partial(getattr, instance.job, "cancelled")
        where = instance.index, instance.size
        sink: Callable[..., Sink] = partial(dataset.sink, *where)
        rehearsal: Callable[[], Sink | None] = partial(dataset.rehearsal, *where)
        if plan.listing.mode == "replace":
            replacement = replacement_of(dataset, plan.listing, job.name, instance.size)
            sink = partial(replacement.sink, instance.index)
            rehearsal = partial(replacement.rehearsal, instance.index)
        if isinstance(dataset, TopicDataset):  # its publisher holds the values
            assert isinstance(dataset.access, StageAccess)
            dataset.access.publishers[instance.index] = self.publisher
        elif job.checkpointed:
            real = partial(_named_sink, dataset, plan.listing, job.name, name)
            return HeldOutput(instance, rehearsal, real, (*where, plan.layout.label))
        return Output(sink)

    def _unknown(self, name: str) -> NoReturn:
        plan = self.instance.plan
        raise GraphError(f"{unknown('dataset', name, plan.datasets)} (of {plan.name!r})")
