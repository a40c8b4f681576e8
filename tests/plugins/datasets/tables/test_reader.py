"""The two forms of batch agree, however a file is cut into partitions, blocks and batches."""

import csv
import io
import json
from contextlib import closing
from datetime import date, datetime
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import DatasetError
from granules_plugins.datasets.csv import cuts
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.csv.reader import RowReader
from granules_plugins.datasets.lines import blocks
from granules_plugins.datasets.tables import reader
from granules_plugins.datasets.text.jsonl import JsonlDataset, ValueReader

CELLS = {
    str: ["x", "", " ", "é", '"a,b"', '"a\nb"', '"\r\n,"', '""', '"a""b"', '5" disk', "'=1", "NA",
          "\u2003", '"a"b', '"', "\ufeffx", "\0", "\udcff", " y"],
    int: ["1", "-20", "", " 3 ", "NA", '"4"', "+5", "0x1F", "1.0", "1.5", "9" * 19, "'-1", "1_0"],
    float: ["1.5", "2", "", "1e3", "-inf", "NaN", "nan(1)", '"1,5"', '"1,234"', "null", "0.1e-400"],
    bool: ["true", "0", "No", "", "2"],
    date: ["2024-01-02", "", "13/01/2024", "01/02/2024", "0000-01-01", "2024-01-02 03:00"],
    datetime: ["2024-01-02 03:04:05.678", "2024-01-02", "2024-01-02T03:04Z", "2024-01-02 24:00",
               "2024-01-02T03:04:05+02:00", "", "2024-01-02T03:04:05.1234567", "2024-01-02 03"],
}  # fmt: skip
LINES = [
    '{"n": 1, "s": "a"}', '{"s": "é", "x": 1.5}', '{"x": 2, "l": [{"k": 1}, {"k": null}]}', "{}",
    '{"x": NaN}', '{"x": Inf}', "", " ", '{"n": 1} {"n": 2}', '{"n":', "2}", "null", "[1]", "oops",
    '{"n": 1, "n": 2}', '\ufeff{"n": 3}', '{"n": "4"}', '{"n": 1.5}', '{"s": "\udcff"}',
    '{"n": 99999999999999999999}', '{"d": "2024-01-02"}', '{"d": "01/02/2024"}', '{"n": true}',
]  # fmt: skip

cutting = st.tuples(
    st.sampled_from([1, 2, 5]), st.sampled_from([None, 1, 3, 1000]), st.sampled_from([5, 40, 4000])
)
malformed = st.sampled_from(["fail", "skip"])
line_end = st.sampled_from(["\n", "\n", "\r\n", "\r"])


def mostly(choices, clean):
    return st.one_of(*[st.sampled_from(choices[:clean])] * 3, st.sampled_from(choices))


def outcome(dataset, instances=1, limit=None, size=4000):
    """The records and the count of those skipped, or the first error."""
    batches, skipped = [], 0
    with (
        mock.patch.multiple(reader, LARGE=size, SMALL=size // 4),
        mock.patch.object(blocks, "BLOCK", size),
        mock.patch.object(cuts, "NEAR", size // 4),
    ):
        try:
            for partition in dataset.partitions(instances):
                with closing(dataset.open(partition, None, None)) as opened:
                    more = True
                    while more:
                        batch, _, more = opened.read(limit)
                        assert limit is None or len(batch) <= limit
                        batches.append(batch)
                    skipped += opened.skipped
        except DatasetError as error:
            return str(error)
    whole = dataset.join(batches)
    return whole if isinstance(whole, list) else whole.to_pylist(), skipped


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("forms") / "data"


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.data(), cutting, malformed, line_end, st.sampled_from(",,;\t"))
def test_csv_gives_the_same_in_both_forms(path, data, cut, on_malformed, end, delimiter):
    kinds = data.draw(st.lists(st.sampled_from([str, str, *CELLS]), min_size=1, max_size=3))
    names = list("abc"[: len(kinds)])
    row = st.tuples(*[mostly(CELLS[kind], 9 if kind is str else 3) for kind in kinds])
    row = row.map(delimiter.join)
    odd = st.one_of(row.map(lambda line: line + delimiter), st.sampled_from(["", " ", delimiter]))
    lines = data.draw(st.lists(st.one_of(row, row, row, row, odd), max_size=12))
    text = end.join(lines) + data.draw(st.sampled_from(["", end]))
    path.write_bytes(f"{delimiter.join(names)}{end}{text}".encode(errors="surrogateescape"))
    picked = data.draw(st.sampled_from([names, names[:1], names[-1:]]))
    options = {
        "types": {n: kind for n, kind in zip(names, kinds, strict=True) if n in picked},
        "columns": picked,
        "quoting": data.draw(st.sampled_from([None, None, True, False])),
        "source": data.draw(st.sampled_from([None, "file"])),
    }
    options |= {"delimiter": delimiter, "header": True, "on_malformed": on_malformed}
    with mock.patch.object(RowReader, "_at_once", return_value=None):
        expected = repr(outcome(CsvDataset(path, **options)))
    for batch in "list", "arrow":
        assert repr(outcome(CsvDataset(path, batch=batch, **options), *cut)) == expected


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(mostly(LINES, 4), max_size=12), cutting, malformed, line_end, st.booleans())
def test_json_lines_give_the_same_in_both_forms(path, lines, cut, on_malformed, end, narrow):
    first = '{"n": 0, "s": "", "x": 0.5, "d": null, "l": [{"k": 0}]}'
    path.write_bytes(end.join([first, *lines]).encode(errors="surrogateescape"))
    options = {"types": {"n": int, "x": float, "d": date}, "on_malformed": on_malformed}
    options["columns"] = ["x", "n", "d"] if narrow else list(json.loads(first))
    expected = repr(outcome(JsonlDataset(path, **options)))
    for batch in "list", "arrow":
        assert repr(outcome(JsonlDataset(path, batch=batch, **options), *cut)) == expected


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("n,s\n1,a\n,b\n", {"types": {"n": int}}),
        ('n,s\r\n1,"a, ""b""\r\nc"\r\n2,é\r\n', {}),
        ("n;s;\n1,5;a;\n2;'=b;\n", {"types": {"n": float}}),
        ("n, s\n1, 14.03.2024\n2, 2024-03-15\n", {"types": {"s": date}}),
        ('n\ts\n1\t5" disk\n2\tb\n', {"columns": ["s"]}),
        ('{"n": 1, "l": [{"k": "é"}]}\r\n{"n": 1.5}\r\n', {}),
        ('{"n": 1, "d": "2024-03-14T01:02Z"}\n', {"columns": ["d"], "types": {"d": datetime}}),
    ],
)
def test_pyarrow_parses_usual_files_with_no_python_for_each_row(saved, text, options):
    kind, path = JsonlDataset if text[0] == "{" else CsvDataset, saved(text)
    expected, _ = outcome(kind(path, **options))
    with (
        mock.patch.object(RowReader, "step", side_effect=AssertionError),
        mock.patch.object(ValueReader, "step", side_effect=AssertionError),
    ):
        rows, _ = outcome(kind(path, batch="arrow", **options))
    assert rows == [dict.fromkeys(rows[0]) | row for row in expected]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.text('a,"\n', max_size=40)] * 2), max_size=20), cutting)
def test_long_quoted_cells_come_back_whole(path, cells, cut):
    rows = [{"a": a, "b": b} for a, b in cells]
    writer = csv.DictWriter(text := io.StringIO(), ["a", "b"], quoting=csv.QUOTE_ALL)
    writer.writerows(rows)
    path.write_bytes(text.getvalue().encode())
    options = {"columns": ["a", "b"], "header": False, "delimiter": ",", "batch": "arrow"}
    assert outcome(CsvDataset(path, **options), *cut) == (rows, 0)
