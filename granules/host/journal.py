"""The stream values of a job with checkpoints, which the host keeps until one has their effect.

All of them pass through the host, from tasks too, so each instance has one line of values and its
position is one number. After a recovery the line is sent again from there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from granules.host.cluster.members import Cluster
from granules.kernel.credit import Outlet
from granules.wire.frames import CREDIT, DATA, HOST, SEAL
from granules.wire.streams import STREAM_CAPACITY, Part, has_room


class Entry(NamedTuple):
    value: Any  # encoded
    size: int
    buffers: Sequence[Any]
    own: bool  # the job itself published it, and will do so again after a recovery


class Line:
    """Positions count from the first value that the line ever had."""

    def __init__(self, id: int, index: int) -> None:
        self.outlet = Outlet((id, index, HOST), HOST, STREAM_CAPACITY)
        self.entries: deque[Entry] = deque()
        self.first = 0  # of `entries`
        self.origin = 0  # where the present instance began to read
        self.saved = 0  # the end of the line at the last checkpoint
        self.owed: dict[int, list[int]] = {}  # by publishing rank: bytes received, and credited


class Journal:
    """Its methods are called with the cluster's lock held."""

    def __init__(self, cluster: Cluster, sizes: Mapping[int, int]) -> None:
        """`sizes` are the instances of each subscription."""
        self.cluster, self.sizes = cluster, sizes
        self.lines = {(id, n): Line(id, n) for id, size in sizes.items() for n in range(size)}
        self.size = 0
        self.live = False  # whether there are instances to send to
        self.attempts: list[int] = []  # the job's ids, the present one last
        self.ended: set[Part] = set()
        self.sealing: dict[Part, set[int]] = {}  # the ranks that may still send to each
        # Those that the job itself gave up, which a recovery undoes, and the topics closed since.
        self.withdrawn: set[Part] = set()
        self.closed: set[str] = set()
        self.ended_at_cut: set[Part] = set()

    def add(self, line: Line, entry: Entry) -> None:
        line.entries.append(entry)
        line.outlet.emitted += entry.size
        self.size += entry.size
        if self.live:
            self._send(line, entry)

    def on_data(self, channel: Any, values: list[Any], size: int, buffers: Sequence[Any]) -> None:
        """Values from a task, each with the id of its job."""
        line = self.lines[channel[:2]]
        for n, (job, value, own_size) in enumerate(values, 1):
            own = job in self.attempts
            if not own or (self.live and job == self.attempts[-1]):
                self.add(line, Entry(value, own_size, buffers if n == len(values) else (), own))
        line.owed.setdefault(channel[2], [0, 0])[0] += size
        self.credit(line)

    def credit(self, line: Line) -> None:
        for rank, owed in line.owed.items() if has_room(line.outlet) else ():
            if owed[0] - owed[1] >= STREAM_CAPACITY // 4:
                owed[1] = owed[0]
                self.cluster.send(rank, (CREDIT, (*line.outlet.id[:2], rank), owed[0]))

    def sealed(self, parts: Iterable[Part], rank: int) -> None:
        for part in [part for part in parts if part in self.sealing]:
            self.sealing[part].discard(rank)
            if not self.sealing[part]:
                del self.sealing[part]
                if part not in self.withdrawn:
                    self.ended.add(part)
                self._seal(part)

    def cut(
        self, taken: Mapping[tuple[int, int], int | None], withdrawn: set[Part]
    ) -> dict[Any, tuple[int, list[Entry]]]:
        """For each line, its instance's position and what follows. None has taken all it will."""
        cuts, self.ended_at_cut = {}, self.ended | withdrawn
        for key, line in self.lines.items():
            count = taken[key]
            at = line.first + len(line.entries) if count is None else line.origin + count
            cuts[key] = at, list(islice(line.entries, at - line.first, None))
        return cuts

    def commit(self, cuts: Mapping[Any, tuple[int, list[Entry]]]) -> None:
        self.ended |= self.ended_at_cut
        self.withdrawn -= self.ended_at_cut
        for key, (at, rest) in cuts.items():
            line = self.lines[key]
            self.size -= sum(line.entries.popleft().size for _ in range(at - line.first))
            line.first, line.saved = at, at + len(rest)

    def replay(self, job: int, ranks: Mapping[int, Sequence[int]]) -> None:
        """Sends new instances all that the last checkpoint had not taken."""
        self.live = True
        self.attempts.append(job)
        for (id, index), line in self.lines.items():
            entries = enumerate(line.entries, line.first)
            line.entries = deque(entry for at, entry in entries if at < line.saved or not entry.own)
            line.origin, outlet = line.first, line.outlet
            outlet.rank, outlet.returned = ranks[id][index], 0
            outlet.emitted = sum(entry.size for entry in line.entries)
            for entry in line.entries:
                self._send(line, entry)
            self.credit(line)
        self.size = sum(line.outlet.emitted for line in self.lines.values())
        for part in self.ended:
            self._seal(part)

    def _send(self, line: Line, entry: Entry) -> None:
        frame = (DATA, line.outlet.id, [entry.value], entry.size)
        self.cluster.send(line.outlet.rank, frame, entry.buffers)

    def _seal(self, part: Part) -> None:
        indices = range(self.sizes[part[0]]) if part[1] is None else [part[1]]
        for rank in {self.lines[part[0], n].outlet.rank for n in indices} if self.live else ():
            self.cluster.send(rank, (SEAL, [part], HOST, []))
