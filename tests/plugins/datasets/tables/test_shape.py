"""`batch=`, `types=`, `columns=` and `source=`, as a task sees them."""

import gzip
import json
import sqlite3
import sys
from contextlib import closing
from datetime import date, datetime

import pytest

from granules import Checkpoint, DatasetError, Runtime, dataset
from granules.testing import DatasetSuite, Sample
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset

TYPES = {"n": int, "on": date}


@pytest.fixture(params=["list", "arrow"])
def rows(request, load_all):
    def load(kind, *paths, **options):
        batch = load_all(kind(*paths, batch=request.param, **options), 2)
        return batch if request.param == "list" else batch.to_pylist()

    return load


def database(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA synchronous = OFF; {script}")
    return path


def grow(kind, path, numbers):
    """Adds rows to a file of any kind, and returns them as they should be read."""
    if kind == "sqlite":
        values = ", ".join(f"({n}, '2024-03-14', 'é')" for n in numbers)
        database(path, f"CREATE TABLE IF NOT EXISTS t (n, 'on', s); INSERT INTO t VALUES {values}")
    else:
        line = '{},2024-03-14,"é"' if kind == "csv" else '{{"n": {}, "on": "2024-03-14", "s": "é"}}'
        header = "n,on,s\n" * (kind == "csv" and not path.exists())
        with path.open("a", encoding="utf-8") as file:
            file.write(header + "".join(line.format(n) + "\n" for n in numbers))
    return [{"n": n, "on": date(2024, 3, 14), "s": "é", "file": str(path)} for n in numbers]


def options_for(kind):
    table = {"table": "t"} if kind == "sqlite" else {}
    return {"batch": "arrow", "types": TYPES, "source": "file", **table}


class TestTables(DatasetSuite):
    @pytest.fixture(params=["csv", "jsonl", "sqlite", "csv followed", "jsonl followed"])
    def sample(self, request, tmp_path):
        (kind, *follow), path = request.param.split(), tmp_path / "data"
        build = {"csv": CsvDataset, "jsonl": JsonlDataset, "sqlite": SqliteDataset}[kind]
        return Sample(
            lambda: build(path, follow=bool(follow), **options_for(kind)),
            grow(kind, path, range(12)),
            (lambda: grow(kind, path, range(3))) if follow else None,
        )


@pytest.mark.parametrize("kind", ["csv", "jsonl", "sqlite"])
def test_followed_tables_come_once_across_a_checkpoint(kind, tmp_path):
    def take(ctx):
        for row in ctx.read("in").select(["n", "on", "s", "file"]).to_pylist():
            ctx.report(row)

    path, found, expected = tmp_path / "data", [], []
    for numbers in range(5), range(5, 9):
        expected += grow(kind, path, numbers)
        with Runtime(nodes=1, transport="inproc") as rt:
            data = {"in": dataset(kind, path, follow=True, **options_for(kind))}
            saved = Checkpoint(tmp_path / "saved", every=0.05)
            job = rt.submit(take, instances=2, datasets=data, checkpoint=saved)
            for row in job:
                found.append(row)
                if len(found) == len(expected):
                    break
            job.suspend()
    assert sorted(found, key=lambda row: row["n"]) == expected


def test_a_file_that_appears_later_gives_tables(tmp_path):
    data = JsonlDataset(path := tmp_path / "a", follow=True, batch="arrow", types={"n": int})
    with closing(data.open(data.partitions(1)[0], None, lambda: None)) as reader:
        assert reader.read(None).records.column_names == ["n"]
        grow("jsonl", path, [7])
        assert reader.read(None).records.to_pylist() == [{"n": 7, "on": "2024-03-14", "s": "é"}]


@pytest.mark.parametrize(("text", "names"), [("", ["f"]), ("a,b\n", ["a", "b", "f"])])
def test_an_empty_input_is_an_empty_table(saved, load_all, text, names):
    table = load_all(CsvDataset(saved(text), batch="arrow", source="f"), 3)
    assert (len(table), table.column_names) == (0, names)


@pytest.mark.parametrize(
    "text",
    [
        "at,x\n2024-03-01 09:30,1234.5\n2024-03-14 00:00,NA\n",
        "Prices\n\nAt;X\n01.03.2024 09:30;1.234,5\n14.03.2024;\n",
        'at,x\n3/1/2024 9:30 AM,"1,234.5"\n3/14/2024,\n,\n',
        "x\tmore\tat\n1234,5\t\t01/03/2024 09:30\n#N/A\t\t14/03/2024\n",
    ],
)
def test_the_top_of_a_file_settles_how_it_spells_numbers_and_dates(saved, rows, text):
    types = {"at": datetime, "x": float}
    assert rows(CsvDataset, saved(text), types=types, columns=list(types)) == [
        {"at": datetime(2024, 3, 1, 9, 30), "x": 1234.5},
        {"at": datetime(2024, 3, 14), "x": None},
    ]


def test_an_ambiguous_date_is_never_skipped_and_an_option_settles_it(saved, rows):
    path, options = saved("n,on\n1,01/02/2024\n"), {"types": TYPES, "on_malformed": "skip"}
    with pytest.raises(DatasetError, match=r"line 2: '01/02/2024' in column 'on'.*date_format="):
        rows(CsvDataset, path, **options)
    assert rows(CsvDataset, path, date_format="%d/%m/%Y", **options)[0]["on"] == date(2024, 2, 1)


@pytest.mark.parametrize(
    ("kind", "text", "options", "message"),
    [
        (CsvDataset, "n,s\n1,a\nx,b\n", {"types": {"n": int}}, "line 3: 'x' in column 'n' is not"),
        (CsvDataset, "n,s\n1,a\n", {"types": {"m": int}}, "no column 'm'.*there are 'n', 's'"),
        (CsvDataset, "n,s,t\n1,a,b\n", {"columns": ["n", "z"]}, "no column 'z'"),
        (CsvDataset, "n,s\n1,a\n", {"source": "s"}, "named 's' already"),
        (JsonlDataset, '{"n": 1}\n', {"types": {"m": int}}, "no column 'm'"),
        (JsonlDataset, '{"n": 1}\n', {"source": "n"}, "line 1: a column is named 'n' already"),
        (JsonlDataset, '{"n": 1}\n5\n', {"source": "f"}, "line 2: the value is not a JSON object"),
    ],
)
def test_what_does_not_fit_the_options_is_named(saved, rows, kind, text, options, message):
    with pytest.raises(DatasetError, match=rf"data\.txt.*{message}"):
        rows(kind, saved(text), **options)


def test_files_of_one_table_need_the_same_columns_in_any_order(saved, load_all):
    files = [saved("a,b\n1,2\n", "1.csv"), saved("b,a\n4,3\n", "2.csv")]
    both = {"a": ["1", "3"], "b": ["2", "4"]}
    assert load_all(CsvDataset(files, batch="arrow")).to_pydict() == both
    files.append(saved("a,c\n5,6\n", "3.csv"))
    with pytest.raises(DatasetError, match=r"3.csv: the file has 'c' and lacks 'b', unlike.*1.csv"):
        CsvDataset(files, batch="arrow").partitions(1)
    assert len(load_all(CsvDataset(files, batch="arrow", columns=["a"]))) == 3


@pytest.mark.parametrize("instances", [1, 4])
@pytest.mark.parametrize(
    ("late", "message", "types"),
    [({"n": 0.5}, "types={'n': float}", {"n": float}), ({"m": 1}, "no key 'm'", {"m": int})],
)
def test_json_columns_go_by_the_first_records(saved, load_all, instances, late, message, types):
    path = saved('{"n": 1}\n' * 1200 + json.dumps(late))
    with pytest.raises(DatasetError, match=f"line 1201: .*{message}"):
        load_all(JsonlDataset(path, batch="arrow", on_malformed="skip"), instances)
    last = load_all(JsonlDataset(path, batch="arrow", types=types), instances).to_pylist()[-1]
    assert late.items() <= last.items()


def test_sqlite_columns_go_by_their_values_and_then_their_declarations(tmp_path, load_all):
    script = (
        "CREATE TABLE t (n, price NUMERIC, unset REAL, data, late); "
        "WITH r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r WHERE n < 1200) "
        "INSERT INTO t SELECT n, iif(n < 1200, 2, 2.5), NULL, x'00', iif(n > 1100, 7, NULL) FROM r"
    )
    path = database(tmp_path / "a.db", script)
    table = load_all(SqliteDataset(path, table="t", batch="arrow"), 3)
    assert list(map(str, table.schema.types)) == ["int64", "double", "double", "binary", "int64"]
    assert table.to_pylist() == load_all(SqliteDataset(path, table="t"))


def test_a_value_that_does_not_fit_names_its_row_in_sqlite(tmp_path, rows):
    script = "CREATE TABLE t (id, x); INSERT INTO t VALUES (1, 2), (2, '3'), (3, 'many')"
    path = database(tmp_path / "a.db", script)
    with pytest.raises(DatasetError, match="table 't', where 'id' is 3: 'many' in column 'x'"):
        rows(SqliteDataset, path, table="t", types={"x": int})
    texts = rows(SqliteDataset, path, query="SELECT x FROM t", types={"x": str})
    assert texts == [{"x": "2"}, {"x": "3"}, {"x": "many"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_tables_come_from_packed_files_and_other_encodings(saved, rows, encoding, name):
    data = ("n,s\n" + '1,"é\né"\n' * 3).encode(encoding)
    path = saved(gzip.compress(data) if name.endswith("gz") else data, name)
    assert (
        rows(CsvDataset, path, encoding=encoding, types={"N": int}) == [{"N": 1, "s": "é\né"}] * 3
    )


def test_a_followed_row_comes_when_its_quote_closes(saved):
    data = CsvDataset(path := saved('n,s\n1,a\n2,"b\n'), follow=True, batch="arrow")
    with closing(data.open(data.partitions(1)[0], None, lambda: None)) as reader:
        assert reader.read(9).records["s"].to_pylist() == ["a"]
        with path.open("a") as file:
            file.write('c"\n')
        assert reader.read(9).records["s"].to_pylist() == ["b\nc"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DatasetError, match=r'pip install "granules\[arrow\]"'):
        CsvDataset("a.csv", batch="arrow")
