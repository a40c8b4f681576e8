"""The step between islands, which the first member of each takes for it, by frames."""

from __future__ import annotations

from typing import Any

from granules.kernel.barrier import goes_by, hops
from granules.node.gang.members import Seat
from granules.node.gang.reduce import fold_blocks
from granules.wire.codec import decode, encode


class Leaders:
    """`members` has the gang's index of each leader, by the number of its island."""

    def __init__(self, seat: Seat, lane: Any, members: dict[int, int]) -> None:
        self.seat, self.lane = seat, lane
        self.members = list(members.values())
        self.place = {island: place for place, island in enumerate(members)}
        self.me, self.size = self.members.index(seat.index), len(members)
        self.others = [member for member in self.members if member != seat.index]
        self.hops = hops(self.size)

    def trade(
        self, call: int, common: list[Any], parcels: list[tuple[int, Any]]
    ) -> tuple[list[Any], list[Any]]:
        """Gives the others' `common` items, and the parcels for this island, by their places.

        Both hold only built-in types. A step with neither carries nothing but the call.
        """
        me, size, seat, lane = self.me, self.size, self.seat, (self.lane, call)
        known = {me: common} if common else {}
        for strides in self.hops:
            for stride in strides:
                going = []
                if parcels:
                    going = [one for one in parcels if goes_by((one[0] - me) % size, stride, size)]
                    parcels = [p for p in parcels if not goes_by((p[0] - me) % size, stride, size)]
                seat.post(lane, self.members[(me + stride) % size], [known, going])
            for stride in strides:
                theirs, coming = seat.take(lane, self.members[(me - stride) % size])
                if theirs:
                    known = known | theirs
                if coming:
                    parcels = parcels + coming
        commons = [item for place, items in known.items() if place != me for item in items]
        return commons, [parcel for _, parcel in parcels]

    def allreduce(
        self, call: int, ufunc: Any, blocks: list[tuple[tuple[int, int], Any]], out: Any
    ) -> None:
        """Each folds one share of all islands' blocks, so a byte crosses once in, and once out."""
        seat, lane, me, size = self.seat, (self.lane, call, "share"), self.me, self.size
        shares = [slice(len(out) * n // size, len(out) * (n + 1) // size) for n in range(size)]
        others = [(me + stride) % size for stride in range(1, size)]
        for place in others:
            self._post(lane, place, [(key, block[shares[place]]) for key, block in blocks])
        mine = [(key, block[shares[me]]) for key, block in blocks]
        for place in reversed(others):
            mine += decode(seat.take(lane, self.members[place]))
        out[shares[me]] = fold_blocks(ufunc, mine)
        for place in others:
            self._post(lane, place, out[shares[me]])
        for place in reversed(others):
            out[shares[place]] = decode(seat.take(lane, self.members[place]))

    def _post(self, lane: Any, place: int, value: Any) -> None:
        encoded, size, buffers = encode(value)
        self.seat.sent += size
        self.seat.post(lane, self.members[place], encoded, buffers)
