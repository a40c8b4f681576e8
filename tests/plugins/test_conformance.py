import csv
import gzip

import numpy as np
import pytest

from granules.testing import DatasetSuite, Sample
from granules_plugins.datasets.csv import CsvDataset
from granules_plugins.datasets.npy import NpyDataset
from granules_plugins.datasets.text import TextDataset


class TestText(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        lines = [f"línea {n} " * (n % 5) for n in range(45)]
        (tmp_path / "a.txt").write_bytes("\n".join(lines[:18]).encode())
        (tmp_path / "b.txt").write_bytes(b"")
        (tmp_path / "c.txt").write_bytes("\r\n".join([*lines[18:35], ""]).encode())
        (tmp_path / "d.txt.gz").write_bytes(gzip.compress("\n".join(lines[35:]).encode()))
        return Sample(lambda: TextDataset(tmp_path), lines)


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
        return Sample(lambda: CsvDataset(tmp_path), rows)


class TestNpy(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        rows = np.arange(120.0).reshape(40, 3)
        np.save(tmp_path / "a.npy", rows[:25])
        np.save(tmp_path / "b.npy", np.asfortranarray(rows[25:]))
        return Sample(lambda: NpyDataset(tmp_path), rows)
