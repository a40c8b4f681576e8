"""The partitions that an instance reads, and when their readers hear that records are committed."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from granules.node.data.outages import outage
from granules.plugin.dataset import Partition, Reader


class Part:
    __slots__ = (
        "acknowledges", "cursor", "ended", "news", "partition", "queued", "reader", "saved",
        "sealed", "share", "spent",
    )  # fmt: skip

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.reader: Reader | None = None
        self.cursor: Any = None
        self.saved: Any = None  # the cursor for the next `commit`
        self.queued = self.ended = False
        self.sealed = False  # a feed to which no more can come, though records may wait
        self.share = 0.0
        self.news = False  # notified since its last read began
        self.acknowledges = False  # whether its reader stays open until it has been told all
        self.spent = False  # whether `saved` is its last cursor

    def commit(self) -> None:
        if (reader := self.reader) is not None and self.saved is not None:
            try:
                reader.committed(self.saved)
            except Exception as error:
                outage(error)
                raise


def has_committed(reader: Reader) -> bool:
    """Whether it does anything when it is told."""
    return getattr(reader.committed, "__func__", None) is not Reader.committed


def close_all(readers: Iterable[Reader]) -> None:
    with ExitStack() as stack:
        for reader in readers:
            stack.callback(reader.close)
