import gzip
import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from granules import DatasetError
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.files import FilesDataset
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.plain import TextDataset

FROM_NOW = {"follow": True, "start": "end"}


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def taken(readers):
    return [record for reader in readers for record in reader.take()]


@pytest.mark.parametrize("instances", [1, 3])
def test_logs_give_only_what_is_written_after_submit(saved, tails, instances):
    logs = [saved(f"old {n}\n" * 2000, f"logs/{name}.log") for n, name in enumerate("abcd")]
    append(logs[0], "half ")
    saved(gzip.compress(b"packed\n"), "logs/e.gz")
    readers = tails(TextDataset(logs[0].parent, **FROM_NOW), instances)
    for n, log in enumerate(logs):
        append(log, f"new {n}\n")
    saved("whole\n", "logs/f.log")
    assert sorted(taken(readers)) == ["half new 0", "new 1", "new 2", "new 3", "whole"]


def test_an_old_last_line_with_no_end_is_not_new(saved, tails, local):
    os.utime(path := saved("a\nb"), (0, 0))
    readers = tails(TextDataset(path, **FROM_NOW))
    append(path, "\nc\n")
    assert taken(readers) == ["c"]


def test_csv_keeps_its_header_and_a_row_that_is_half_written(saved, tails):
    readers = tails(CsvDataset(path := saved('n;s\n1;a\n2;"b\n'), **FROM_NOW))
    append(path, 'c"\n3;d\n')
    assert taken(readers) == [{"n": "2", "s": "b\nc"}, {"n": "3", "s": "d"}]


def test_a_folder_gives_only_later_files(saved, tails):
    folder = saved("x", "in/old").parent
    readers = tails(FilesDataset(folder, settle=0, **FROM_NOW), 3)
    new = saved("y", "in/new")
    assert taken(readers) == [new]


def test_an_array_gives_only_later_rows(tmp_path, tails):
    with closing(NpyDataset(path := tmp_path / "a.npy").sink(0, 1)) as sink:
        sink.write(np.arange(3))
        sink.flush()
        readers = tails(NpyDataset(path, **FROM_NOW), 2)
        sink.write(np.arange(3, 5))
    assert taken(readers) == [3, 4]


@pytest.mark.parametrize("cursor", [None, "n"])
def test_a_table_gives_only_later_rows(tmp_path, tails, cursor):
    with closing(sqlite3.connect(path := tmp_path / "a.db", isolation_level=None)) as db:
        db.executescript("CREATE TABLE t (n, s); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (2, 'c')")
        readers = tails(SqliteDataset(path, table="t", cursor=cursor, **FROM_NOW), 2)
        db.execute("INSERT INTO t VALUES (2, 'd'), (3, 'e')")
    assert sorted(row["s"] for row in taken(readers)) == ["d", "e"]


def test_starting_at_the_end_needs_follow():
    with pytest.raises(DatasetError, match="needs follow=True"):
        TextDataset("a", start="end")
