"""Building a dataset on a node, from what the host found for its kind."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from granules.model.errors import DatasetError, unknown
from granules.plugin.dataset import Batch, Dataset, Partition, Reader
from granules.plugin.options import check_options
from granules.wire.streams import check_topic


def build(kind: str, cls: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Dataset:
    if isinstance(cls, str):
        import pkgutil

        cls = pkgutil.resolve_name(cls)
    check_options(f"dataset({kind!r})", cls, options, args)
    dataset: Dataset = cls(*args, **options)
    return dataset


def stream_options(
    topic: str, *, topics: bool = False, key: Any = None, mode: str = "read", follow: bool = True
) -> tuple[str, bool, Any, bool]:
    """The options of `dataset("stream", ...)`, and last whether it subscribes."""
    if mode not in ("read", "write"):
        raise DatasetError(f"dataset('stream'): {unknown('mode', mode, ('read', 'write'))}")
    if not follow:
        raise DatasetError("dataset('stream'): a stream is always followed")
    return check_topic(topic), topics, key, mode == "read"


class HeldItems(Dataset):
    """Records that came with the job: each partition's detail is a pickle of its own."""

    def partitions(self, instances: int) -> Sequence[Partition]:
        return []

    def open(self, partition: Partition, cursor: Any, notify: object) -> Reader:
        return _ItemReader(pickle.loads(partition.detail), cursor or 0)


class _ItemReader(Reader):
    def __init__(self, records: Sequence[Any], at: int) -> None:
        self.records, self.at = records, at

    def read(self, limit: int | None) -> Batch:
        records = self.records[self.at : self.at + (1024 if limit is None else limit)]
        self.at += len(records)
        return Batch(records, self.at, self.at < len(self.records))

    def close(self) -> None:
        self.records = ()
