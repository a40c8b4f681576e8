import datetime as dt
import re
import sys
from contextlib import closing
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from granules import DatasetError
from granules.testing import DatasetSuite, Sample
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.parquet.dataset import ParquetDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset

ROWS = [{"id": n, "note": ["a", None, "ünï", ""][n % 4], "x": n / 4} for n in range(40)]


def save(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.Table.from_pylist(table) if type(table) is list else pa.table(table), path, **options
    )
    return path


class TestParquet(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        save(tmp_path / "in/a.parquet", ROWS[:25], row_group_size=7)
        save(tmp_path / "in/b.parquet", ROWS[25:])
        return Sample(
            lambda: ParquetDataset(tmp_path / "in", batch=self.batch),
            ROWS,
            blank=lambda: ParquetDataset(tmp_path / self.output, batch=self.batch),
            rewrite=lambda: save(tmp_path / "in/a.parquet", ROWS[:2]),
        )

    batch, output = "list", "out.parquet"


class TestParquetTablesInFolder(TestParquet):
    batch, output = "arrow", "out"


@pytest.fixture(params=["list", "arrow"])
def rows(request, load_all):
    def rows(*paths, **options):
        dataset = ParquetDataset(*paths, batch=request.param, **options)
        found = load_all(dataset, 2, limit=3, reopen=True)
        return found if request.param == "list" else found.to_pylist()

    return rows


def test_every_type_gives_the_values_that_pyarrow_gives(tmp_path, rows):
    values = [
        -1,
        1.5,
        "a\0b",
        "é",
        b"x",
        True,
        Decimal("1.50"),
        dt.date(2024, 2, 29),
        dt.datetime(2024, 1, 1, 1, 1, 1, 1),
        dt.datetime(2024, 1, 1, tzinfo=dt.UTC),
        dt.timedelta(1),
        [1, None],
        {"a": {"b": 1}},
        None,
    ]
    columns = {f"c.{n}": [value, None, value, value] for n, value in enumerate(values)}
    columns["kind"] = pa.array(["a", None, "b", "a"]).dictionary_encode()
    columns["small"] = np.array([1, 2, 3, 255], np.uint8)
    path = save(tmp_path / "a.parquet", columns)
    assert rows(path) == pq.read_table(path).to_pylist()


def test_a_file_is_split_by_row_group(tmp_path):
    path = save(tmp_path / "a.parquet", ROWS, row_group_size=16)
    assert [part.weight for part in ParquetDataset(path).partitions(2)] == [16, 16, 8]


@pytest.mark.parametrize("repeated", [False, True])
def test_a_huge_row_group_is_read_in_large_batches_and_little_memory(repeated, tmp_path):
    column = np.random.default_rng(1).random(4_000_000)
    if repeated:  # 100 MB in memory, and next to nothing in the file
        column = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int8), ["x" * 2000])
    options = {"row_group_size": len(column), "use_dictionary": repeated, "store_schema": False}
    path = save(tmp_path / "a.parquet", {"x": column}, **options)
    dataset, before = ParquetDataset(path, batch="arrow"), pa.total_allocated_bytes()
    (part,) = dataset.partitions(1)
    sizes, more = [], True
    with closing(dataset.open(part, None, None)) as reader:
        while more:
            table, _, more = reader.read(None)
            sizes.append(len(table))
            assert pa.total_allocated_bytes() - before < (40 if repeated else 8) << 20
    assert sum(sizes) == len(column)
    assert len(sizes) < 100


def test_columns_types_and_source(tmp_path, rows):
    path = save(tmp_path / "a.parquet", {"a": [1], "b": ["2024-01-02"], "c": [2.0], "d": [0]})
    types = {"a": float, "b": dt.date, "c": int}
    found = rows(path, columns=["c", "b", "a"], types=types, source="file")
    assert repr(found) == repr([{"c": 2, "b": dt.date(2024, 1, 2), "a": 1.0, "file": str(path)}])


def test_files_may_differ_in_order_width_and_columns_that_are_all_null(tmp_path, rows):
    save(tmp_path / "a.parquet", {"n": np.array([1], np.int8), "s": [None]})
    save(tmp_path / "b.parquet", {"s": pa.array(["x"]).dictionary_encode(), "n": [2.5]})
    (tmp_path / "_SUCCESS").touch()
    assert rows(tmp_path) == [{"n": 1, "s": None}, {"n": 2.5, "s": "x"}]


def test_the_names_of_folders_give_back_the_columns_that_they_stand_for(tmp_path, rows):
    given = [
        {"n": 1, "year": 2023, "city": "a b/c"},
        {"n": 2, "year": 2024, "city": "007"},
        {"n": 3, "year": 2025, "city": None},
    ]
    for row in given:
        one = pa.Table.from_pylist([row], pa.Table.from_pylist(given).schema)
        pq.write_to_dataset(one, tmp_path / "run=1", ["year", "city"], use_threads=False)
    assert rows(tmp_path / "run=1") == rows(tmp_path / "run=1/*/*/*.parquet") == given
    assert rows(tmp_path / "run=1", columns=["year"]) == [{"year": n} for n in (2023, 2024, 2025)]


def test_a_batch_of_no_rows_has_the_columns(tmp_path):
    path = save(tmp_path / "a.parquet", ROWS)
    assert ParquetDataset(path, batch="arrow").join([]).schema == pq.read_schema(path)


def test_a_cell_that_does_not_fit_is_named_or_skipped(tmp_path, rows):
    path = save(tmp_path / "a.parquet", {"n": [*"1234", "five", "6"]}, row_group_size=4)
    with pytest.raises(DatasetError, match=r"a.parquet, row 5: 'five' in column 'n' .*types="):
        rows(path, types={"n": int})
    assert [row["n"] for row in rows(path, types={"n": int}, on_malformed="skip")] == [
        1,
        2,
        3,
        4,
        6,
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"m": [1]},
            r"b.parquet: the file has 'm' and lacks 'n', unlike .*a.parquet; pass columns=",
        ),
        ({"n": ["x"]}, r"b.parquet: column 'n' holds string, but int64 in .*a.parquet.*types="),
    ],
)
def test_files_whose_columns_differ_are_named(other, message, tmp_path, rows):
    save(tmp_path / "a.parquet", {"n": [1]})
    save(tmp_path / "b.parquet", other)
    with pytest.raises(DatasetError, match=message):
        rows(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:200], "cut short at byte 200, .*copy it again"),
        (lambda data: data[:4], "cut short at byte 4,"),
        (lambda data: b"", "cut short at byte 0,"),
        (lambda data: b"id,note\n1,a\n", "not a Parquet file"),
        (lambda data: data[:4] + data[-50:], "the footer cannot be read"),
        (lambda data: data[:4] + b"\xff" * 50 + data[54:], "row group 1 cannot be read"),
    ],
)
def test_a_damaged_file_gives_one_line(spoil, message, tmp_path, rows):
    path = save(tmp_path / "a.parquet", ROWS)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(DatasetError, match=f"^{re.escape(str(path))}: .*{message}") as caught:
        rows(path)
    assert "\n" not in str(caught.value)


def test_a_missing_extra_names_its_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DatasetError, match=r'a.parquet: .*pip install "granules\[arrow\]"'):
        ParquetDataset("a.parquet")


@pytest.mark.parametrize("indexed", ["a", "b", "ac", "abc"])
def test_pandas_row_numbers_are_left_out_unless_all_files_have_them(tmp_path, load_all, indexed):
    index = {"__index_level_0__": 7}
    for name in "abc":
        save(tmp_path / f"{name}.parquet", [{"k": name} | (index if name in indexed else {})])
    expected = [{"k": name} | (index if indexed == "abc" else {}) for name in "abc"]
    assert load_all(ParquetDataset(tmp_path)) == expected


@pytest.mark.parametrize("kind", [CsvDataset, JsonlDataset])
def test_parquet_that_is_read_as_text_is_named(tmp_path, load_all, kind):
    with pytest.raises(DatasetError, match=r"a Parquet file; read it with dataset\('parquet'"):
        load_all(kind(save(tmp_path / "a.parquet", ROWS)))
