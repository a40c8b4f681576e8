from contextlib import closing

import pyarrow as pa
import pytest

from granules_plugins.datasets.csv.dataset import CsvDataset

ROWS = [{"n": n, "name": f"w{n}"} for n in range(90)]


def joined(top, each):
    lines = [f"{row['n']},{row['name']}\r\n" for row in ROWS]
    return "".join(top + "".join(lines[at : at + each]) for at in range(0, len(lines), each))


@pytest.mark.parametrize("top", ["n,name\r\n", "\ufeffn,name\r\n", '\ufeff"n","name"\n'])
@pytest.mark.parametrize("each", [1, 3, 60])
@pytest.mark.parametrize("options", [{}, {"types": {"n": int}}, {"columns": ["n", "name"]}])
def test_a_repeated_header_is_left_out(saved, load_all, top, each, options):
    path = saved(joined(top, each))
    wanted = ROWS if "types" in options else [row | {"n": str(row["n"])} for row in ROWS]
    for instances in 1, 4:
        assert load_all(CsvDataset(path, **options), instances) == wanted
    assert load_all(CsvDataset(path, batch="arrow", **options)).to_pylist() == wanted


def test_a_followed_file_may_repeat_its_header(saved, tail):
    path = saved(joined("N,Name\n", 40))
    assert (
        tail(CsvDataset(path, follow=True, types={"n": int}, columns=["n", "name"])).take() == ROWS
    )


def test_what_only_looks_like_the_header_is_data(saved, load_all):
    assert load_all(CsvDataset(saved("word\nsome\nword\n"))) == [{"word": "some"}, {"word": "word"}]
    path = saved('a,b\n1,"x\na,b\ny"\n')
    assert load_all(CsvDataset(path)) == [{"a": "1", "b": "x\na,b\ny"}]
    path = saved("a,b\nc,d\na,b\n")
    assert len(load_all(CsvDataset(path, columns=["a", "b"], header=False))) == 3


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_a_written_record_that_equals_the_header_reads_back(tmp_path, load_all, form):
    records = [{"a": "x", "b": "y"}, {"a": "a", "b": "b"}]
    with closing(CsvDataset(tmp_path / "out.csv").sink(0, 1)) as sink:
        sink.write(form(records))
    assert load_all(CsvDataset(tmp_path / "out.csv")) == records
