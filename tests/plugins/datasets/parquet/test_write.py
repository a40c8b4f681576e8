import datetime as dt
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from granules import DatasetError, GranulesError, Runtime, Schedule, TaskError, dataset
from granules_plugins.datasets.parquet import sink as sinks
from granules_plugins.datasets.parquet.dataset import ParquetDataset

with suppress(ImportError):
    import polars as pl

    pl.DataFrame({"n": [1]}).lazy().collect()  # the descriptors that polars opens once are no leak
needs_polars = pytest.mark.skipif("polars" not in sys.modules, reason="needs polars")


@pytest.fixture(params=["out.parquet", "out"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def read(load_all):
    return lambda path: load_all(ParquetDataset(path))


def write(path, *batches, writer=None, **options):
    with closing(ParquetDataset(path, **options).sink(0, 1, writer)) as sink:
        for batch in batches:
            sink.write(batch)


def numbered(*bounds):
    return [{"n": n, "s": f"é{n % 3}"} for n in range(*bounds)]


@needs_polars
def test_joined_row_groups_are_read_by_other_libraries(path, monkeypatch):
    monkeypatch.setattr(sinks, "GROUP_ROWS", 7)
    rows = [
        {
            "n": n,
            "s": None if n % 5 else "x",
            "list": [n] * (n % 3 + 1),
            "struct": {"a": n / 2},
            "day": dt.date(2024, 1, 1 + n % 28),
            "sum": Decimal(n).scaleb(-2),
        }
        for n in range(150)
    ]
    write(path, rows[:130])
    write(path, pa.Table.from_pylist(rows[130:140]), pl.DataFrame(rows[140:]), compression="zstd")
    assert pq.read_table(path, page_checksum_verification=True).to_pylist() == rows
    assert pl.read_parquet(path).to_dicts() == rows
    assert pl.scan_parquet(path).filter(pl.col("n") == 133).collect().to_dicts() == [rows[133]]


def test_tables_and_dicts_mix_and_are_taken_as_they_are(path, read):
    numbers = np.array([1, 2])
    frame = pd.DataFrame({"s": pd.Categorical(["a", None]), "n": numbers}, copy=False)
    with closing(ParquetDataset(path).sink(0, 1)) as sink:
        sink.write(pa.table({"n": numbers, "s": ["a", None]}))
        sink.write(frame)
        sink.write(frame.set_index("n"))
        numbers[:] = 0
        sink.write([{"s": "a", "n": 1}, {"n": 2, "s": None}])
    assert read(path) == [{"n": 1, "s": "a"}, {"n": 2, "s": None}] * 4


def test_many_small_writes_make_one_row_group(tmp_path, read):
    with closing(ParquetDataset(path := tmp_path / "a.parquet").sink(0, 1)) as sink:
        for row in numbered(300):
            sink.write([row])
            sink.end_round()
    assert read(path) == numbered(300)
    assert pq.read_metadata(path).num_row_groups == 1
    assert os.listdir(tmp_path) == ["a.parquet"]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    "values",
    [
        [None, 1, 2.5, 3],
        [None, "x"],
        [[], [None], [1]],
        [Decimal("1.5"), Decimal("0.125"), 7],
        [dt.datetime(2024, 1, 1), pd.Timestamp("2024-01-01 00:00:00.000000001")],
    ],
)
def test_a_column_widens_for_later_values(values, together, path, read):
    batches = [[{"v": value}] for value in values]
    for some in [batches] if together else [[batch] for batch in batches]:
        write(path, *some)
    assert [row["v"] for row in read(path)] == values


def test_durations_of_other_units_keep_their_length(path, read):
    opened = [ParquetDataset(path).sink(index, 2) for index in range(2)]
    for sink, unit in zip(opened, ["s", "ms"], strict=True):
        sink.write(pa.table({"d": pa.array([1], pa.duration(unit))}))
        sink.close()
    assert [row["d"].total_seconds() for row in read(path)] == [1, 0.001]


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (1, [{"w": 1}], "no column 'w'"),
        (1, pa.table({"v": [1], "w": [1]}), "no column 'w'"),
        (1, [{"v": "x"}], "holds int64, and cannot hold string"),
        (1, [{"v": 1 << 70}], "64 bits"),
        (2**53 + 1, [{"v": 0.5}], "holds double"),
        (1.5, [{"v": 1.5}, {"v": True}], "mixes bool and number"),
        ("x", [{"v": b"x"}], "cannot hold binary"),
        (None, [{"v": dt.date.min}, {"v": dt.datetime.max}], "mixes date and datetime"),
        (None, [{"v": [dt.datetime.max, dt.datetime.now(dt.UTC)]}], "time zone"),
        (None, [{"v": {}}], "struct"),
        (None, [{"v": object()}], "column 'v'"),
    ],
)
def test_a_bad_record_refuses_its_call_and_no_other(good, bad, message, tmp_path, read):
    with closing(ParquetDataset(path := tmp_path / "a.parquet").sink(0, 1)) as sink:
        sink.write([{"v": good}])
        with pytest.raises(DatasetError, match=f"^{re.escape(str(path))}: .*{message}"):
            sink.write(bad)
        sink.write([{"v": good}])
    assert read(path) == [{"v": good}] * 2


def test_types_settle_the_columns_of_an_output(path):
    types = {"n": float, "day": dt.date}
    write(path, [{"n": None, "day": None}], types=types)
    write(path, [{"n": "1", "day": "2024-01-02"}], pa.table({"n": [2], "day": [None]}), types=types)
    assert pq.read_table(path).to_pydict() == {
        "n": [None, 1, 2],
        "day": [None, dt.date(2024, 1, 2), None],
    }
    with pytest.raises(DatasetError, match="'x' in column 'n' is not a float"):
        write(path, pa.table({"n": ["x"], "day": [None]}), types=types)


@pytest.mark.parametrize("library", ["polars", "pandas"])
@needs_polars
@pytest.mark.posix("modes")
def test_another_program_s_file_keeps_its_rows_types_and_permissions(library, tmp_path, read):
    frame = pd.DataFrame(numbered(3)).astype({"n": "int16", "s": "category"})
    path = tmp_path / "a.parquet"
    frame.to_parquet(path) if library == "pandas" else pl.from_pandas(frame).write_parquet(path)
    path.chmod(0o640)
    write(path, numbered(3, 5))
    assert read(path) == pd.read_parquet(path).to_dict("records") == numbered(5)
    assert pq.read_schema(path).field("n").type == pa.int16()
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_file_of_another_kind_is_left_as_it_is(saved):
    path = saved("precious", "a.parquet")
    with pytest.raises(DatasetError, match="not a Parquet file"):
        write(path, numbered(1))
    assert path.read_text() == "precious"


def test_an_output_of_no_records_is_valid_and_takes_any_later(path, read):
    write(path, [])
    assert read(path) == []
    write(path, numbered(2))
    write(path, [])
    assert pq.read_table(path).to_pylist() == numbered(2)


def test_writers_with_other_columns_do_not_spoil_the_output(path, read):
    late = ParquetDataset(path).sink(0, 2)
    late.write([{"other": 1}])
    write(path, numbered(2))
    with pytest.raises(DatasetError, match=r"cannot add 1 row.*no column 'other'"):
        late.close()
    assert read(path) == numbered(2)


def test_a_folder_with_other_files_is_not_replaced(saved):
    notes = saved("precious", "out/notes.txt")
    with pytest.raises(DatasetError, match=r"holds 'notes\.txt'"):
        ParquetDataset(notes.parent).replacement("job", 1).start()


def test_a_writer_s_count_outlasts_parts_that_are_taken_away(tmp_path):
    write(path := tmp_path / "out", numbered(3), writer="w")
    (path / "part-00000001.parquet").unlink()
    with closing(ParquetDataset(path).sink(0, 1, "w")) as sink:
        assert sink.done == 3
        sink.write(numbered(1))
    assert [part.name for part in path.glob("part*")] == ["part-00000002.parquet"]


def test_a_folder_gets_rows_that_have_waited_though_no_more_come(tmp_path, monkeypatch, read):
    monkeypatch.setattr(sinks, "PART_SECONDS", 0.01)
    with closing(ParquetDataset(path := tmp_path / "out").sink(0, 1)) as sink:
        sink.write(numbered(3))
        sink.end_round()
        while not list(path.glob("part*")):
            time.sleep(0.01)
        assert read(path) == numbered(3)


VICTIM = """
import itertools, os, signal, sys
from granules_plugins.datasets.parquet.dataset import ParquetDataset
import granules_plugins.datasets.parquet.replace

def job(dataset):
    output = dataset.replacement("job", 1) if sys.argv[2] == "replace" else None
    sink = output.sink(0, "w") if output else dataset.sink(0, 1, "w")
    for n in range(sink.done, 2):
        sink.write([{"n": n}])
        sink.flush()
    sink.close()
    output and output.commit()

def dying(call, steps):
    def step(*args, **options):
        if not next(steps):
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **options)
    return step

for last in itertools.count():
    dataset = ParquetDataset(sys.argv[1].format(last))
    old = dataset.sink(0, 1)
    old.write([{"n": -1}])
    old.close()
    if sys.argv[2] == "replace":
        dataset.replacement("job", 1).start()
    if not (child := os.fork()):
        steps = itertools.count(-last)
        for name in "replace", "rename", "rmdir" if sys.argv[2] == "replace" else "fsync":
            setattr(os, name, dying(getattr(os, name), steps))
        job(dataset)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if dataset.exists(1):
        dataset.partitions(1)  # every file has its footer
    job(dataset)
    print(status)
    if status != -signal.SIGKILL:
        break
"""


@pytest.mark.parametrize("mode", ["append", "replace"])
@pytest.mark.posix("fork")
def test_a_kill_at_any_step_leaves_whole_files_and_each_row_once(mode, path, read):
    pattern = str(path.with_stem("out{}"))
    ran = subprocess.run([sys.executable, "-c", VICTIM, pattern, mode], capture_output=True)
    *killed, last = map(int, ran.stdout.split())
    assert (ran.returncode, set(killed), last) == (0, {-signal.SIGKILL}, 0), ran.stderr
    for step in range(len(killed) + 1):
        found = [row["n"] for row in read(pattern.format(step))]
        assert found == [-1] * (mode == "append") + [0, 1]
    assert not [*path.parent.glob(".*.granules-*"), *path.parent.glob(".granules-draft-*/*/*")]


def test_instances_on_several_nodes_share_outputs_in_each_mode(tmp_path, read):
    outputs = {
        "new.parquet": None,
        "parts": None,
        "own-{index}.parquet": None,
        "kept.parquet": "append",
        "gone.parquet": "replace",
        "gone": "replace",
    }
    for name in "kept.parquet", "gone.parquet", "gone":
        write(tmp_path / name, numbered(-1, 0))
    rows = numbered(60)

    def fill(ctx):
        some = rows[(ctx.index * 4 + ctx.round) * 5 :][:5]
        for name in outputs:
            ctx.write(name, some)

    datasets = {name: dataset("parquet", tmp_path / name, mode=m) for name, m in outputs.items()}
    with Runtime(nodes=2) as rt:
        rt.submit(fill, instances=3, schedule=Schedule(count=4), datasets=datasets).result()
    for name, mode in outputs.items():
        found = sorted(read(tmp_path / name), key=lambda row: row["n"])
        assert found == numbered(-1 if mode == "append" else 0, 60)


def test_a_new_file_appears_only_if_its_job_has_written_it_and_is_done(tmp_path):
    def fail(ctx):
        ctx.write("out", numbered(2))
        if ctx.index and ctx.round == 2:
            raise KeyError

    datasets = {"out": dataset("parquet", tmp_path / "a.parquet")}
    with Runtime(nodes=1, transport="inproc") as rt:
        with pytest.raises(TaskError):
            rt.submit(fail, instances=2, schedule=Schedule(count=3), datasets=datasets).result()
        with pytest.raises(GranulesError, match="no such file"):
            rt.submit(lambda ctx: ctx.read("out"), datasets=datasets).result()
        rt.submit(lambda ctx: ctx.finish(), datasets=datasets).result()
    assert os.listdir(tmp_path) == []


def test_jobs_that_make_the_same_file_at_once_both_keep_their_rows(tmp_path, read):
    path = tmp_path / "a.parquet"
    jobs = [ParquetDataset(path).creation(name, 1) for name in ("one", "other")]
    for start, job in enumerate(jobs):
        with closing(job.sink(0)) as sink:
            sink.write(numbered(start, start + 1))
        job.commit()
    jobs[0].commit()
    assert read(path) == numbered(2)


@needs_polars
def test_uuids_read_back_as_they_were_written(path, read):
    rows = [{"id": UUID(int=0)}, {"id": None}, {"id": UUID(int=2**127)}]
    write(path, [{"id": None}], rows)
    write(path, pd.DataFrame(rows), pl.DataFrame(rows), rows[:1])
    assert read(path) == [{"id": None}, *rows * 3, rows[0]]
