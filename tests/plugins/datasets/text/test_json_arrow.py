"""Where pyarrow's JSON parser would differ from the reader of dicts."""

import pytest

from granules import DatasetError
from granules_plugins.datasets.text.jsonl import JsonlDataset


def read(path, line, number):
    path.write_text(f"{line % 0.5}\n{line % number}\n")
    data = JsonlDataset(path, batch="arrow")
    reader = data.open(data.partitions(1)[0], None, None)
    try:
        return reader.read(None).records.to_pylist()
    finally:
        reader.close()


@pytest.mark.parametrize("line", ['{"n": %r}', '{"n": [%r]}', '{"n": {"m": [%r]}}'])
def test_an_integer_among_floats_is_never_rounded(tmp_path, line):
    for exact in 2**53, 1e20:
        assert repr(float(exact)) in repr(read(tmp_path / "a.jsonl", line, exact))
    with pytest.raises(DatasetError, match=r"line 2: .*9007199254740993.* does not fit column 'n'"):
        read(tmp_path / "a.jsonl", line, 2**53 + 1)
