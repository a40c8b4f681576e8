"""Files as people, loggers and spreadsheets save them, through the datasets of text."""

import csv
import io
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import DatasetError
from granules_plugins.datasets.csv import rows as csv_rows
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.lines import blocks
from granules_plugins.datasets.packing import PACKINGS, pack, packing
from granules_plugins.datasets.text.jsonl import JsonlDataset
from granules_plugins.datasets.text.plain import TextDataset

FLOWS = [{"day": str(n), "flow": f"{n}.5"} for n in range(1, 5)]
DATA = "".join(f"{n},{n}.5\n" for n in range(1, 5))
TABLE = "day,flow\n" + DATA
UNITS = {"skip": 2, "columns": ["day", "flow"]}


def write(dataset, records):
    with closing(dataset.sink(0, 1)) as sink:
        sink.write(records)


@pytest.mark.parametrize(
    "content",
    [
        "# remark\n" * 9000 + TABLE.replace(",", "\t"),
        "# Provisional, may change\n" + TABLE,
        '# a, b, c\n#\n\n# "open\n' + TABLE.replace(",", ";"),
        "% made by\n% a program\n" + TABLE,
        "\0" * 300 + TABLE,
    ],
    ids=range(5),
)
def test_comments_above_the_header_are_passed_over(content, saved, load_all):
    assert load_all(CsvDataset(saved(content)), 2) == FLOWS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("##version=4\n#name\tcity\nAnn\tOslo\n", [{"#name": "Ann", "city": "Oslo"}]),
        ("#,name\n#1,Ann\n", [{"#": "#1", "name": "Ann"}]),
        ("# of items,size\n1,2\n", [{"# of items": "1", "size": "2"}]),
        ("# of bags\n5 big\n6\n", [{"# of bags": "5 big"}, {"# of bags": "6"}]),
        ("% fat\n1\n", [{"% fat": "1"}]),
        ("#tag,n\n#a,1\nb,2\n", [{"#tag": "#a", "n": "1"}, {"#tag": "b", "n": "2"}]),
    ],
)
def test_a_header_may_start_like_a_comment(content, rows, saved, load_all):
    assert load_all(CsvDataset(saved(content))) == rows


@pytest.mark.parametrize("scores", ["absent 1 2 ill", "1 absent 2 3 4", "ill ill ill 1 2"])
def test_words_among_the_numbers_of_a_column_are_no_header(scores, saved, load_all):
    path = saved("name,note,score\n" + "".join(f"Ann,,{score}\n" for score in scores.split()))
    assert [row["score"] for row in load_all(CsvDataset(path))] == scores.split()


def test_a_followed_file_waits_for_the_table_below_its_comments(saved, tail):
    path = saved("# Provisional, may change\n# Another, too\n")
    follower = tail(CsvDataset(path, follow=True))
    taken = []
    for line in ["", *TABLE.splitlines(True)]:
        with path.open("a") as file:
            file.write(line)
        taken += follower.take()
    assert taken == FLOWS


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Origin,Height\nmodel,310\n" + TABLE, {"skip": 2}),
        ("Station,7001\nRiver,Elbe\n\n" + TABLE, {"skip": 3}),
        ("A remark\n" * 60 + TABLE.replace(",", "\t"), {"skip": 60}),
        ("day,flow\n(d),m3/s\n" + DATA, UNITS),
        ("day,flow\n,$\n" + DATA, UNITS),
        ("day,flow\nwhen,much\n" + DATA, UNITS),
        ("TOA5,Field,77,OS.9\nday,flow\nTS,RN\n,Min\n" + DATA, UNITS | {"skip": 4}),
        (TABLE.replace(",", "  "), {"delimiter": " "}),
    ],
    ids=range(8),
)
def test_a_preamble_is_refused_with_advice_that_works(content, options, saved, load_all):
    path = saved(content)
    with pytest.raises(DatasetError) as raised:
        load_all(CsvDataset(path))
    assert " and ".join(f"{name}={value!r}" for name, value in options.items()) in str(raised.value)
    assert load_all(CsvDataset(path, **options), 2) == FLOWS


@pytest.mark.parametrize("before", [0, 30_000])
@pytest.mark.parametrize("notes", [['"', "ok", '"'], ['"Blue" River'], ['"open', "ok"]])
def test_bare_quotes_are_refused_until_quoting_is_off(before, notes, saved, load_all):
    notes = ["plain"] * before + notes
    path = saved("id\tnote\n" + "".join(f"1\t{note}\n" for note in notes))
    with pytest.raises(DatasetError, match=f"line {before + 2}: .*quoting=False"):
        load_all(CsvDataset(path), 2)
    assert [row["note"] for row in load_all(CsvDataset(path, quoting=False), 2)] == notes


def test_quoting_true_accepts_a_cell_that_looks_like_rows(saved, load_all):
    path = saved('id\tnote\n1\t"a\n2\tb"\n')
    assert load_all(CsvDataset(path, quoting=True)) == [{"id": "1", "note": "a\n2\tb"}]


def test_without_quoting_quotes_are_written_bare_and_a_delimiter_is_refused(tmp_path):
    dataset = CsvDataset(tmp_path / "a.tsv", quoting=False)
    write(dataset, [{"a": '"x"', "b": "y"}])
    with pytest.raises(DatasetError, match="needs quoting=True"):
        write(dataset, [{"a": "x\ty", "b": ""}])
    assert (tmp_path / "a.tsv").read_text() == 'a\tb\n"x"\ty\n'


def test_formulas_are_written_as_text_and_numbers_as_they_are(tmp_path, load_all):
    formulas = ["=1+1", "+1+1", "-A1", "@SUM(1,1)", "\t=1", " =1", "'=1", Path("=x")]
    plain = [-5, -0.5, "-5", "+1.5e-3", "-", "'quoted'", "'-5", "a=b"]
    path = tmp_path / "a.csv"
    write(CsvDataset(path), [{"=name": cell} for cell in formulas + plain])
    with path.open(newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=name", *(f"'{cell}" for cell in formulas), *map(str, plain)]
    assert load_all(CsvDataset(path)) == [{"=name": str(cell)} for cell in formulas + plain]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    rows=st.lists(
        st.lists(st.text("'=-5 #\t\n\"", max_size=4), min_size=2, max_size=2), max_size=4
    ),
    names=st.sampled_from([["a b"], ["# a", "-b"], ["a", "b"]]),
    name=st.sampled_from(["a.csv", "a.tsv"]),
)
def test_text_that_looks_like_syntax_reads_back(tmp_path_factory, load_all, rows, names, name):
    path = tmp_path_factory.mktemp("out") / name
    records = [dict(zip(names, row, strict=False)) for row in [["x", "y"], *rows]]
    write(CsvDataset(path), records)
    assert load_all(CsvDataset(path, header=True)) == records


@pytest.mark.parametrize("top", ["", "a,b\n" + "1,2\n" * 100], ids=["first", "later"])
@pytest.mark.parametrize(
    "row", ["," * 3_000_000, ('"\n"' + "," * 1000) * 3000], ids=["line", "lines"]
)
def test_a_row_of_too_many_cells_is_refused(top, row, saved, load_all, monkeypatch):
    for module in csv_rows, blocks:
        monkeypatch.setattr(module, "MOST_DELIMITERS", 1 << 20)
    with pytest.raises(DatasetError, match="more than the limit of 1,048,576 delimiters"):
        load_all(CsvDataset(saved(top + row)), 2)


def test_the_limit_of_cells_is_for_one_row(saved, load_all, monkeypatch):
    monkeypatch.setattr(csv_rows, "MOST_DELIMITERS", 100)
    path = saved("a,b\n" + f'"{"x" * 500}",1\n' * 6000)
    assert len(load_all(CsvDataset(path), 2)) == 6000


@pytest.mark.parametrize("ending", PACKINGS)
def test_every_packing_is_appended_to_and_read(ending, tmp_path, load_all):
    path = tmp_path / f"a.tsv{ending}"
    write(CsvDataset(path), FLOWS[:1])
    write(CsvDataset(path), FLOWS[1:])
    assert load_all(CsvDataset(path), 2, 1, reopen=True) == FLOWS
    with packing(str(path)).open(path) as file:
        assert file.read().decode() == TABLE.replace(",", "\t")


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_damaged_or_misnamed_packed_file_is_named_as_such(ending, saved, load_all):
    packed = pack(f"a{ending}", TABLE.encode())
    flipped = bytearray(packed)
    flipped[len(packed) // 2] ^= 0xFF
    for content, name, cause in [
        (packed + flipped + packed, f"a{ending}", "not a valid"),
        (packed[:-5], f"a{ending}", "file is truncated"),
        (b"plain text, not packed at all", f"a{ending}", "not a valid"),
        (packed, "a.txt", f"a name that ends in {ending}"),
    ]:
        with pytest.raises(DatasetError, match=cause):
            load_all(TextDataset(saved(content, name)))


def test_a_zip_archive_is_not_blamed_on_its_encoding(saved, load_all):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("sheet.xml", TABLE)
    with pytest.raises(DatasetError, match="a zip archive or a spreadsheet"):
        load_all(CsvDataset(saved(data.getvalue())))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize(("kind", "record"), [(TextDataset, "1234"), (JsonlDataset, 1234)])
def test_text_full_of_nuls_is_refused_with_its_encoding(encoding, kind, record, saved, load_all):
    path = saved("1234\n".encode(encoding))
    with pytest.raises(DatasetError, match=f"pass encoding='{encoding}'"):
        load_all(kind(path))
    assert load_all(kind(path, encoding=encoding)) == [record]
