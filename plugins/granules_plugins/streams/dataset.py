"""The `"stream"` dataset: a topic of the deployment's broker, whichever that is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from granules import DatasetError
from granules.plugin import (
    Batch,
    Feed,
    Partition,
    Position,
    Selection,
    Sink,
    Subscription,
    TopicDataset,
)
from granules.plugin.topics import (
    StreamCursor,
    addressee,
    check_topic,
    covers,
    is_pattern,
    matcher,
    owner,
)


class StreamDataset(TopicDataset):
    """A topic on the broker of the runtime. It is an input, or with `mode="write"` an output.

    Args:
        topic: The topic. `*` stands for any text, and `{index}` for the index of the instance, so
            `"row.{index}"` gives each its own topic.
        topics: Makes each record a `(topic, value)` pair.
        key: For `ctx.write`, a function that gives the key of each value.
        follow: A stream is always followed.
    """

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

    def rescale(self, positions: Sequence[Position], instances: int) -> Sequence[Position]:
        old = [StreamCursor.of(position.cursor) for position in positions]
        reached = tuple(_number(cursor.position) for cursor in old)
        slowest = old[reached.index(min(reached))].position
        unpassed = (each for cursor in old for each in cursor.earlier if max(each) > min(reached))
        earlier = tuple(dict.fromkeys([*map(tuple, unpassed), reached]))
        if "{index}" in self.topic:
            places = [(c.position, p.ended) for c, p in zip(old, positions, strict=True)]
            removed = tuple((index, old[index].position) for index in range(instances, len(old)))
            places += [(slowest, False)] * (instances - len(old))
        else:
            places, removed = [(slowest, all(one.ended for one in positions))] * instances, ()
        return [
            Position(partition, StreamCursor(position, earlier, removed).stored(), ended)
            for partition, (position, ended) in zip(
                self.partitions(instances), places, strict=False
            )
        ]

    def open(self, partition: Partition, cursor: Any, notify: Callable[[], None]) -> Feed:
        index, (position, stored, _) = int(partition.name), StreamCursor.of(cursor)
        earlier = list(map(list, stored))
        selection = select(self.topic, self.topics, index, partition.detail, earlier)
        return _StreamFeed(self.access.subscribe(index, selection, position, notify), earlier)

    def sink(self, index: int, instances: int, writer: str | None = None) -> Sink:
        return _StreamSink(self, index)


def select(
    subscribed: str, topics: bool, index: int, size: int, earlier: Sequence[list[int]]
) -> Selection:
    own, addressed = subscribed.replace("{index}", str(index)), bool(matcher(subscribed).groups)
    furthest = max(map(max, earlier), default=-1)

    def takes(topic: str, key: str | int | None, number: int) -> bool:
        lot = number if key is None else key
        if size > 1 and not addressed and owner(lot, size) != index:
            return False
        for reached in earlier if number <= furthest else ():
            was = index if addressed else owner(lot, len(reached))
            if was < len(reached) and number <= reached[was]:
                return False
        return addressee(subscribed, topic) in (-1, index)

    def ends_with(topic: str) -> bool:
        return covers(topic, subscribed) if is_pattern(topic) else "*" not in own and topic == own

    return Selection(own, takes, ends_with, topics, earlier)


def _number(position: Any) -> int:
    """Of the last message passed, for a `numbered` broker. Any other refuses a change of size."""
    number = position[0] if isinstance(position, tuple) and position else position
    return number if isinstance(number, int) else -1


class _StreamFeed(Feed):
    def __init__(self, subscription: Subscription, earlier: Sequence[Sequence[int]]) -> None:
        self.subscription, self.earlier = subscription, earlier

    def read(self, limit: int | None) -> Batch:
        records, position = self.subscription.take(limit), self.subscription.position()
        if not self.earlier:
            return Batch(records, position, False)
        self.earlier = tuple(each for each in self.earlier if max(each) > _number(position))
        return Batch(
            records, StreamCursor(position, tuple(map(tuple, self.earlier))).stored(), False
        )

    @property
    def skipped(self) -> int:  # type: ignore[override]
        return self.subscription.skipped

    def traffic(self) -> tuple[int, int]:
        return self.subscription.traffic()

    def state(self) -> tuple[bool, bool]:
        return self.subscription.state()

    def committed(self, cursor: Any) -> None:
        self.subscription.committed(StreamCursor.of(cursor).position)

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
