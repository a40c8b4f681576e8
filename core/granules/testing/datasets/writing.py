"""The checks of a dataset's sinks and replacements."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from typing import Any

from granules.plugin import Dataset, Sink
from granules.testing.checks import require, skip
from granules.testing.datasets.sample import (
    Sample,
    SampleChecks,
    is_table,
    records_of,
)


class WritingChecks(SampleChecks):
    def test_a_sink_takes_records_as_they_are_and_shows_them_on_flush(self, sample: Sample) -> None:
        blank = _blank(sample)
        dataset, records = blank(), sample.records
        with ExitStack() as stack:
            sinks = [stack.enter_context(closing(dataset.sink(index, 2))) for index in range(2)]
            for sink, share in zip(sinks, (records[:1], records[1:-1]), strict=True):
                batch = _batch(sample, deepcopy(share))
                sink.write(batch)
                _spoil(batch)
                sink.flush()
            flushed = records_of(self.load_batches(blank, 1, None))
            self.compare_records(flushed, records[:-1], "after flush", ordered=False)
            sinks[0].write(_batch(sample, records[-1:]))
        closed = records_of(self.load_batches(blank, 1, None))
        self.compare_records(closed, records, "after close", ordered=False)

    def test_a_named_writer_is_told_what_it_has_flushed_before(self, sample: Sample) -> None:
        blank, records = _blank(sample), sample.records
        for writer, done, record in (("one", 0, 0), ("one", 1, 1), ("other", 0, 2), ("one", 2, 0)):
            dataset = blank()
            with closing(dataset.sink(0, 1, writer)) as sink:
                require(sink.done == done, f"{writer!r} flushed {done}, but `done` is {sink.done}")
                sink.write(_batch(sample, records[record : record + 1]))
                sink.flush()

    def test_a_rehearsal_takes_good_records_and_stores_none(self, sample: Sample) -> None:
        blank = _blank(sample)
        _write(blank().sink(0, 1), _batch(sample, sample.records[:1]))
        if (rehearsal := blank().rehearsal(0, 1)) is None:
            skip("the dataset has no `rehearsal`")
        _write(rehearsal, _batch(sample, sample.records[1:]))
        self.compare_records(
            records_of(self.load_batches(blank, 1, None)), sample.records[:1], "after a rehearsal"
        )

    def test_it_exists_once_it_has_been_written(self, sample: Sample) -> None:
        if type(sample.build()).exists is Dataset.exists:
            skip("the dataset has no `exists` of its own")
        require(sample.build().exists(2), "a dataset with records does not exist")
        blank = _blank(sample)
        require(not blank().exists(2), "a dataset exists before it is written")
        _write(blank().sink(0, 1), _batch(sample, sample.records[:1]))
        require(blank().exists(2), "a dataset that was written does not exist")

    def test_a_replacement_shows_only_at_its_commit(self, sample: Sample) -> None:
        blank, records = _replaceable(sample), sample.records
        for index, share in enumerate((records[1:2], records[2:])):
            blank().replacement("job", 2).start()  # as each machine does
            _write(blank().replacement("job", 2).sink(index), _batch(sample, share))
        self.compare_records(
            records_of(self.load_batches(blank, 1, None)), records[:1], "before commit"
        )
        for when in "after commit", "after a second commit":
            blank().replacement("job", 2).commit()
            self.compare_records(
                records_of(self.load_batches(blank, 1, None)), records[1:], when, ordered=False
            )

    def test_a_discarded_draft_is_gone_and_an_empty_one_empties(self, sample: Sample) -> None:
        blank = _replaceable(sample)
        replacement = blank().replacement("job", 1)
        replacement.start()
        _write(replacement.sink(0), _batch(sample, sample.records[1:]))
        for call in replacement.discard, replacement.discard, replacement.commit:
            call()
        self.compare_records(
            records_of(self.load_batches(blank, 1, None)), sample.records[:1], "after discard"
        )
        replacement.start()
        replacement.commit()
        self.compare_records(
            records_of(self.load_batches(blank, 1, None)), [], "replaced by nothing"
        )


def _blank(sample: Sample) -> Callable[[], Dataset]:
    if sample.blank is None:
        skip("the sample has no `blank`, so writing is not checked")
    return sample.blank


def _replaceable(sample: Sample) -> Callable[[], Dataset]:
    """The blank dataset, with the first record written to it."""
    blank = _blank(sample)
    if type(blank()).replacement is Dataset.replacement:
        skip("the dataset has no `replacement`, so replacing is not checked")
    _write(blank().sink(0, 1), _batch(sample, sample.records[:1]))
    return blank


def _write(sink: Sink, records: Any) -> None:
    with closing(sink):
        sink.write(records)


def _batch(sample: Sample, records: Sequence[Any]) -> Any:
    """Records in the form of the dataset's batches."""
    if is_table(empty := (dataset := sample.build()).join([])):
        return type(empty).from_pylist(list(records), empty.schema)
    return dataset.join([records])


def _spoil(batch: Any) -> None:
    """Changes a batch in place, as a task that reuses it would."""
    if hasattr(batch, "fill"):
        batch.fill(0)
    elif isinstance(batch, list):
        for record in batch:
            if isinstance(record, dict | list):
                record.clear()
        batch.clear()
