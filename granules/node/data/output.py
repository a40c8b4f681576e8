"""What a task with checkpoints writes. It waits here, and in the checkpoint, until that commits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from granules.model.errors import CheckpointError, DatasetError
from granules.plugin.dataset import Dataset, Sink
from granules.wire.plan import BACKLOG
from granules.wire.saved import Saver, load


class Held(Sink):
    """Records are numbered from the job's first start, so a real sink can skip those it has."""

    def __init__(
        self, dataset: Dataset, where: tuple[int, int, str], names: dict[str, Any]
    ) -> None:
        self.dataset, self.where, self.names = dataset, where, names
        self.before = 0  # records that have taken effect
        self.batches: list[tuple[int, bytes]] = []
        self.saved = 0  # how many batches the last snapshot has
        self.size = 0
        self.muted = self.begun = False

    def write(self, records: Any) -> None:
        if isinstance(records, str | bytes | Mapping):
            raise DatasetError(f"ctx.write takes a list of records, not a {type(records).__name__}")
        records = records if hasattr(records, "dtype") else list(records)
        if self.size > BACKLOG:
            raise CheckpointError(
                f"more than {BACKLOG:,} bytes of output wait for a checkpoint, which is taken only "
                "between rounds: write less in a round, or checkpoint more often"
            )
        # An output exists once it has been written to, though it were with no records.
        if not self.muted and (len(records) or not self.begun):
            self.begun = True
            self.batches.append((len(records), Saver(self.names, apart=False).dumps(records)))
            self.size += len(self.batches[-1][1])

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def save(self) -> tuple[int, list[tuple[int, bytes]]]:
        self.saved = len(self.batches)
        return self.before, self.batches[:]

    def restore(self, before: int, batches: list[tuple[int, bytes]]) -> None:
        self.before, self.batches, self.saved = before, batches, len(batches)
        self.size = sum(len(data) for _, data in batches)

    def commit(self) -> None:
        """Writes what the last snapshot holds. The task may be adding more meanwhile."""
        if not (batches := self.batches[: self.saved]):
            return
        sink, at = self.dataset.sink(*self.where), self.before
        try:
            counts = "done" in getattr(sink, "__dict__", ()) or type(sink).done is not Sink.done
            if (done := sink.done if counts else at) < at:
                raise CheckpointError(
                    f"an output has {done:,} of the {at:,} records that the checkpoint says were "
                    "written: put it back, or remove the checkpoint and start again"
                )
            for count, data in batches:
                if at + count > done or not (count or done):
                    sink.write(load((data, ()), self.names)[max(done - at, 0) :])
                at += count
            sink.flush()
        finally:
            sink.close()
        del self.batches[: self.saved]
        self.before, self.saved = at, 0
        self.size = sum(len(data) for _, data in self.batches[:])
