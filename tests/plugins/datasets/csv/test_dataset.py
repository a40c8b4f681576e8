import csv
import gzip
import io
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import DatasetError
from granules_plugins.datasets.csv import rows as csv_rows
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.lines import blocks as textfile

CLEAN = [{"name": "Ann", "size": "1"}, {"name": "Bob", "size": "2"}]
cells = st.text('ab ,;"\n\ré', max_size=5)


@settings(derandomize=True, deadline=None, max_examples=250)
@given(
    rows=st.lists(st.tuples(cells, cells), max_size=12),
    stray=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"]),
    instances=st.integers(1, 4),
    block=st.integers(1, 60),
    limit=st.none() | st.integers(1, 4),
    reopen=st.booleans(),
)
def test_every_row_comes_once_however_it_is_split_and_resumed(
    tmp_path_factory, load_all, rows, stray, encoding, instances, block, limit, reopen
):
    rows = [("k" + a, b) for a, b in rows]
    text = io.StringIO()
    text.write("a,b\r\n" + '5" disk,x\n' * stray)
    csv.writer(text).writerows(rows)
    path = tmp_path_factory.mktemp("rows") / "data.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    expected = [{"a": a, "b": b} for a, b in [('5" disk', "x")] * stray + rows]
    with mock.patch.object(textfile, "BLOCK", block):
        dataset = CsvDataset(path, delimiter=",", encoding=encoding)
        assert load_all(dataset, instances, limit, reopen) == expected


@pytest.mark.parametrize("instances", [1, 3])
def test_csv_spectrum_reads_as_its_json(instances, real_data, load_all):
    folder = real_data / "csv" / "csv-spectrum"
    paths = sorted(folder.glob("csvs/*.csv"))
    assert paths
    for path in paths:
        twin = json.loads((folder / "json" / f"{path.stem}.json").read_bytes())
        assert load_all(CsvDataset(path), instances) == twin, path.name


def test_a_real_series_has_all_its_rows(real_data, load_all):
    path = real_data / "csv" / "ambient_temperature_system_failure.csv"
    rows = load_all(CsvDataset(path), 4, None)
    assert len(rows) == len({row["timestamp"] for row in rows}) == 7267


@pytest.mark.parametrize("row", ["a,1\n", '"two\nlines",1\n'])
def test_a_large_file_is_split_evenly_with_or_without_quotes(row, saved):
    weights = [p.weight for p in CsvDataset(saved("k,v\n" + row * 40_000)).partitions(2)]
    assert len(weights) == 32
    assert max(weights) < 1.01 * min(weights)


@pytest.mark.parametrize(
    "content",
    [
        "name;size\nAnn;1\nBob;2\n",
        "name\tsize\nAnn\t1\nBob\t2",
        "name|size\r\nAnn|1\r\nBob|2\r\n",
        "name,size\rAnn,1\rBob,2\r",
        "name,size\r\r\nAnn,1\r\r\nBob,2\r\r\n",
        "\ufeffsep=;\r\nname;size\r\nAnn;1\r\nBob;2\r\n",
        '\ufeff"name","size"\n"Ann","1"\n"Bob","2"\n',
        "\n\nname,size\n\nAnn,1\n,\n  \nBob,2\n\n",
        "name,size,\nAnn,1,\nBob,2,\n",
        "name,size\nAnn,1,,\nBob,2,\n",
        'name, size\nAnn, 1\nBob,"2"\n',
        "Sizes\nname,size\nAnn,1\nBob,2\n",
        "Sizes, by name;\n;\nname;size\nAnn;1\nBob;2\n",
        "# Exported today\n# By me\nname,size\nAnn,1\nBob,2\n",
    ],
)
def test_files_as_people_save_them_read_like_the_clean_one(content, saved, load_all):
    assert load_all(CsvDataset(saved(content)), 2) == CLEAN


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ('a,"b;c"\n1,"2;3"\n', [{"a": "1", "b;c": "2;3"}]),
        ("a\nx;y\nz\nw\n", [{"a": "x;y"}, {"a": "z"}, {"a": "w"}]),
        ('a\n""\nx\n', [{"a": ""}, {"a": "x"}]),
        (",a\n0,x\n", [{"": "0", "a": "x"}]),
        ("a,b\n, x\n", [{"a": "", "b": " x"}]),
        ("a,b\nx,NA\ny,1\nz,2", [{"a": a, "b": b} for a, b in [("x", "NA"), "y1", "z2"]]),
        ("a,b\n", []),
        ("", []),
    ],
)
def test_odd_but_clear_files_keep_their_cells(content, rows, saved, load_all):
    assert load_all(CsvDataset(saved(content)), 2) == rows


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        ("Ann,1\nBob,2\n", r"line 1: '1' looks like data.*columns=", {"columns": ["name", "size"]}),
        ("Made,by,me\n\nname,size\nAnn,1\nBob,2\n", "line 3: .*skip=2", {"skip": 2}),
        ("Who,What\nname,size\nAnn,1\nBob,2\n", "line 2: .*skip=1", {"skip": 1}),
        ("2024\nname,size\nAnn,1\nBob,2\n", "line 2: .*skip=1", {"skip": 1}),
        (
            "x,x\nAnn,1\nBob,2\n",
            "line 1: 2 columns are named 'x'.*columns=.*header=True",
            {"columns": ["name", "size"], "header": True},
        ),
        ("name,size\nAnn,1\nBob,2".encode("utf-16"), "line 1: .*encoding=", {"encoding": "utf-16"}),
        (
            "name,size\nAnn,1\nBob,2".encode("utf-16-le"),
            "line 1: .*encoding=",
            {"encoding": "utf-16-le"},
        ),
    ],
)
def test_a_doubtful_file_names_the_option_that_settles_it(
    content, advice, options, saved, load_all
):
    path = saved(content)
    with pytest.raises(DatasetError, match=advice):
        load_all(CsvDataset(path))
    assert load_all(CsvDataset(path, **options), 2) == CLEAN


def test_two_equally_good_delimiters_are_not_guessed_between(saved, load_all):
    path = saved("price, net;name\n1,5;x\n")
    with pytest.raises(DatasetError, match="by ',' or by ';'; pass delimiter="):
        load_all(CsvDataset(path))
    assert load_all(CsvDataset(path, delimiter=";")) == [{"price, net": "1,5", "name": "x"}]


def test_a_lone_column_with_commas_does_not_lose_its_header(saved, load_all):
    with pytest.raises(DatasetError, match="line 2: this row has 2 cells, but line 1 has 1"):
        load_all(CsvDataset(saved("name\nSmith, Ann\nJones, Bob\n")))


def test_header_true_accepts_numbers_as_names(saved, load_all):
    assert load_all(CsvDataset(saved("id,2024\nx,1\n"), header=True)) == [{"id": "x", "2024": "1"}]


def test_a_first_row_that_repeats_the_given_columns_is_no_record(saved, load_all):
    path = saved("name,size\nAnn,1\nBob,2\n")
    assert load_all(CsvDataset(path, columns=["name", "size"])) == CLEAN


def test_a_space_as_delimiter_stands_for_a_run_of_them(saved, load_all):
    assert load_all(CsvDataset(saved("name  size\n Ann  1 \nBob 2\n"), delimiter=" ")) == CLEAN


def test_each_file_has_its_own_layout(saved, tmp_path, load_all):
    saved("name,size\nAnn,1\n", "a.csv")
    saved(gzip.compress(b"size;name\n2;Bob\n"), "b.csv.gz")
    assert load_all(CsvDataset(tmp_path), 2) == CLEAN


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("before", [2, 20_000])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("1\n", "the row has 1 cell instead of 2"),
        ('1,"two\nlines",3\n', "the row has 3 cells instead of 2"),
        ('1,"open\n', "a quote opens in this row and is never closed"),
        ('1,"open\n2,"shut"\n', "a quote opens in this row and is not closed rightly"),
        ('1,"a"b\n', "text follows a closing quote"),
    ],
)
def test_a_malformed_row_names_its_file_and_line(instances, before, bad, cause, saved, load_all):
    path = saved("a,b\n" + '1,"x\ny"\n' * before + bad + "1,2\n" * 100)
    with pytest.raises(DatasetError) as raised:
        load_all(CsvDataset(path), instances)
    assert str(raised.value).startswith(f"{path}, line {2 * before + 2}: {cause}")


def test_ragged_rows_can_be_skipped_and_are_counted(saved, caplog, load_all):
    path = saved("name,size\nAnn,1\nshort\nx,1,long\nBob,2\n")
    assert load_all(CsvDataset(path, on_malformed="skip")) == CLEAN
    (message,) = caplog.messages
    assert message.startswith(f"skipped 2 malformed row(s), the first at {path}, line 3")


def test_a_long_cell_is_read_without_changing_the_limit_of_the_csv_module(saved, load_all):
    cell = "word\n" * 200_000
    assert load_all(CsvDataset(saved(f'a,b\n1,"{cell}"\n')), 2) == [{"a": "1", "b": cell}]
    assert csv.field_size_limit() == 128 << 10


def test_a_cell_past_the_limit_is_refused(saved, load_all):
    path = saved('a,b\n1,"' + ("x" * 1023 + "\n") * 10)
    usual = csv_rows._parser.field_size_limit(5000)
    try:
        with pytest.raises(DatasetError, match="line 2: a cell is longer than the limit"):
            load_all(CsvDataset(path))
    finally:
        csv_rows._parser.field_size_limit(usual)


def test_skipping_more_lines_than_there_are_is_an_error(saved, load_all):
    with pytest.raises(DatasetError, match="line 2: the file ends here, before skip=5"):
        load_all(CsvDataset(saved("a\nb\n"), skip=5))


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"skip": -1},
        {"columns": "abc"},
        {"columns": ["a", "a"]},
        {"header": 0},
        {"header": False},
        {"on_malformed": "ignore"},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(DatasetError, match=f"^{next(iter(options))}"):
        CsvDataset("file", **options)


def test_a_header_with_only_some_of_the_columns_is_not_taken_for_data(saved, load_all):
    path, columns = saved("name,age\nAnn,1\nBob,2\n"), ["name", "size"]
    with pytest.raises(DatasetError, match=r"line 1: .* header with 'name', but lacks 'size'"):
        load_all(CsvDataset(path, columns=columns))
    assert load_all(CsvDataset(path, columns=columns, header=True)) == CLEAN
    assert load_all(CsvDataset(path, columns=columns, header=False))[1:] == CLEAN
