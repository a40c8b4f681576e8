import pickle

import pytest

from granules import DatasetError
from granules_plugins.datasets.brokers.payloads import Payloads


def test_values_come_back_as_they_were_written():
    values = [None, 2**70, "two\r\nlines", {"é": [1.5, True]}]
    assert Payloads().decode(Payloads().encode("t", values)) == (values, {})


def test_each_bad_payload_is_named_and_the_rest_are_kept():
    given = [b"1", pickle.dumps(1), b"", b"\xef\xbb\xbf2", b"3" * 21]
    values, faults = Payloads(max_bytes=20).decode(given)
    assert (values, list(faults)) == ([1, 2], [1, 2, 4])
    assert "is not JSON" in faults[1]
    assert faults[4] == "it has 21 bytes, and max_bytes is 20"


def test_text_is_not_written_as_bytes():
    with pytest.raises(DatasetError, match="takes bytes, not str"):
        Payloads("bytes").encode("t", [b"", "text"])
