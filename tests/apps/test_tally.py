import pickle
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules.host.recovery.identity.describe import describe_as_format_1
from granules_apps import tally
from granules_apps.tally import Tally

LETTERS = "aab\0\x08\x0e\x1b!é«…あ\ud800😀  \t\n\r\v\f\x1c\x1f\x85\u2003\u3000"
WITHOUT_ARROW = {"load_arrow": lambda: None, "sys": mock.Mock(modules={})}


def counted(texts):
    counting, counts = tally.Tally(), Counter({"a": 1})
    for text in texts:
        counting.add(text)
    counting.count().add_to(counts)
    return counts - Counter("a")


@pytest.mark.parametrize("changes", [{}, WITHOUT_ARROW], ids=["pyarrow", "Counter"])
@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(LETTERS), max_size=60).map("".join), max_size=5))
def test_piles_add_up_to_what_split_gives(changes, texts):
    with mock.patch.multiple(tally, PILE=30, GROWTH=1, SLICE=10, **changes):
        assert counted(texts) == Counter(" ".join(texts).split())


def test_pyarrow_splits_at_each_character_that_split_does_and_at_no_other():
    tally.load_arrow()
    assert "pyarrow.compute" in sys.modules
    text = "".join(f"a{chr(code)}" for code in range(0x10100))
    assert counted([text]) == Counter(text.split())


def test_a_tally_is_stored_as_checkpoints_of_format_1_have_it():
    stored = "Tally[[Tally], {'_counts': {}, '_pile': [], '_piled': 0, '_seen': 0}, [], []]"
    assert describe_as_format_1(Tally()) == stored
    piled = int.from_bytes(b"\x02\0\0\0\0\0to", "little")
    state = {
        "_counts": Counter({b"to": 1, "é".encode(): 2}),
        "_pile": [np.array([piled] * 3, "u8")],
    }
    tally = Tally.__new__(Tally)
    tally.__setstate__(state)
    tally.add("to be")
    counts = Counter()
    pickle.loads(pickle.dumps(tally)).count().add_to(counts)
    assert counts == {"to": 5, "é": 2, "be": 1}
