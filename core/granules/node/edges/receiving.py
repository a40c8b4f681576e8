"""Turning what an instance has taken from its mailbox into values and `Message`s."""

from itertools import count, repeat
from typing import Any

from granules.kernel.credit import Inlet
from granules.model.context import Message
from granules.node.edges.duplicates import SeenIds
from granules.node.edges.envelopes import contents, split
from granules.wire.codec import ENVELOPE, are_plain, decode, decode_all, is_tagged

_make: Any = tuple.__new__  # a `Message` from its fields, without a call of Python


class Opener:
    """It notes what messages say of their senders, and drops those whose id it has seen."""

    __slots__ = ("seen",)

    def __init__(self) -> None:
        self.seen: SeenIds | None = None

    def values(self, inlet: Inlet, batch: list[Any]) -> list[Any]:
        entries = batch if inlet.width == 1 else batch[1::2]
        if are_plain(entries):
            return entries
        found = []
        for entry in entries:
            if is_tagged(entry, ENVELOPE):
                if not self._admit(inlet, entry):
                    continue
                entry = entry[1]
            found.append(decode(entry))
        return found

    def messages(self, inlet: Inlet, first: int, batch: list[Any]) -> list[Message]:
        entries = batch if inlet.width == 1 else batch[1::2]
        if not are_plain(entries) and any(is_tagged(entry, ENVELOPE) for entry in entries):
            return [message for _, message in self.singly(inlet, first, batch)]
        keys: Any = repeat(None) if inlet.width == 1 else decode_all(batch[::2])
        edge, sender = repeat(inlet.edge), repeat(inlet.sender)
        fields = zip(decode_all(entries), edge, keys, sender, count(first), repeat(False))
        return list(map(_make, repeat(Message), fields))

    def singly(self, inlet: Inlet, first: int, batch: list[Any]) -> list[tuple[list[Any], Message]]:
        """Each message with its entries, which are left fit to be queued again."""
        found = []
        for number, entries in enumerate(split(inlet, batch), first):
            if not is_tagged(entries[-1], ENVELOPE) or self._admit(inlet, entries[-1]):
                value, key, final, _ = contents(entries)
                message = Message(value, inlet.edge, key, inlet.sender, number, final)
                found.append((entries, message))
        return found

    def forget(self, entries: list[Any]) -> None:
        """A message is queued again, and must not pass for its own duplicate."""
        entry = entries[-1]
        if self.seen and is_tagged(entry, ENVELOPE) and entry[4] is not None:
            self.seen.remove(decode(entry[4]))

    def _admit(self, inlet: Inlet, envelope: list[Any]) -> bool:
        duplicate = False
        if envelope[4] is not None:
            self.seen = self.seen or SeenIds()
            duplicate = not self.seen.add(decode(envelope[4]))
        if duplicate or envelope[3]:
            inlet.note(envelope[3], duplicate)
        return not duplicate
