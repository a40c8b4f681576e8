"""The barrier that ends a superstep, among the nodes that a gang lives on.

Each node is a party. It enters with a `common` value for all and a parcel for any party, and leaves
with one note from every party. A party cannot leave a step until all have entered it, so no frame
is ever more than one step ahead of its receiver, and two inboxes are enough.
"""

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

Note: TypeAlias = tuple[int, int, Any, Any, Any]
"""The step, the party it is from, what that party called, its common value and its parcel."""

Send: TypeAlias = Callable[[int, Note], None]

FEW: Final = 8


class Barrier:
    """For few parties: each sends its note to every other, so the data frames are the barrier."""

    __slots__ = ("early", "inbox", "inside", "me", "others", "send", "size", "step")

    def __init__(self, me: int, size: int, send: Send) -> None:
        self.me, self.size, self.send = me, size, send
        self.others = [(me + k) % size for k in range(1, size)]
        self.step = 0
        self.inside = False
        self.inbox: list[Note] = []
        self.early: list[Note] = []

    def awaited(self) -> bool:
        """Whether another party has entered the step that this one has not."""
        return bool(self.inbox)

    def knock(self) -> None:
        """This party enters a step that the others may not expect. Here its note tells them."""

    def enter(self, call: Any, common: Any, parcels: Mapping[int, Any] | None) -> list[Note] | None:
        """Arrives. Returns the notes, in any order, if that completes the step."""
        step, me, send = self.step, self.me, self.send
        self.inside = True
        if parcels:
            for party in self.others:
                send(party, (step, me, call, common, parcels.get(party)))
            return self.receive((step, me, call, common, parcels.get(me)))
        note = (step, me, call, common, None)
        for party in self.others:
            send(party, note)
        if len(self.inbox) + 1 < self.size:  # as `receive` would, without the call
            self.inbox.append(note)
            return None
        return self.receive(note)

    def receive(self, note: Note) -> list[Note] | None:
        """Takes a frame. Returns the notes, in any order, if that completes the step."""
        if note[0] != self.step:
            self.early.append(note)
            return None
        notes = self.inbox
        notes.append(note)
        if len(notes) < self.size:
            return None
        self.step += 1
        self.inside, self.inbox, self.early = False, self.early, []
        return notes


class Dissemination(Barrier):
    """For many parties: log p hops, in each of which a party tells one other all that it knows.

    Parcels go straight to their party. A notice of each follows the hops that spell its distance in
    binary, so after the last hop a party knows which parcels to wait for.

    A hop's frame is `(step, party, hop, commons, notices)`, and a parcel's has None as its hop.
    """

    __slots__ = ("commons", "heard", "hop", "hops", "notices", "parcels")

    def __init__(self, me: int, size: int, send: Send) -> None:
        super().__init__(me, size, send)
        self.hops = (size - 1).bit_length()
        self.hop = 0
        self.commons: dict[int, tuple[Any, Any]] = {}
        self.notices: list[int] = []  # each names the party that a parcel went to
        self.parcels: dict[int, Any] = {}
        self.heard: dict[int, Note] = {}

    def enter(self, call: Any, common: Any, parcels: Mapping[int, Any] | None) -> list[Note] | None:
        self.inside, self.hop = True, 0
        self.commons, self.parcels, self.heard = {self.me: (call, common)}, {}, {}
        self.notices = list(parcels or ())
        for party, parcel in (parcels or {}).items():
            if party == self.me:
                self.parcels[party] = parcel
            else:
                self.send(party, (self.step, self.me, None, None, parcel))
        self._tell()
        return self._advance()

    def receive(self, note: Note) -> list[Note] | None:
        (self.inbox if note[0] == self.step else self.early).append(note)
        return self._advance() if self.inside else None

    def _tell(self) -> None:
        if self.hop < self.hops:
            me, size, stride = self.me, self.size, 1 << self.hop
            going = [party for party in self.notices if (party - me) % size & stride]
            self.notices = [party for party in self.notices if not (party - me) % size & stride]
            self.send((me + stride) % size, (self.step, me, self.hop, dict(self.commons), going))

    def _advance(self) -> list[Note] | None:
        for note in self.inbox:
            if note[2] is None:
                self.parcels[note[1]] = note[4]
            else:
                self.heard[note[2]] = note
        self.inbox.clear()
        while self.hop in self.heard:
            _, _, _, commons, notices = self.heard[self.hop]
            self.commons.update(commons)
            self.notices += notices
            self.hop += 1
            self._tell()
        if self.hop < self.hops or len(self.parcels) < len(self.notices):
            return None
        step, parcels = self.step, self.parcels
        notes = [
            (step, p, call, common, parcels.get(p)) for p, (call, common) in self.commons.items()
        ]
        self.step += 1
        self.inside, self.inbox, self.early = False, self.early, []
        self.commons, self.parcels, self.heard = {}, {}, {}
        return notes


def barrier(me: int, size: int, send: Send) -> Barrier:
    return Barrier(me, size, send) if size <= FEW else Dissemination(me, size, send)
