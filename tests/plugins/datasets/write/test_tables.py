import datetime as dt
import json
import subprocess
import sys
from collections import OrderedDict, defaultdict, namedtuple
from contextlib import closing
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from granules import DatasetError
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset
from granules_plugins.datasets.text.plain import TextDataset

pl = pytest.importorskip("polars")

KINDS = {
    "csv": CsvDataset,
    "jsonl": JsonlDataset,
    "sqlite": lambda path: SqliteDataset(path, table="t"),
}
quick = settings(max_examples=80, suppress_health_check=list(HealthCheck), derandomize=True)


@pytest.fixture(params=KINDS)
def make(request, tmp_path):
    return lambda name="a": KINDS[request.param](tmp_path / name)


def write(dataset, *batches):
    with closing(dataset.sink(0, 1)) as sink:
        for batch in batches:
            sink.write(batch)
    return dataset


TEXTS = st.text(" ,;\t|\"\r\n\0\x01\x1c\x85\\'=-+@#%/1.xé\u3000\uff1d", max_size=4)
MOMENTS = st.datetimes(dt.datetime(1980, 1, 1), dt.datetime(2030, 1, 1))
COLUMNS = [
    (pa.string(), TEXTS),
    (pa.large_string(), TEXTS),
    (pa.string_view(), TEXTS),
    (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint8(), st.integers(0, 255)),
    (pa.float64(), st.floats(allow_nan=False, allow_infinity=False)),
    (pa.float64(), st.sampled_from([1.0, -0.0, 1e-4, 9e-5, 1e15, 1e16, 0.1, 12345678901.5])),
    (pa.float32(), st.floats(allow_nan=False, allow_infinity=False, width=32)),
    (pa.bool_(), st.booleans()),
    (pa.date32(), st.dates()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.timestamp("s"), MOMENTS),
    (pa.timestamp("ns", "UTC"), MOMENTS),
    (pa.timestamp("ms", "+05:30"), MOMENTS),
    (pa.time64("us"), st.times()),
    (pa.null(), st.none()),
]


@st.composite
def tables(draw):
    rows = draw(st.integers(2, 6))
    columns = [
        pa.array(draw(st.lists(st.none() | values, min_size=rows, max_size=rows)), kind)
        for kind, values in draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=3))
    ]
    return pa.table(columns, names=["a", 'b"', "c"][: len(columns)]).slice(1)


@quick
@given(tables(), st.sampled_from(",\t; "))
def test_a_table_gives_the_csv_that_its_rows_give(tmp_path, table, delimiter):
    rows, found = table.to_pylist(), []
    for batches in [table], [rows], [[row] for row in rows]:
        (path := tmp_path / "a").unlink(missing_ok=True)
        write(CsvDataset(path, delimiter=delimiter), *batches)
        found.append(path.read_bytes())
    assert found[0] == found[1] == found[2]


@quick
@given(tables())
def test_a_table_gives_the_json_that_the_standard_library_gives_for_its_rows(tmp_path, table):
    expected = json.loads(json.dumps(table.to_pylist(), default=lambda value: value.isoformat()))
    for batch in table, table.to_pylist():
        (path := tmp_path / "a").unlink(missing_ok=True)
        write(JsonlDataset(path), batch)
        assert repr(list(map(json.loads, path.read_bytes().splitlines()))) == repr(expected)


@quick
@given(st.lists(st.none() | st.floats() | st.integers(), min_size=1))
def test_numbers_in_csv_are_spelled_as_python_spells_them(tmp_path, numbers):
    (path := tmp_path / "a").unlink(missing_ok=True)
    write(CsvDataset(path), [{"i": 1, "n": number} for number in numbers])
    assert path.read_text().split()[1:] == [f"1,{'' if n is None else n}" for n in numbers]


ROWS = [
    {"n": 1, "x": 1.0, "s": "=1+1", "b": True, "t": dt.datetime(2024, 1, 2, 3, 4, 5, 6)},
    {"n": 2, "x": None, "s": None, "b": False, "t": None},
    {"n": 3, "x": -2.5, "s": 'é,"\n', "b": True, "t": dt.datetime(2024, 1, 2)},
]
FORMS = {
    "table": pa.Table.from_pylist,
    "chunks": lambda rows: pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(1)),
    "batch": pa.RecordBatch.from_pylist,
    "pandas": pd.DataFrame,
    "categories": lambda rows: pd.DataFrame(rows).astype({"s": "category", "n": "Int64"}),
    "objects": lambda rows: pd.DataFrame(rows).astype(object),
    "indexed": lambda rows: pd.DataFrame(rows).set_index(["n", "x"]),
    "indexed twice": lambda rows: pd.DataFrame(rows).set_index("n", drop=False),
    "filtered": lambda rows: pd.DataFrame(rows, index=[7, 3, 5]),
    "polars": lambda rows: pl.DataFrame(rows).cast({"s": pl.Categorical}),
}
FORMS["polars"](ROWS)  # the descriptors that polars opens once are no test's leak


@pytest.mark.parametrize("form", FORMS)
def test_each_library_s_table_reads_back_as_its_rows_and_mixes_with_dicts(form, make, load_all):
    table = FORMS[form](ROWS)
    mixed = write(make("mixed"), table, ROWS, table[:0], table)
    assert repr(load_all(mixed)) == repr(load_all(write(make(), ROWS * 3)))


def test_values_that_arrow_has_no_form_for_are_written_as_they_show(make, load_all):
    months = pd.PeriodIndex(["2024-01", None], freq="M")
    frame = pd.DataFrame({"bin": pd.cut([1, 9], [0, 5]), "month": months, "mix": [1, "a"]})
    objects = pl.DataFrame({"bin": pl.Series(["x"], dtype=pl.Object), "month": [1], "mix": [2]})
    rows = [
        {"bin": "(0, 5]", "month": "2024-01", "mix": 1},
        {"bin": None, "month": None, "mix": "a"},
        {"bin": "x", "month": 1, "mix": 2},
    ]
    assert load_all(write(make("tables"), frame, objects)) == load_all(write(make(), rows))


def test_many_slices_stay_in_order(make, load_all):
    table = pa.table({"n": np.arange(40_000).astype(str)})
    rows = table.to_pylist()
    assert load_all(write(make(), table, rows[:2500])) == rows + rows[:2500]


def test_a_table_is_taken_as_it_is(make, load_all):
    numbers = np.array([1, 2])
    with closing(make().sink(0, 1)) as sink:
        sink.write(pa.table({"n": numbers}))
        sink.write(pd.DataFrame({"n": numbers}, copy=False))
        numbers[:] = 0
    assert [int(row["n"]) for row in load_all(make())] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table([[1], [2]], names=["n", "n"]), "two columns are named 'n'"),
        (pd.DataFrame([[1]]), "must be a string, not 0"),
        (pd.DataFrame({"n": [1]}, index=["x"]), "index holds values but has no name"),
        (pl.LazyFrame({"n": [1]}), r"call collect\(\)"),
    ],
)
def test_a_table_that_would_lose_something_is_refused(table, message, make):
    with pytest.raises(DatasetError, match=message):
        write(make(), table)


@pytest.mark.parametrize(
    ("kind", "bad"),
    [
        ("csv", {"other": 1}),
        ("csv", {"n": [1]}),
        ("jsonl", {"n": float("nan")}),
        ("jsonl", {"n": [float("inf")]}),
        ("jsonl", {"n": Decimal("1.5")}),
        ("sqlite", {"other": 1}),
        ("sqlite", {"n": float("nan")}),
    ],
)
def test_a_bad_row_of_a_table_is_refused_as_the_dict_is(kind, bad, tmp_path, load_all):
    errors = []
    with closing(KINDS[kind](tmp_path / "a").sink(0, 1)) as sink:
        sink.write([{"n": "1"}])
        for batch in [bad], pa.Table.from_pylist([bad]):
            with pytest.raises(DatasetError) as caught:
                sink.write(batch)
            errors.append(str(caught.value))
    assert errors[0] == errors[1]
    assert load_all(KINDS[kind](tmp_path / "a")) == [{"n": "1"}]


def test_an_empty_table_gives_a_new_output_its_columns(tmp_path):
    empty = pa.table({"a": [1], "b": [2]})[:0]
    write(CsvDataset(tmp_path / "a"), empty)
    assert (tmp_path / "a").read_text() == "a,b\n"
    assert write(KINDS["sqlite"](tmp_path / "b"), empty).exists(1)


@pytest.mark.parametrize("kind", [TextDataset, NpyDataset])
def test_a_kind_without_columns_refuses_a_table(kind, tmp_path):
    with pytest.raises(DatasetError, match="not a table"):
        write(kind(tmp_path / "a"), pd.DataFrame({"n": [1]}))


def test_json_keeps_the_values_that_a_fast_encoder_has_no_form_for(tmp_path, load_all):
    deep = json.loads("[" * 300 + "]" * 300)
    pair = namedtuple("Pair", "x y")(1, None)
    odd = [10**30, deep, pair, OrderedDict(a=1), defaultdict(list, a=[]), "null", ",\n,", None]
    dataset = write(JsonlDataset(tmp_path / "a"), odd, *[[{"v": value}] for value in odd])
    assert load_all(dataset) == json.loads(json.dumps(odd + [{"v": value} for value in odd]))
    for bad in {"a": None, "b": float("nan")}, {"a": "null", "b": [np.float64("inf")]}:
        with pytest.raises(DatasetError, match="no NaN"):
            write(dataset, [{"a": None}, bad])


IMPORTS = """
import sys
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset

def write(records):
    for dataset in CsvDataset("a"), JsonlDataset("b"), SqliteDataset("c", table="t"):
        sink = dataset.sink(0, 1)
        sink.write(records)
        sink.close()
    print(sorted({"pandas", "polars", "pyarrow"} & set(sys.modules)))

write([{"n": 1.5, "s": "x,"}, {"n": None, "s": "=1"}])
import pyarrow.csv
write(pyarrow.csv.read_csv("a"))
"""


def test_no_library_is_imported_for_those_who_do_not_use_it(tmp_path):
    ran = subprocess.run([sys.executable, "-c", IMPORTS], cwd=tmp_path, capture_output=True)
    assert ran.stdout.splitlines() == [b"[]", b"['pyarrow']"], ran.stderr
