"""One instance's writing to one dataset: at once or, with checkpoints, when each commits."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from granules.model.errors import CheckpointError, DatasetError
from granules.node.data.outages import is_outage, outage
from granules.node.instance import Instance
from granules.plugin.dataset import Sink
from granules.wire.protocol.plan import BACKLOG
from granules.wire.saved import Saver, load

Batch: TypeAlias = tuple[int, bytes]
"""The records of one write: how many, and their pickle."""

Writer: TypeAlias = tuple[int, int, str]
"""An index, the size of its stage, and the label of the dataset."""

_order = itertools.count(1)


class Refused(Exception):
    """Of a batch: its number, the records that the sink has of it, the error, and its pickle."""


class Output:
    """It is used without the node's lock. `open` gives its sink, at the first write."""

    def __init__(self, open: Callable[[], Sink | None]) -> None:
        self.open = open
        self.sink: Sink | None = None

    def write(self, records: Any) -> None:
        try:
            self.sink = self.sink or self.open()
        except Exception as error:
            outage(error)
            raise
        if self.sink is not None:
            self.sink.write(records)

    def flush(self) -> None:
        if self.sink is not None:
            self.sink.end_round()

    def close(self) -> None:
        if self.sink is not None:
            self.sink.close()


class HeldOutput(Output):
    """Records pass a rehearsal, and then wait here and in the checkpoint until that commits.

    They are numbered from the job's first start, so the real sink can skip those that it has.
    """

    def __init__(
        self,
        instance: Instance,
        rehearsal: Callable[[], Sink | None],
        real: Callable[[Writer], Sink],
        writer: Writer,
    ) -> None:
        super().__init__(rehearsal)
        self.instance, self.real, self.writer = instance, real, writer
        self.before = 0  # records that have taken effect
        self.batches: list[Batch] = []
        self.unflushed: list[Batch] = []
        self.saved = 0  # how many batches the last snapshot has
        self.size = 0
        self.tried = False  # whether the sink may have some of those
        self.begun = 0  # its place among outputs, by their first writes

    def write(self, records: Any) -> None:
        if isinstance(records, str | bytes | Mapping):
            raise DatasetError(f"ctx.write takes a list of records, not a {type(records).__name__}")
        if self.instance.restoring:
            return
        if isinstance(records, Iterable) and not hasattr(records, "shape"):  # no array or table
            records = list(records)
        if self.size > BACKLOG:
            raise CheckpointError(
                f"more than {BACKLOG:,} bytes of output wait for a checkpoint, which is taken only "
                "between rounds and in ctx.checkpoint: write less, or checkpoint more often"
            )
        super().write(records)
        # An output exists once it has been written to, though it were with no records.
        if len(records) or not self.begun:
            self.begun = self.begun or next(_order)
            data = Saver(self.instance.job.names, apart=False).dumps(records)
            self.unflushed.append((len(records), data))
            self.size += len(data)

    def flush(self) -> None:
        """If the rehearsal refuses, the records since the last flush go, as they would for real."""
        try:
            super().flush()
        except Exception:
            self.size -= sum(len(data) for _, data in self.unflushed)
            self.unflushed = []
            raise
        self._keep()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            super().close()

    def save(self) -> tuple[int, list[Batch]]:
        self._keep()
        self.saved = len(self.batches)
        return self.before, self.batches[:]

    def restore(self, before: int, batches: list[Batch]) -> None:
        self.before, self.batches, self.saved, self.tried = before, batches, len(batches), True
        self.size, self.begun = sum(len(data) for _, data in batches), next(_order)

    def owing(self, writer: Writer, before: int, batches: list[Batch]) -> "HeldOutput":
        """The records that an instance from before a rescale had not written."""
        owed = HeldOutput(self.instance, lambda: None, self.real, writer)
        owed.restore(before, batches)
        return owed

    def commit(self, applied: bool, reached: int, left_out: Mapping[int, int]) -> None:
        """Writes what the last snapshot holds. The task may be adding more meanwhile.

        Earlier tries have written the batches before `reached`, but of those `left_out` only so
        many records.
        """
        batches = {
            number: (left_out.get(number, count), data)
            for number, (count, data) in enumerate(self.batches[: self.saved])
            if left_out.get(number) != 0
        }
        if batches and not applied and not self._apply(batches, reached, singly=False):
            self._apply(batches, reached, singly=True)
        del self.batches[: self.saved]
        self.before, self.saved = self.before + sum(count for count, _ in batches.values()), 0
        self.size, self.tried = sum(len(data) for _, data in self.batches + self.unflushed), False

    def _keep(self) -> None:
        self.batches += self.unflushed
        self.unflushed = []

    def _apply(self, batches: dict[int, Batch], reached: int, singly: bool) -> bool:
        """Says whether one flush took them all. `singly`, it finds the batch at fault."""
        sink, at, number = self.real(self.writer), self.before, None
        counts = "done" in getattr(sink, "__dict__", ()) or type(sink).done is not Sink.done
        singly |= not counts  # or what a failed flush had stored would be unknown
        done = sink.done if counts else at + sum(b[0] for n, b in batches.items() if n < reached)
        try:
            if not at <= done <= at + self.tried * sum(count for count, _ in batches.values()):
                raise CheckpointError(
                    f"an output has {done:,} of the job's records, and the checkpoint says that "
                    f"{at:,} were written: put it back, or remove the checkpoint and start again"
                )
            self.tried = True
            for number, (count, data) in batches.items():  # noqa: B007 (a refusal names it)
                if at + count > done or not (count or done):
                    records = self.instance.script.call(load, (data, ()), self.instance.job.names)
                    sink.write(records[done - at :] if done > at else records)
                    if singly:
                        sink.flush()
                at += count
            if not singly:
                sink.flush()
        except BaseException as error:
            with suppress(Exception):
                sink.close()
            if number is None or is_outage(error):
                raise
            if singly:
                raise Refused(number, max(done - at, 0), error, batches[number][1]) from None
            return False
        sink.close()
        return True
