from contextlib import closing

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules_plugins.datasets.csv import cuts
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.csv.rows import Dialect, Rows
from granules_plugins.datasets.lines.blocks import TextFile

CELLS = ["a", "", '5" x', 'b""', '""', '"\n"', '",\n,"', '"""\n"""', '"a\r\n""\nb"', '"\nc,d\n"']


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=3), max_size=8), st.booleans())
def test_every_line_leads_to_the_row_that_a_parse_finds(tmp_path_factory, cells, padded):
    path = tmp_path_factory.getbasetemp() / "cuts.csv"
    path.write_bytes("".join(("," + " " * padded).join(row) + "\n" for row in cells).encode())
    file, dialect = TextFile(str(path), "utf-8"), Dialect(",", padded)
    with closing(Rows(file, dialect, 0, None)) as rows:
        starts = [rows.place for _ in rows.reader]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuts, "NEAR", 3)
        for line in [at for at, byte in enumerate(path.read_bytes(), 1) if byte == 10]:
            assert cuts.row_start(file, dialect, 0, line) == min(s for s in starts if s >= line)


@pytest.mark.linux("a count of the bytes read")
@pytest.mark.parametrize("row", ["1,plain\n", '1,"two\nlines"\n'])
def test_splitting_reads_a_small_part_of_a_file(saved, row):
    path = saved("n,s\n" + row * 3_000_000)
    before = psutil.Process().io_counters().read_chars
    assert len(CsvDataset(path).partitions(2)) == 32
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 2
