"""The reports of a job with checkpoints: each is stored by a checkpoint, and only then released.

A checkpoint keeps those that the application has not taken, so a new host gets them too.
"""

from typing import Any, Final

from granules.host.cluster.members import unpack_value
from granules.host.jobs.reports import Reports
from granules.host.recovery.attempt import DurableRun
from granules.host.recovery.store import Store
from granules.wire.code import Pickler
from granules.wire.codec import attach, copy, encode
from granules.wire.saved import Saver, class_names, load

SEGMENT: Final = 16 << 20
Segment = tuple[int, int, str]  # the number of its first report, how many it has, and its blob


class Ledger:
    def __init__(self, run: DurableRun, store: Store) -> None:
        self.run, self.store = run, store
        self.names = class_names(run.bundle.classes)
        self.segments: list[Segment] = []
        self.count = 0  # the reports that checkpoints have
        self.released = 0
        self.waiting: list[Reports] = []
        self._written: tuple[list[Segment], int] = [], 0

    def restore(self, segments: list[Segment], count: int) -> None:
        self.segments, self.count, self.waiting = segments, count, []
        self.released = max(self.released, self.run.bookmark.count)
        for first, length, blob in segments:
            if first + length > self.released:
                data = self.store.get(blob)
                values = load((bytes(data), ()), self.names)
                self._release(first, [frozen(value) for value in values], len(data))

    def cut(self) -> None:
        """What has come so far belongs to the checkpoint. It is called with the cluster's lock."""
        self.waiting.append(self.run.incoming)
        self.run.incoming = Reports()

    def write(self) -> tuple[list[Segment], int]:
        """Stores the new reports, and gives what the checkpoint must say of all."""
        taken, count, staged = self.run.bookmark.count, self.count, Reports()
        segments = [segment for segment in self.segments if segment[0] + segment[1] > taken]
        queues, self.waiting = self.waiting, [staged, *self.waiting]  # in order, should this fail
        for queue in queues:
            while queue:
                batch, size = queue.take_up_to(SEGMENT)
                staged.put(batch, size)
                data = Saver(self.names, apart=False).dumps(list(map(unpack_value, batch)))
                segments.append((count, len(batch), self.store.put(data)))
                count += len(batch)
        self.waiting, self._written = [staged], (segments, count)
        return segments, count

    def commit(self) -> None:
        (staged,), self.waiting = self.waiting, []
        while staged:
            batch, size = staged.take_up_to(0)
            self._release(self.count, batch, size)
            self.count += len(batch)
        self.segments, self.count = self._written

    def _release(self, first: int, batch: list[Any], size: int) -> None:
        # After a fall back to an older checkpoint, some have been released already.
        if batch := batch[max(self.released - first, 0) :]:
            self.released = max(self.released, first) + len(batch)
            self.run.release(batch, size)


def frozen(value: Any) -> Any:
    encoded, _, buffers = encode(value, lambda on_buffer: Pickler((), None, on_buffer))
    return attach(encoded, [copy(buffer) for buffer in buffers])
