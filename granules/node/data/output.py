"""One instance's writing to one dataset: at once or, with checkpoints, when each commits."""

from collections.abc import Callable, Mapping
from typing import Any

from granules.model.errors import CheckpointError, DatasetError
from granules.node.instance import Instance
from granules.plugin.dataset import Sink
from granules.wire.plan import BACKLOG
from granules.wire.saved import Saver, load


class Output:
    """It is used without the node's lock. `open` gives its sink, at the first write."""

    def __init__(self, open: Callable[[], Sink | None]) -> None:
        self.open = open
        self.sink: Sink | None = None

    def write(self, records: Any) -> None:
        self.sink = self.sink or self.open()
        if self.sink is not None:
            self.sink.write(records)

    def flush(self) -> None:
        if self.sink is not None:
            self.sink.flush()

    def close(self) -> None:
        if self.sink is not None:
            self.sink.close()


class HeldOutput(Output):
    """Records pass a rehearsal, and then wait here and in the checkpoint until that commits.

    They are numbered from the job's first start, so the real sink can skip those that it has.
    """

    def __init__(
        self, instance: Instance, rehearsal: Callable[[], Sink | None], real: Callable[[], Sink]
    ) -> None:
        super().__init__(rehearsal)
        self.instance, self.real = instance, real
        self.before = 0  # records that have taken effect
        self.batches: list[tuple[int, bytes]] = []
        self.saved = 0  # how many batches the last snapshot has
        self.size = 0
        self.begun = False

    def write(self, records: Any) -> None:
        if isinstance(records, str | bytes | Mapping):
            raise DatasetError(f"ctx.write takes a list of records, not a {type(records).__name__}")
        if self.instance.restoring:
            return
        records = records if hasattr(records, "shape") else list(records)  # an array or a table
        if self.size > BACKLOG:
            raise CheckpointError(
                f"more than {BACKLOG:,} bytes of output wait for a checkpoint, which is taken only "
                "between rounds: write less in a round, or checkpoint more often"
            )
        super().write(records)
        # An output exists once it has been written to, though it were with no records.
        if len(records) or not self.begun:
            self.begun = True
            data = Saver(self.instance.job.names, apart=False).dumps(records)
            self.batches.append((len(records), data))
            self.size += len(data)

    def save(self) -> tuple[int, list[tuple[int, bytes]]]:
        self.saved = len(self.batches)
        return self.before, self.batches[:]

    def restore(self, before: int, batches: list[tuple[int, bytes]]) -> None:
        self.before, self.batches, self.saved = before, batches, len(batches)
        self.size, self.begun = sum(len(data) for _, data in batches), True

    def commit(self, applied: bool) -> None:
        """Writes what the last snapshot holds. The task may be adding more meanwhile."""
        if (batches := self.batches[: self.saved]) and not applied:
            sink = self.real()
            try:
                self._apply(sink, batches)
            finally:
                sink.close()
        del self.batches[: self.saved]
        self.before, self.saved = self.before + sum(count for count, _ in batches), 0
        self.size = sum(len(data) for _, data in self.batches[:])

    def _apply(self, sink: Sink, batches: list[tuple[int, bytes]]) -> None:
        at = self.before
        counts = "done" in getattr(sink, "__dict__", ()) or type(sink).done is not Sink.done
        if (done := sink.done if counts else at) < at:
            raise CheckpointError(
                f"an output has {done:,} of the {at:,} records that the checkpoint says were "
                "written: put it back, or remove the checkpoint and start again"
            )
        for count, data in batches:
            if at + count > done or not (count or done):
                records = load((data, ()), self.instance.job.names)
                sink.write(records[done - at :] if done > at else records)
            at += count
        sink.flush()
