from contextlib import closing

import pytest

from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.parquet.dataset import ParquetDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset

KINDS = {
    "csv": lambda path: CsvDataset(f"{path}.csv"),
    "sqlite": lambda path: SqliteDataset(f"{path}.db", table="t"),
    "parquet": lambda path: ParquetDataset(f"{path}.parquet"),
}


def write(replacement, index, value):
    replacement.start()
    with closing(replacement.sink(index, f"writer {value}")) as sink:
        sink.write([{"n": value}])


@pytest.mark.parametrize("form", ["out-{}", "{}/out"])
@pytest.mark.parametrize(
    ("kind", "draft"), [*((kind, "replacement") for kind in KINDS), ("parquet", "creation")]
)
def test_the_drafts_of_removed_instances_are_installed_with_the_rest(
    kind, draft, form, tmp_path, load_all
):
    if kind == "parquet":
        pytest.importorskip("pyarrow")
    dataset = KINDS[kind](tmp_path / form.format("{index}"))
    for size, index, value in (2, 1, "a"), (5, 4, "b"), (3, 1, "c"), (1, 0, "d"):
        write(last := getattr(dataset, draft)("job", size), index, value)
    last.commit()
    files = {index: KINDS[kind](tmp_path / form.format(index)) for index in (0, 1, 4)}
    found = {index: [row["n"] for row in load_all(file)] for index, file in files.items()}
    assert found == {0: ["d"], 1: ["a", "c"], 4: ["b"]}
    assert list(tmp_path.rglob(".granules-draft-*")) == []
