import csv
import gzip
import json
import sqlite3
from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest

from granules.testing import DatasetSuite, Sample
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.files import FilesDataset
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset
from granules_plugins.datasets.text.plain import TextDataset


class TestText(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        lines = [f"línea {n} " * (n % 5) for n in range(45)]
        (tmp_path / "a.txt").write_bytes("\n".join(lines[:18]).encode())
        (tmp_path / "b.txt").write_bytes(b"")
        (tmp_path / "c.txt").write_bytes("\r\n".join([*lines[18:35], ""]).encode())
        (tmp_path / "d.txt.gz").write_bytes(gzip.compress("\n".join(lines[35:]).encode()))
        return Sample(
            lambda: TextDataset(tmp_path),
            lines,
            blank=lambda: TextDataset(tmp_path / ".out"),
            rewrite=lambda: (tmp_path / "a.txt").write_text("other"),
        )


class TestCsv(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        notes = ["plain", "a, comma", 'a "quote"', "two\nlines", "", "ünï"]
        rows = [{"id": str(n), "note": notes[n % 6]} for n in range(40)]
        for name, share in [("a.csv", rows[:25]), ("b.csv", rows[25:])]:
            with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, ["id", "note"])
                writer.writeheader()
                writer.writerows(share)
        return Sample(
            lambda: CsvDataset(tmp_path),
            rows,
            blank=lambda: CsvDataset(tmp_path / ".out"),
            rewrite=lambda: (tmp_path / "a.csv").write_text("id,note\n1,other"),
        )


class TestNpy(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        rows = np.arange(120.0).reshape(40, 3)
        np.save(tmp_path / "a.npy", rows[:25])
        np.save(tmp_path / "b.npy", np.asfortranarray(rows[25:]))
        return Sample(
            lambda: NpyDataset(tmp_path),
            rows,
            blank=lambda: NpyDataset(tmp_path / ".out"),
            rewrite=lambda: np.save(tmp_path / "a.npy", rows),
        )


class TestJsonl(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        values = [{"n": n, "list": [None, "é"] * (n % 3)} for n in range(40)]
        (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, values)))
        return Sample(
            lambda: JsonlDataset(path),
            values,
            blank=lambda: JsonlDataset(tmp_path / "out.gz"),
            rewrite=lambda: path.write_text("1"),
        )


class TestFollowedFile(DatasetSuite):
    @pytest.fixture(params=[TextDataset, CsvDataset, JsonlDataset, NpyDataset])
    def sample(self, request, tmp_path):
        kind, path, numbers = request.param, tmp_path / "log", count()

        def append(size=3):
            form = {TextDataset: str, NpyDataset: float}.get(kind, lambda n: {"n": f"a\n{n}"})
            records = [form(next(numbers)) for _ in range(size)]
            with closing(kind(path).sink(0, 1)) as sink:
                sink.write(records)
            return records

        return Sample(lambda: kind(path, follow=True), append(12), append)


class TestFiles(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        paths = [tmp_path / f"{n:02}" for n in range(20)]
        for path in paths:
            path.write_text("x")
        return Sample(
            lambda: FilesDataset(tmp_path), paths, rewrite=lambda: paths[3].write_text("")
        )


class TestSqlite(DatasetSuite):
    @pytest.fixture(params=[{"table": "t"}, {"query": "SELECT * FROM t"}], ids=["table", "query"])
    def sample(self, request, tmp_path):
        path, rows = tmp_path / "a.db", [{"n": n, "s": "é" * n} for n in range(20)]
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript("PRAGMA synchronous = OFF; CREATE TABLE t (n, s)")
            db.executemany("INSERT INTO t VALUES (:n, :s)", rows)
            yield Sample(
                lambda: SqliteDataset(path, **request.param),
                rows,
                blank=lambda: SqliteDataset(path, table="out"),
                rewrite=lambda: db.execute("UPDATE t SET s = '' WHERE n = 9"),
            )


class Scattered(DatasetSuite):
    """Followed rows and files are dealt out among instances, so partitions have no order."""

    def compare_records(self, got, wanted, when, ordered=True):
        super().compare_records(got, wanted, when, ordered and when.startswith("in "))


class TestFollowedGlob(Scattered):
    @pytest.fixture(params=[CsvDataset, NpyDataset])
    def sample(self, request, tmp_path):
        kind, numbers = request.param, count()

        def append(size=5):
            records = [{"n": str(n)} if kind is CsvDataset else n for n in islice(numbers, size)]
            for index in range(5):
                with closing(kind(tmp_path / "{index}.log").sink(index, 5)) as sink:
                    sink.write(records[index::5])
            return records

        return Sample(lambda: kind(tmp_path / "*.log", follow=True), append(20), append)


class TestFollowedFolder(Scattered):
    @pytest.fixture
    def sample(self, tmp_path):
        numbers = count()

        def append(size=3):
            paths = [tmp_path / f"{next(numbers):02}" for _ in range(size)]
            for path in paths:
                path.write_text("x")
            return paths

        return Sample(lambda: FilesDataset(tmp_path, follow=True, settle=0), append(12), append)


class TestFollowedTable(Scattered):
    @pytest.fixture(params=[None, "n"])
    def sample(self, request, tmp_path):
        path, numbers = tmp_path / "a.db", count()

        def append(size=3):
            rows = [{"n": next(numbers) // 2} for _ in range(size)]
            with closing(SqliteDataset(path, table="t").sink(0, 1)) as sink:
                sink.write(rows)
            return rows

        options = {"table": "t", "cursor": request.param, "follow": True}
        return Sample(lambda: SqliteDataset(path, **options), append(12), append)
