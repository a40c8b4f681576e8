import gzip
import json
import re
from contextlib import closing

import pytest

from granules import DatasetError
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset
from granules_plugins.datasets.text.plain import TextDataset

VALUES = [{"n": 1, "s": "é\u2028"}, [1, 2.5], "text", None, 0, False] * 40


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_each_line_is_a_value(name, instances, saved, load_all):
    data = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES).encode()
    dataset = JsonlDataset(saved(gzip.compress(data) if name.endswith("gz") else data, name))
    assert load_all(dataset, instances) == VALUES
    assert load_all(dataset, instances, limit=7, reopen=True) == VALUES


def test_blank_lines_and_byte_order_marks_are_left_out(saved, load_all):
    assert load_all(JsonlDataset(saved("\ufeff1\r\n\r\n  \n\ufeff 2 \n3"))) == [1, 2, 3]


@pytest.mark.parametrize("bad", ['{"a": ', "1 2", "[" * 100_000, "9" * 5000, "{"], ids=len)
def test_a_malformed_line_is_named(bad, saved, load_all):
    path = saved("1\n" * 500 + bad + "\n2\n")
    place = re.escape(str(path))
    with pytest.raises(DatasetError, match=f"^{place}, line 501: .*on_malformed='skip'"):
        load_all(JsonlDataset(path), 3, limit=9)


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(
    ("kind", "data", "records", "skipped"),
    [
        (JsonlDataset, b'1\n{\n"\xff"\n\n2\n', [1, 2], 2),
        (TextDataset, b"a\n\xffb\n\xc3\xa9\n\xc3\n", ["a", "é"], 2),
        (
            CsvDataset,
            b"k,v\na,b\n\xff,c\nd\ne,f\n",
            [{"k": "a", "v": "b"}, {"k": "e", "v": "f"}],
            2,
        ),
    ],
)
def test_malformed_lines_are_skipped_and_counted(kind, data, records, skipped, follow, saved):
    dataset = kind(saved(data), on_malformed="skip", follow=follow)
    with closing(dataset.open(dataset.partitions(1)[0], None, lambda: None)) as reader:
        assert reader.read(100).records == records
        assert reader.skipped == skipped


def test_a_header_that_does_not_decode_is_never_skipped(saved):
    with pytest.raises(DatasetError, match="line 1: the header is not utf-8"):
        CsvDataset(saved(b"caf\xe9,v\na,b\n"), on_malformed="skip").partitions(1)


@pytest.mark.parametrize("kind", [TextDataset, CsvDataset, JsonlDataset])
def test_the_version_changes_with_the_file(kind, saved):
    dataset = kind(saved('"a"\n'))
    before = dataset.partitions(1)
    assert dataset.partitions(1) == before
    saved('"a"\n"b"\n')
    assert dataset.partitions(1)[0].version != before[0].version


def test_an_indented_document_is_not_advised_to_skip_its_lines(saved, load_all):
    with pytest.raises(DatasetError, match=r"line 1: .*one record on each line$"):
        load_all(JsonlDataset(saved('[\n  {"a": 1},\n  {"a": 2}\n]\n')))


@pytest.mark.parametrize(
    "line", [str(1 << 64), f'{{"n":{-(1 << 63) - 1}}}', "[NaN]", "1e999", '"\\ud800"', "-0.0"]
)
def test_a_value_is_what_the_standard_library_reads(saved, load_all, line):
    assert repr(load_all(JsonlDataset(saved(f"{line}\n1\n")))) == repr([json.loads(line), 1])
