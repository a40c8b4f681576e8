from collections import Counter
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from granules_apps import tally

LETTERS = "aab\0\x07\x08\x0e!é\ud800😀  \t\n\r\v\f\x1c\x85\u2003"


@settings(max_examples=500)
@given(st.lists(st.lists(st.sampled_from(LETTERS), max_size=60).map("".join), max_size=5))
def test_sorted_short_words_and_looked_up_long_ones_add_up_to_what_split_gives(texts):
    counted = tally.Tally()
    with mock.patch.multiple(tally, PLAIN=10, PILE=100):
        assert [counted.add(text) for text in texts] == [len(text.split()) for text in texts]
    assert counted.counts() == Counter(" ".join(texts).split())
