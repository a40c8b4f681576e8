"""A message's entries in a batch, and the value, key, final flag and id that they stand for.

Most messages are an encoded value, behind its key on a channel of width two. One that has more to
say has an `ENVELOPE` in the place of its value.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

from granules.kernel.credit import Inlet
from granules.wire.codec import ENVELOPE, decode, detach, encode, freeze, is_tagged

Contents: TypeAlias = tuple[Any, Any, bool, Any]


def wrap(encoded: Any, width: int, key: Any, final: bool, id: Any) -> Any:
    """The entry for a value. Its key and id are encoded already."""
    if final or id is not None or (key is not None and width == 1):
        return [ENVELOPE, encoded, key, final, id]
    return encoded


def contents(entries: list[Any]) -> Contents:
    """Those of one message."""
    entry = entries[-1]
    if is_tagged(entry, ENVELOPE):
        return decode(entry[1]), decode(entry[2]), entry[3], decode(entry[4])
    return decode(entry), decode(entries[0]) if len(entries) == 2 else None, False, None


def split(inlet: Inlet, batch: list[Any]) -> list[list[Any]]:
    """The entries of each message."""
    return [batch[at : at + inlet.width] for at in range(0, len(batch), inlet.width)]


def opened(inlet: Inlet, batch: list[Any]) -> list[Contents]:
    return [contents(entries) for entries in split(inlet, batch)]


def sealed(inlet: Inlet, messages: Iterable[Contents]) -> list[Any]:
    """The batch that `opened` would give these of."""
    batch: list[Any] = []
    for value, key, final, id in messages:
        entry = wrap(detach(encode(value)), inlet.width, freeze(key), final, freeze(id))
        batch += [freeze(key), entry][-inlet.width :]
    return batch
