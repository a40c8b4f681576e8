import csv
import gzip
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from granules import DatasetError, Runtime, Schedule, dataset
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.datasets.text.jsonl import JsonlDataset
from granules_plugins.datasets.text.plain import TextDataset

# Source, since the processes that get killed need it too.
KINDS = """
import pkgutil
from granules_plugins.hooks import granules_datasets

def kind(path):
    return str(path).removesuffix(".gz").rpartition(".")[2]

def options(path):
    return {"table": "t"} if kind(path) == "sqlite" else {}

def make(path):
    return pkgutil.resolve_name(granules_datasets()[kind(path)])(path, **options(path))

def record(path, n):
    row = {"n": str(n), "pad": "x" * 300}
    return {"text": f"{n} " * 50, "npy": [n] * 40}.get(kind(path), row)
"""
exec(KINDS, helpers := {})
kind, options, make, record = (helpers[name] for name in ("kind", "options", "make", "record"))

NAMES = ["a.text", "a.text.gz", "a.csv", "a.csv.gz", "a.jsonl", "a.npy", "a.sqlite"]


@pytest.fixture(params=NAMES)
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def read(load_all):
    def read(path):
        found = load_all(make(path))
        return found if isinstance(found, list) else found.tolist()

    return read


def write(dataset, *batches, writer=None):
    with closing(dataset.sink(0, 1, writer)) as sink:
        for batch in batches:
            sink.write(batch)


def records(path, *bounds):
    return [record(path, n) for n in range(*bounds)]


def test_writing_appends_and_leaves_nothing_else(path, read):
    with pytest.raises(DatasetError):
        make(path).partitions(1)
    assert os.listdir(path.parent) == []
    write(make(path), [])
    write(make(path), records(path, 3), iter(records(path, 3, 5)))
    write(make(path), records(path, 5, 9))
    assert read(path) == records(path, 9)
    assert os.listdir(path.parent) == [path.name]


def test_records_are_taken_as_they_are_and_show_at_a_flush(path, read):
    with closing(make(path).sink(0, 1)) as sink:
        sink.write(batch := records(path, 2))
        getattr(batch[0], "clear", batch.clear)()
        sink.flush()
        assert read(path) == records(path, 2)


def test_instances_on_several_nodes_share_outputs(tmp_path, read):
    paths = [tmp_path / "made" / name for name in NAMES]
    batches = {path.name: records(path, 1600) for path in paths}

    def fill(ctx):
        start = (ctx.index * 20 + ctx.round) * 20
        for name, batch in batches.items():
            ctx.write(name, batch[start : start + 20])
        ctx.write("own", [str(ctx.index)])

    datasets = {path.name: dataset(kind(path), path, **options(path)) for path in paths}
    datasets["own"] = dataset("text", tmp_path / "own-{index}.text")
    with Runtime(nodes=2) as rt:
        rt.submit(fill, instances=4, schedule=Schedule(count=20), datasets=datasets).result()
    for path in paths:
        assert sorted(read(path), key=str) == sorted(batches[path.name], key=str)
    assert [read(tmp_path / f"own-{n}.text") for n in range(4)] == [[c] * 20 for c in "0123"]


@pytest.mark.parametrize("bare", ["text", {"n": 1}, 5, None])
def test_a_bare_record_is_refused(bare, path):
    with pytest.raises(DatasetError, match="list of records"):
        write(make(path), bare)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.text", "a\nb", "line end"),
        ("a.text", 5, "must be a str"),
        ("a.text", "\ud800", "can't encode"),
        ("a.csv", {"n": 1, "other": 2}, "no column 'other'; the file has 'n', 'pad'"),
        ("a.csv", {"n": 1}, "lacks the column 'pad'"),
        ("a.csv", {"n": [1], "pad": 2}, "cannot hold a list"),
        ("a.csv", ["1", "2"], "must be a dict"),
        ("a.jsonl", {"n": np.float32("nan")}, "no NaN"),
        ("a.jsonl", [{1: 2}], "keys are strings"),
        ("a.jsonl", {1}, "no set"),
        ("a.npy", [1, 2], "one shape"),
        ("a.npy", [0.5] * 40, "cannot hold"),
        ("a.npy", ["x"] * 40, "all numbers or all strings"),
        ("a.sqlite", {"other": 1}, "no column 'other'; it has 'n', 'pad'"),
        ("a.sqlite", {"n": float("nan")}, "NaN"),
        ("a.sqlite", {"n": 1 << 63}, "64 bits"),
        ("a.sqlite", {"n": np.zeros(2)}, "no ndarray"),
    ],
)
def test_a_bad_record_refuses_its_call_and_no_other(name, bad, message, tmp_path, read):
    path = tmp_path / name
    for sink in make(path).rehearsal(0, 1), make(path).sink(0, 1):
        with closing(sink):
            sink.write(records(path, 2))
            with pytest.raises(DatasetError, match=message):
                sink.write([record(path, 7), bad])
            sink.write(records(path, 2, 4))
    assert read(path) == records(path, 4)


@pytest.mark.parametrize("name", ["a.jsonl", "a.sqlite", "a.csv"])
def test_numpy_scalars_are_written_as_plain_values(name, tmp_path, read):
    write(make(tmp_path / name), [{"i": np.int64(3), "f": np.float32(0.5), "s": np.str_("x")}])
    expected = {"i": "3", "f": "0.5"} if name == "a.csv" else {"i": 3, "f": 0.5}
    assert read(tmp_path / name) == [{**expected, "s": "x"}]


CELLS = st.text(' ,;\t|"\r\nxé\ufeff', max_size=4)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[CELLS] * n), min_size=1)))
def test_any_cells_read_back_equal(tmp_path, load_all, rows):
    (path := tmp_path / "a.csv").unlink(missing_ok=True)
    rows = [dict(zip(["a", "b;", "c"], row, strict=False)) for row in rows]
    write(CsvDataset(path), rows[:1])
    write(CsvDataset(path), rows[1:])
    assert load_all(CsvDataset(path)) == rows
    with path.open(newline="", encoding="utf-8") as file:
        cells = [[cell.lstrip("'") for cell in row.values()] for row in csv.DictReader(file)]
    assert cells == [[cell.lstrip("'") for cell in row.values()] for row in rows]


def test_a_csv_that_is_there_keeps_its_layout(saved):
    path = saved("b;a\n1;2")
    write(CsvDataset(path), [{"a": 4, "b": None}])
    assert path.read_text() == "b;a\n1;2\n;4\n"


def test_a_last_line_without_its_end_is_ended_first(saved, load_all):
    for path in saved("1", "a"), saved(gzip.compress(b"1"), "a.gz"):
        write(JsonlDataset(path), [2])
        assert load_all(JsonlDataset(path)) == [1, 2]


def test_a_byte_order_mark_in_the_first_line_reads_back(tmp_path, load_all):
    write(TextDataset(tmp_path / "a"), ["\ufeffx", ""])
    assert load_all(TextDataset(tmp_path / "a")) == ["\ufeffx", ""]


@pytest.mark.parametrize("name", ["a.npy", "a.sqlite", "a.text.gz"])
def test_a_file_of_another_kind_is_left_as_it_is(name, saved):
    path = saved("precious " * 100, name)
    with pytest.raises(DatasetError, match="not a"):
        write(make(path), records(path, 1))
    assert path.read_text() == "precious " * 100


@pytest.mark.parametrize("dtype", ["f4", ">i2", "U3", "M8[s]", [("é", "i4"), ("b", "f8", 2)]])
def test_an_array_saved_by_numpy_grows(dtype, tmp_path):
    rows = np.arange(2000).reshape(1000, 2).astype(dtype)
    np.save(old := tmp_path / "old.npy", rows[:1])
    write(NpyDataset(old), rows[1:])
    write(NpyDataset(new := tmp_path / "new.npy"), rows[:1], rows[1:])
    assert np.array_equal(np.load(old), rows)
    assert np.array_equal(np.load(new), rows)


def test_a_table_keeps_its_defaults_and_constraints(tmp_path, read):
    with closing(sqlite3.connect(path := tmp_path / "a.sqlite")) as db:
        db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, N UNIQUE, s DEFAULT 'x')")
        with closing(SqliteDataset(path, table="t").sink(0, 1)) as sink:
            sink.write([{"n": 1}, {"n": 1}])
            with pytest.raises(DatasetError, match=r"UNIQUE.*none of these 2 row"):
                sink.flush()
            sink.write([{"n": 2}])
        assert db.execute("SELECT name FROM sqlite_master WHERE sql NOTNULL").fetchall() == [("t",)]
    assert read(path) == [{"id": 1, "N": 2, "s": "x"}]


@pytest.mark.parametrize("lock", ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM t"])
def test_a_flush_waits_for_a_lock(lock, tmp_path, read):
    write(make(path := tmp_path / "a.sqlite"), records(path, 1))
    with closing(sqlite3.connect(path, check_same_thread=False)) as db:
        db.executescript(lock)
        timer = threading.Timer(0.1, db.commit)
        timer.start()
        write(make(path), records(path, 1, 2))
        timer.join()
    assert read(path) == records(path, 2)


def test_each_writer_has_its_own_count(path):
    write(make(path), records(path, 3), writer="a")
    write(make(path), records(path, 2), writer="b")
    write(make(path), records(path, 1))
    write(make(path), records(path, 4), writer="a")
    for writer, done in ("a", 7), ("b", 2), ("c", 0), (None, 0):
        with closing(make(path).sink(0, 1, writer)) as sink:
            assert sink.done == done


def test_two_live_sinks_of_one_writer_are_refused(path, read):
    stale = make(path).sink(0, 1, "a")
    write(make(path), records(path, 1), writer="a")
    stale.write(records(path, 1))
    with pytest.raises(DatasetError, match="another process is writing as 'a'"):
        stale.close()
    assert read(path) == records(path, 1)


def test_a_row_needs_its_parent_by_the_end_of_the_round(tmp_path, read):
    with closing(sqlite3.connect(path := tmp_path / "a.sqlite")) as db:
        db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, parent REFERENCES t)")
    family = [{"id": 1, "parent": 2}, {"id": 2, "parent": None}]
    with closing(make(path).sink(0, 1)) as sink:
        sink.write([{"parent": 9}])
        with pytest.raises(DatasetError, match=r"FOREIGN KEY.*none of these 1 row"):
            sink.flush()
        sink.write(family)
    assert read(path) == family


def test_a_rehearsal_makes_no_file(path):
    with closing(make(path).rehearsal(0, 1)) as rehearsal:
        for _ in range(2):
            rehearsal.write(records(path, 2))
            rehearsal.flush()
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.sqlite"])
def test_a_rehearsal_is_bound_by_the_old_columns_unless_it_replaces_them(name, tmp_path):
    write(make(path := tmp_path / name), records(path, 1))
    other = [[1]] if name == "a.npy" else [{"other": 1}]
    with closing(make(path).rehearsal(0, 1)) as rehearsal, pytest.raises(DatasetError):
        rehearsal.write(other)
    (replacement := make(path).replacement("job", 1)).start()
    with closing(replacement.rehearsal(0)) as rehearsal:
        rehearsal.write(other)
        rehearsal.flush()
        with pytest.raises(DatasetError):
            rehearsal.write(records(path, 1))


@pytest.mark.parametrize("bad", [{"n": 1}, {"n": 2}, {"n": None}, {"n": -1}, {"n": 13}])
def test_a_rehearsal_breaks_the_constraints_that_the_sink_does(bad, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.sqlite")) as db:
        db.executescript("""
            CREATE TABLE t (n NOT NULL CHECK (n > 0)); CREATE UNIQUE INDEX once ON t (n);
            CREATE TRIGGER lucky BEFORE INSERT ON t WHEN new.n = 13
                BEGIN SELECT raise(ROLLBACK, 'unlucky'); END;
            INSERT INTO t VALUES (1)""")
    errors = []
    for sink in make(path).rehearsal(0, 1), make(path).sink(0, 1):
        with closing(sink):
            sink.write([{"n": 2}])
            sink.flush()
            sink.write([{"n": 3}, bad])
            with pytest.raises(DatasetError) as caught:
                sink.flush()
            errors.append(str(caught.value))
            sink.write([{"n": 3}])
    assert errors[0] == errors[1]


FILLER = """
import resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
sink = make(sys.argv[1]).sink(0, 1, "w")
for n in range(1000):
    sink.write([record(sys.argv[1], n)])
    sink.flush()
"""


@pytest.mark.parametrize("name", ["a.csv", "a.text.gz", "a.npy"])
@pytest.mark.posix("a limit on a file's size")
def test_a_full_disk_leaves_whole_records_and_loses_none(name, tmp_path, read):
    path = tmp_path / name
    filler = subprocess.run([sys.executable, "-c", KINDS + FILLER, path], capture_output=True)
    assert b"file too large" in filler.stderr
    whole = read(path)
    with closing(make(path).sink(0, 1, "w")) as sink:
        assert whole == records(path, sink.done - 1)
        assert read(path) == records(path, sink.done)


VICTIM = """
import os, sys
path, tear = sys.argv[1], int(sys.argv[2])
sink = make(path).sink(0, 1, "w")
if tear:
    write, calls = os.write, []
    def torn(descriptor, data):
        calls.append(data)
        if len(calls) < 3:
            return write(descriptor, data)
        write(descriptor, data[: len(data) * (tear - 1) // 2])
        os.kill(os.getpid(), 9)
    os.write = torn
for start in range(sink.done, 10**6, 5):
    sink.write([record(path, n) for n in range(start, start + 5)])
    sink.flush()
    print(flush=True)
"""


def victim(path, tear):
    command = [sys.executable, "-c", KINDS + VICTIM, path, str(tear)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_kills_at_random_moments_leave_each_record_once(path, read):
    rng = random.Random(path.name)
    for _ in range(3):
        with victim(path, 0) as process:
            assert process.stdout.readline()
            time.sleep(rng.random() * 0.02)
            process.kill()
    with closing(make(path).sink(0, 1, "w")) as sink:
        assert sink.done >= 15
        assert read(path) == records(path, sink.done)


@pytest.mark.parametrize("name", ["a.text", "a.csv.gz", "a.npy"])
def test_a_torn_append_is_finished_by_whoever_writes_next(name, tmp_path, read):
    path = tmp_path / name
    for tear in 1, 3, 2:  # before, after and in the middle of the bytes
        with victim(path, tear) as process:
            assert abs(process.wait()) == 9
    write(make(path), records(path, 1))
    with closing(make(path).sink(0, 1, "w")) as sink:
        assert read(path) == records(path, sink.done) + records(path, 1)
