"""Building a dataset on a node, from what the host found for its kind."""

import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, Final, NamedTuple

from granules.kernel.schedule import seconds
from granules.model.errors import DatasetError, unknown
from granules.plugin.dataset import Batch, Dataset, Partition, Reader
from granules.plugin.options import check_options

MODES: Final = ("read", "append", "replace", "write")
SYNONYMS: Final = {
    **dict.fromkeys(("overwrite", "truncate", "w", "wb", "wt", "w+"), "replace"),
    **dict.fromkeys(("a", "ab", "at", "a+"), "append"),
    **dict.fromkeys(("r", "rb", "rt"), "read"),
}
RUN: Final = 4096
_TIMING: Final = "granules event time"


class EventTime(NamedTuple):
    """The options of any dataset that are the runtime's, unless its plugin has their names."""

    time: Any
    lateness: float
    idle: float


def build(kind: str, cls: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Dataset:
    if isinstance(cls, str):
        import pkgutil

        cls = pkgutil.resolve_name(cls)
    options = split_mode(options)[1]
    if "mode" in options and "mode" not in inspect.signature(cls).parameters:
        cause = unknown("mode", options["mode"], MODES, SYNONYMS)
        raise DatasetError(f"dataset({kind!r}): {cause}")
    timing = None
    if not options.keys().isdisjoint(EventTime._fields):
        ours = (options.keys() & EventTime._fields) - inspect.signature(cls).parameters.keys()
        timing = _event_time(kind, **{name: options.pop(name) for name in ours})
    check_options(f"dataset({kind!r})", cls, options, args)
    dataset: Dataset = cls(*args, **options)
    if timing is not None:
        vars(dataset).update({_TIMING: timing, "has_event_time": True})
    return dataset


def event_time(dataset: Dataset) -> EventTime | None:
    return vars(dataset).get(_TIMING)


def _event_time(
    kind: str, time: Any = None, lateness: Any = None, idle: Any = None
) -> EventTime | None:
    what = f"dataset({kind!r})"
    if time is None and (lateness or idle is not None):
        raise DatasetError(f"{what}: lateness= and idle= need time=, a column or a function")
    if not (time is None or callable(time) or isinstance(time, str | int)):
        raise DatasetError(f"{what}: time= is a column or a function of the record, not {time!r}")
    try:
        spans = seconds(lateness or 0), inf if idle is None else seconds(idle)
    except (TypeError, ValueError) as error:
        raise DatasetError(f"{what}: in lateness= or idle=, {error}") from None
    return None if time is None else EventTime(time, *spans)


def split_mode(options: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The direction that was asked for, and the plugin's own options."""
    rest = dict(options)
    return (rest.pop("mode") if rest.get("mode", "") in (*MODES, None) else None), rest


def pickle_items(records: Sequence[Any], dumps: Callable[[Any], bytes]) -> list[bytes]:
    """Pickles of `RUN` records each, which take half the time of one, as they fit in the cache.

    Large records may share what is large, so the last pickle has all from the first of those on.
    """
    pickles = []
    for at in range(0, len(records), RUN):
        pickles.append(dumps(records[at : at + RUN]))
        if len(pickles[-1]) > 256 * RUN and at + RUN < len(records):
            return [*pickles[:-1], dumps(records[at:])]
    return pickles


class HeldItems(Dataset):
    """Records that came with the job: each partition's detail is from `pickle_items`."""

    def partitions(self, instances: int) -> Sequence[Partition]:
        return []

    def open(self, partition: Partition, cursor: Any, notify: object) -> Reader:
        return _ItemReader(partition.detail, cursor or 0)


class _ItemReader(Reader):
    def __init__(self, pickles: Sequence[bytes], at: int) -> None:
        self.pickles, self.at = pickles, at
        self.loaded = max(min(at // RUN, len(pickles) - 1), 0)  # the pickles that are behind it
        self.first = self.loaded * RUN  # the number of `records[0]`
        self.records: list[Any] = []

    def read(self, limit: int | None) -> Batch:
        end = self.at + (1024 if limit is None else limit)
        while self.first + len(self.records) < end and self.loaded < len(self.pickles):
            taken = min(self.at - self.first, len(self.records))
            del self.records[:taken]
            self.first += taken
            self.records += pickle.loads(self.pickles[self.loaded])
            self.loaded += 1
        records = self.records[self.at - self.first : end - self.first]
        self.at += len(records)
        more = self.at < self.first + len(self.records) or self.loaded < len(self.pickles)
        return Batch(records, self.at, more)

    def close(self) -> None:
        self.records = []
