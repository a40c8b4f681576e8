"""The `"stream"` dataset: a topic of the deployment's broker, whichever that is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from granules import DatasetError
from granules.plugin import Batch, Feed, Partition, Selection, Sink, Subscription, TopicDataset
from granules.plugin.topics import check_topic, covers, is_pattern, matcher, owner


class StreamDataset(TopicDataset):
    def __init__(
        self,
        topic: str,
        *,
        topics: bool = False,
        key: Callable[[Any], Any] | None = None,
        follow: bool = True,
    ) -> None:
        if not follow:
            raise DatasetError("dataset('stream'): a stream is always followed")
        self.topic, self.topics, self.key = check_topic(topic), bool(topics), key

    def partitions(self, instances: int) -> Sequence[Partition]:
        return [Partition(str(index), detail=instances) for index in range(instances)]

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Feed:
        selection = select(self.topic, self.topics, index := int(partition.name), partition.detail)
        return _StreamFeed(self.access.subscribe(index, selection, cursor, notify))

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        return _StreamSink(self, index)


def select(subscribed: str, topics: bool, index: int, size: int) -> Selection:
    own, pattern = subscribed.replace("{index}", str(index)), matcher(subscribed)
    shared = size > 1 and not pattern.groups

    def takes(topic: str, key: str | int | None, number: int) -> bool:
        if shared and owner(number if key is None else key, size) != index:
            return False
        return _addressee(subscribed, topic) in (-1, index)

    def ends_with(topic: str) -> bool:
        return covers(topic, subscribed) if is_pattern(topic) else "*" not in own and topic == own

    return Selection(own, takes, ends_with, topics)


@lru_cache(4096)
def _addressee(pattern: str, topic: str) -> int | None:
    """The index that a topic names, -1 if it is for any, and None if it does not fit."""
    found = matcher(pattern).fullmatch(topic)
    return found and int(found.groupdict().get("index", -1))


class _StreamFeed(Feed):
    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription

    def read(self, limit: int | None) -> Batch:
        return Batch(self.subscription.take(limit), self.subscription.position(), False)

    @property
    def skipped(self) -> int:  # type: ignore[override]
        return self.subscription.skipped

    def traffic(self) -> tuple[int, int]:
        return self.subscription.traffic()

    def state(self) -> tuple[bool, bool]:
        return self.subscription.state()

    def committed(self, cursor: Any) -> None:
        self.subscription.committed(cursor)

    def stop(self) -> None:
        self.subscription.stop()

    def close(self) -> None:
        self.subscription.close()


class _StreamSink(Sink):
    def __init__(self, dataset: StreamDataset, index: int) -> None:
        self.dataset, self.index = dataset, index
        self.topic = dataset.topic.replace("{index}", str(index))

    def write(self, records: Iterable[Any]) -> None:
        if isinstance(records, str | bytes | Mapping):
            raise DatasetError(f"ctx.write takes a list of values, not a {type(records).__name__}")
        key = self.dataset.key
        # An iterator may give one object again and again, changed, so each goes as it comes.
        for batch in [records] if isinstance(records, Sequence) else ([one] for one in records):
            if pairs := [(value, key and key(value)) for value in batch]:
                self.dataset.access.publish(self.index, self.topic, pairs)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
