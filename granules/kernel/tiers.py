"""The barrier for a gang on several machines.

A machine's parties report to its first one, the leader. The leaders meet in a barrier of their own,
and each then answers its parties. So a step crosses the network once for each pair of machines, or
log m times. A step that is local, or on which a machine's parties disagree, is answered at once.

Notes within a machine need no step, since a party has only one out at a time. They carry one of the
tags below in its place. The leaders' notes travel inside one tagged `ACROSS`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from granules.kernel.barrier import Barrier, Note, Send, barrier

REPORT: Final = 0
ANSWER: Final = 1
KNOCK: Final = 2
ACROSS: Final = 3


class Tiered(Barrier):
    __slots__ = ("across", "group", "groups", "home", "is_local", "knocks", "reports")

    def __init__(
        self, me: int, groups: Sequence[Sequence[int]], send: Send, is_local: Callable[[Any], bool]
    ) -> None:
        super().__init__(me, 1, send)
        self.groups, self.is_local = groups, is_local
        self.home = {party: machine for machine, group in enumerate(groups) for party in group}
        self.group = groups[self.home[me]]
        self.across = barrier(self.home[me], len(groups), self._send_across)
        self.reports: list[Note] = []
        self.knocks = False

    def awaited(self) -> bool:
        return self.knocks or bool(self.reports) or self.across.awaited()

    def knock(self) -> None:
        if self.me == self.group[0]:
            for party in set(self.group[1:]) - {note[1] for note in self.reports}:
                self.send(party, (KNOCK, self.me, None, None, None))

    def enter(self, call: Any, common: Any, parcels: Mapping[int, Any] | None) -> list[Note] | None:
        self.inside, self.knocks = True, False
        note = (REPORT, self.me, call, common, parcels)
        if self.me == self.group[0]:
            return self.receive(note)
        self.send(self.group[0], note)
        return None

    def receive(self, note: Note) -> list[Note] | None:
        if note[0] == KNOCK:
            self.knocks = not self.inside  # or else it crossed this party's report
            return None
        if note[0] == ANSWER:
            return self._leave(note[3])
        if note[0] == ACROSS:
            return self._spread(self.across.receive(note[3]))
        self.reports.append(note)
        if len(self.reports) < len(self.group):
            return None
        reports, self.reports = self.reports, []
        commons = [report[1:4] for report in reports]
        parcels: dict[int, list[tuple[int, int, Any]]] = {}
        for _, sender, _, _, own in reports:
            for party, parcel in (own or {}).items():
                parcels.setdefault(self.home[party], []).append((sender, party, parcel))
        if any(self.is_local(report[2]) for report in reports):
            return self._spread([(0, 0, None, commons, parcels.get(self.home[self.me]))])
        return self._spread(self.across.enter(None, commons, parcels))

    def _send_across(self, machine: int, note: Note) -> None:
        self.send(self.groups[machine][0], (ACROSS, self.me, None, note, None))

    def _spread(self, notes: list[Note] | None) -> list[Note] | None:
        if notes is None:
            return None
        commons = [common for note in notes for common in note[3]]
        parcels = {(a, b): parcel for note in notes for a, b, parcel in note[4] or ()}
        for party in reversed(self.group):
            own = [(0, p, call, common, parcels.get((p, party))) for p, call, common in commons]
            if party != self.me:
                self.send(party, (ANSWER, self.me, None, own, None))
        return self._leave(own)

    def _leave(self, notes: list[Note]) -> list[Note]:
        self.step += 1
        self.inside = False
        return notes
