"""The logs of keyed state in a checkpoint. The host moves their segments, and never opens one.

A log is a list of segments, oldest first. Each is a blob's name and its owners: the indices, each
with the size of its stage, to which a key must belong if it is to count. So rescaling rewrites no
state. A new instance takes the logs whose range of keys meets its own, and adds itself as an owner.
"""

import pickle
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from granules.host.recovery.store import Store

Owners: TypeAlias = tuple[tuple[int, int], ...]
Log: TypeAlias = list[tuple[str, Owners]]


def edited(log: Log, edit: tuple[int, int, list[Any]] | None, store: Store) -> Log:
    """Keeps the slice that a node names, and stores the segments that it adds."""
    start, stop, added = edit or (0, 0, [])
    return log[start:stop] + [(store.put(data), ()) for data in added]


def blobs(log: Log) -> list[str]:
    return [blob for blob, _ in log]


class _Once:
    """A buffer that a pickle holds once, however many of a node's instances need it."""

    def __init__(self, buffer: pickle.PickleBuffer) -> None:
        self.buffer = buffer

    def __reduce__(self) -> Any:
        return memoryview, (self.buffer,)


def opened(log: Log, store: Store, read: dict[str, Any]) -> list[tuple[Any, Owners]]:
    """For a node. `read` has the blobs that other instances' logs have needed."""
    for blob in set(blobs(log)) - read.keys():
        read[blob] = _Once(pickle.PickleBuffer(store.get(blob)))
    return [(read[blob], owners) for blob, owners in log]


def divide(logs: Sequence[Log], size: int) -> list[Log]:
    """The logs of a stage's instances, by index, as those of `size` instances."""
    if size == len(logs):
        return list(logs)
    divided: list[Log] = [[] for _ in range(size)]
    for old, log in enumerate(logs):
        for new in range(old * size // len(logs), -(-(old + 1) * size // len(logs))):
            for blob, owners in log:
                if (narrowed := _narrow(owners, (old, len(logs)), (new, size))) is not None:
                    divided[new].append((blob, narrowed))
    return divided


def _narrow(owners: Owners, old: tuple[int, int], new: tuple[int, int]) -> Owners | None:
    """`index_of` gives each index one range of hashes. None means that no key would be left."""
    (low, high), (new_low, new_high) = _range((*owners, old)), _range((new,))
    if max(low, new_low) >= min(high, new_high):
        return None
    return owners if new_low <= low and high <= new_high else (*owners, new)


def _range(owners: Owners) -> tuple[Fraction, Fraction]:
    return max(Fraction(i, n) for i, n in owners), min(Fraction(i + 1, n) for i, n in owners)
