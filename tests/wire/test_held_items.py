"""Records that come with a job, as `map_reduce` gives it a list."""

import pickle

from hypothesis import given
from hypothesis import strategies as st

from granules.plugin import Partition
from granules.wire.datasets import RUN, HeldItems, pickle_items

places = st.builds(
    lambda runs, near: max(runs * RUN + near, 0), st.integers(0, 3), st.integers(-1, 1)
)


@given(places, places, places, st.none() | places.filter(bool))
def test_a_reader_goes_on_from_any_cursor(count, large, cursor, limit):
    records = [b"x" * 300 * RUN if n == large else n for n in range(count)]
    partition, cursor = Partition("0", 1, pickle_items(records, pickle.dumps)), min(cursor, count)
    reader, found, more = HeldItems().open(partition, cursor, None), [], True
    while more:
        batch, at, more = reader.read(limit)
        found += batch
        assert at == cursor + len(found)
        assert len(batch) == (limit or 1024) or not more
    assert found == records[cursor:]


def test_what_many_records_share_is_pickled_once():
    shared = b"x" * 1000 * RUN
    pickles = pickle_items([(n, shared) for n in range(9 * RUN)], pickle.dumps)
    assert sum(map(len, pickles)) < 1.2 * len(shared)
