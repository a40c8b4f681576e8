"""A thread that owns a consumer, and keeps a bounded queue of messages for each partition."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import compress, groupby
from math import inf
from threading import Condition, Thread
from time import monotonic, sleep
from typing import Any, Final, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Message

from granules import DatasetError
from granules_plugins.datasets.brokers.kafka.cluster import ASK, LATEST, Cluster, Offsets
from granules_plugins.datasets.brokers.kafka.monitor import Monitor

TAKE: Final = 2000  # messages in one call of the client
ROOM: Final = 4 << 20  # bytes in the queues, past which it takes no more
OVERHEAD: Final = 300  # bytes that a message takes beside its value
POLL: Final = 0.25  # seconds that an idle thread waits in the client, where a close is not seen
HANDOVER: Final = 5.0  # seconds that another reader gets to find its new partition

_PASSING: Final = (
    KafkaError._TRANSPORT,
    KafkaError._TIMED_OUT,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._RESOLVE,
    KafkaError._UNKNOWN_TOPIC,  # the monitor judges these three
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.GROUP_AUTHORIZATION_FAILED,  # only commits need the group
)


class Run(NamedTuple):
    """Messages that follow each other in a partition."""

    messages: list[Any]
    payloads: list[Any]
    size: int


class Fetcher:
    """`changed` guards all that it shares with its reader."""

    def __init__(
        self,
        cluster: Cluster,
        monitor: Monitor,
        starts: Offsets,
        ends: Offsets | None,
        owns: Callable[[int], bool],
        notify: Callable[[], None],
    ) -> None:
        """With no `ends` it follows, and takes on each new partition that it `owns`."""
        self.cluster, self.monitor, self.ends = cluster, monitor, ends
        self.owns, self.notify = owns, notify
        self.fetched = dict(starts)
        self.queues: dict[int, deque[Run]] = {number: deque() for number in starts}
        self.behind = {n for n, at in starts.items() if ends is None or at < ends[n]}
        """The partitions for which the broker has more, as far as is known."""
        self.assigned: set[int] = set()
        self.paused: set[int] = set()
        self.size = self.count = 0
        self.wanted: int | None = None  # a partition that the reader waits for
        self.timed = False  # whether its messages move a watermark
        self.vouched: Offsets = {}  # ends that partitions had reached before they were last counted
        self.handover: float | None = None  # until then it holds the watermark for that reader
        self.failure: Exception | None = None
        self.changed, self.closed = Condition(), False
        self.started = ends is not None  # whether it knows all of its partitions
        self.thread = Thread(target=self._run, name="granules-kafka", daemon=True)
        monitor.listeners.add(self.wake)
        self.thread.start()

    def take(self, number: int, limit: int) -> Run:
        """From a queue that has messages. `changed` is held."""
        queue = self.queues[number]
        run = queue.popleft()
        if limit < len(run.messages):
            size = run.size * limit // len(run.messages)
            queue.appendleft(Run(run.messages[limit:], run.payloads[limit:], run.size - size))
            run = Run(run.messages[:limit], run.payloads[:limit], size)
        self.size -= run.size
        if self.size < ROOM // 2:
            self.changed.notify_all()
        return run

    def wake(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self.monitor.listeners.discard(self.wake)
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        self.thread.join()

    def _run(self) -> None:
        try:
            if self.ends is None or self.behind:
                with closing(self.cluster.consumer(self.monitor.group)) as consumer:
                    while not self.closed and (self.ends is None or self.behind):
                        self._step(consumer)
        except Exception as error:
            self.failure = (
                self.cluster.error(error.args[0].str())
                if isinstance(error, KafkaException)
                else error
            )
            self._notify()

    def _notify(self) -> None:
        self.wake()
        if self.ends is None and not self.closed:
            self.notify()

    def _step(self, consumer: Consumer) -> None:
        self._check()
        if self.handover is not None and monotonic() >= self.handover:
            self.handover = None
            self._notify()
        if self.ends is None and (not self.started or self.monitor.count > self.count):
            self._discover(consumer, self.monitor.count)
        if self.started and (new := self.fetched.keys() - self.assigned):
            consumer.incremental_assign(self.cluster.at({n: self.fetched[n] for n in new}))
            self.assigned |= new
        if not self._has_room(consumer):
            return
        # `consume` would wait for its whole number of messages.
        messages = consumer.consume(TAKE, 0)
        if not messages and (first := consumer.poll(POLL)) is not None:
            messages = [first, *consumer.consume(TAKE, 0)]
        if messages:
            self._sort(consumer, messages)

    def _check(self) -> None:
        self.cluster.check()
        if self.monitor.failure is not None:
            raise self.monitor.failure

    def _recount(self, consumer: Consumer) -> None:
        """Finds the partitions that are older than the fetched messages, before those move time."""
        ends, count = {number: self._end(consumer, number) for number in self.assigned}, 0
        while not count and not self.closed:
            try:  # on the monitor's connection, since this one waits in a fetch
                count = self.monitor.recount()
            except (KafkaException, DatasetError):  # the monitor judges those
                self._check()
                sleep(POLL)
        if count > self.count:
            self._discover(consumer, count)
        self.vouched = ends

    def _end(self, consumer: Consumer, number: int) -> int:
        """As of the last fetch."""
        return consumer.get_watermark_offsets(self.cluster.at({number: 0})[0], cached=True)[1]

    def _discover(self, consumer: Consumer, count: int) -> None:
        """A partition that the cursor lacks is new, so all of it is read."""
        ends = Offsets()
        with suppress(KafkaException, DatasetError):  # the monitor judges those
            count = count or self.cluster.count(consumer, ASK)
        if not count:
            return
        starts = {number: 0 for number in range(count) if self.owns(number)} | self.fetched
        with suppress(KafkaException):  # a partition with no leader must not stop the others
            ends = self.cluster.offsets(consumer, starts, LATEST, ASK)
        with self.changed:
            if self.started and not all(map(self.owns, range(self.count, count))):
                self.handover = monotonic() + HANDOVER  # as nothing waits for one that is idle
            self.queues = {number: self.queues.get(number, deque()) for number in starts}
            self.behind = {number for number, at in starts.items() if at < ends.get(number, inf)}
            self.fetched, self.count, self.started = starts, count, True
        self._notify()

    def _has_room(self, consumer: Consumer) -> bool:
        """If the reader waits for one partition, those that fill the queues are paused."""
        with self.changed:
            starved = self.wanted is not None and not self.queues[self.wanted]
            if (self.size >= ROOM and not starved) or (self.started and not self.assigned):
                self.changed.wait(0 if self.closed else 4 * POLL)
                return False
            drained = {number for number in self.paused if not self.queues[number]}
            full = {n for n, queue in self.queues.items() if self.size >= ROOM and self._big(queue)}
        if full := full - self.paused:
            consumer.pause(self.cluster.at(dict.fromkeys(full, 0)))
        if drained:
            consumer.resume(self.cluster.at(dict.fromkeys(drained, 0)))
        self.paused = (self.paused | full) - drained
        return True

    def _big(self, queue: deque[Run]) -> bool:
        return sum(run.size for run in queue) * len(self.queues) >= ROOM

    def _sort(self, consumer: Consumer, messages: list[Any]) -> None:
        first = 0
        for at in [*compress(range(len(messages)), map(Message.error, messages)), len(messages)]:
            for number, run in groupby(messages[first:at], Message.partition):
                self._keep(consumer, number, list(run))
            if at < len(messages):
                self._note(messages[at])
            first = at + 1
        self._notify()

    def _keep(self, consumer: Consumer, number: Any, messages: list[Any]) -> None:
        reached = messages[-1].offset() + 1
        if self.ends is None:
            if self.timed and reached > self.vouched.get(number, 0):
                self._recount(consumer)
            end = self._end(consumer, number)
        elif reached > (end := self.ends[number]):
            del messages[bisect_left(messages, end, key=lambda one: one.offset()) :]
        payloads = list(map(Message.value, messages))
        size = sum(map(len, filter(None, payloads))) + OVERHEAD * len(messages)
        size += len(messages) * len(messages[0].key() or b"") if messages else 0
        with self.changed:
            if messages:
                self.queues[number].append(Run(messages, payloads, size))
            self.fetched[number], self.size = reached, self.size + size
            (self.behind.add if reached < end else self.behind.discard)(number)

    def _note(self, event: Any) -> None:
        error, number = event.error(), event.partition()
        if error.code() == KafkaError._PARTITION_EOF:
            # Markers of transactions and compaction leave offsets that no message has.
            if self.ends is None or event.offset() >= self.ends[number]:
                with self.changed:
                    self.behind.discard(number)
                    self.fetched[number] = max(self.fetched[number], event.offset())
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise self.cluster.error(
                f"partition {number} no longer has offset {self.fetched.get(number)}, which is "
                "next: retention has removed it, or the topic was made anew. To go on without "
                "those messages, read the topic anew, with drop= if the job has a checkpoint"
            )
        elif error.code() not in _PASSING:
            raise self.cluster.error(f"partition {number}: {error.str()}")
