"""One thread for a node's readers of a topic. It commits offsets and looks for new partitions."""

from collections.abc import Callable
from threading import Condition, Lock, Thread
from typing import Final

from confluent_kafka import KafkaException

from granules import DatasetError
from granules_plugins.datasets.brokers.kafka.cluster import Cluster, Offsets, log, offsets_of

PERIOD: Final = 1.0  # seconds between looks
LAST_COMMIT: Final = 3.0  # seconds that a close waits for it


class Monitor:
    def __init__(self, cluster: Cluster, group: str) -> None:
        self.cluster, self.group, self.consumer = cluster, group, cluster.consumer(group)
        self.count = 0  # of the topic's partitions
        self.failure: Exception | None = None
        self.listeners: set[Callable[[], None]] = set()  # called when either of those changes
        self.changed, self.closed, self.warned = Condition(), False, False
        self.uncommitted: Offsets = {}
        self.denials = 0
        self.asking = Lock()  # which keeps the consumer open for `recount`
        self.thread = Thread(target=self._run, name="granules-kafka-monitor", daemon=True)
        self.thread.start()

    def commit(self, offsets: Offsets) -> None:
        with self.changed:
            self.uncommitted |= offsets

    def recount(self) -> int:
        """Asks for the number of partitions now. Any thread may call it."""
        with self.asking:
            if self.failure is not None:
                raise self.failure
            return self.cluster.count(self.consumer, min(self.cluster.timeout, LAST_COMMIT))

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify()
        self.thread.join(0 if self.cluster.is_away else LAST_COMMIT)

    def _run(self) -> None:
        try:
            while not self._rest():
                self._look()
                self._commit()
            self._commit()
        except Exception as error:
            self.failure = error
            self._tell()
        with self.asking:
            self.consumer.close()

    def _rest(self) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.closed, PERIOD)

    def _look(self) -> None:
        self.consumer.poll(0)
        self.cluster.check()
        try:
            count = self.recount()
        except KafkaException as error:
            self.cluster.away(self.cluster.trouble or error.args[0].str())
            return
        except DatasetError:  # a broker that has just started may not know the topic yet
            self.denials += 1
            if self.denials * PERIOD >= self.cluster.timeout:
                raise
            return
        self.denials = 0
        self.cluster.back()
        if count > self.count:
            self.count = count
            self._tell()

    def _tell(self) -> None:
        for listener in self.listeners.copy():
            listener()

    def _commit(self) -> None:
        """One that fails is tried again. The job's own position does not depend on it."""
        if self.cluster.is_away or not self.uncommitted:
            return
        with self.changed:
            offsets, self.uncommitted = self.uncommitted, {}
        try:
            offsets_of(self.consumer.commit(offsets=self.cluster.at(offsets), asynchronous=False))
        except KafkaException as error:
            with self.changed:
                self.uncommitted = offsets | self.uncommitted
            if not self.warned:
                cause = f"cannot commit to the group {self.group!r}: {error.args[0].str()}"
                log.warning("%s. Its offsets lag until that passes", self.cluster.error(cause))
            self.warned = True
        else:
            self.warned = False
