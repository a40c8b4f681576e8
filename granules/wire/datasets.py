"""Building a dataset on a node, from what the host found for its kind."""

import inspect
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Final

from granules.model.errors import DatasetError, unknown
from granules.plugin.dataset import Batch, Dataset, Partition, Reader
from granules.plugin.options import check_options

MODES: Final = ("read", "append", "replace", "write")
SYNONYMS: Final = {
    **dict.fromkeys(("overwrite", "truncate", "w", "wb", "wt", "w+"), "replace"),
    **dict.fromkeys(("a", "ab", "at", "a+"), "append"),
    **dict.fromkeys(("r", "rb", "rt"), "read"),
}


def build(kind: str, cls: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Dataset:
    if isinstance(cls, str):
        import pkgutil

        cls = pkgutil.resolve_name(cls)
    options = split_mode(options)[1]
    if "mode" in options and "mode" not in inspect.signature(cls).parameters:
        cause = unknown("mode", options["mode"], MODES, SYNONYMS)
        raise DatasetError(f"dataset({kind!r}): {cause}")
    check_options(f"dataset({kind!r})", cls, options, args)
    dataset: Dataset = cls(*args, **options)
    return dataset


def split_mode(options: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The direction that was asked for, and the plugin's own options."""
    rest = dict(options)
    return (rest.pop("mode") if rest.get("mode", "") in (*MODES, None) else None), rest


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
