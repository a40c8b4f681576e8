"""Tables that wait for a checkpoint, and Parquet outputs through the death of a node or a host."""

import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from granules import DatasetError, Schedule, TaskError, dataset


def numbers_in(local, kind, path, **options):
    def read(ctx):
        ctx.report([int(row["n"]) for row in ctx.load("in")])
        ctx.finish()

    return sorted(local.submit(read, datasets={"in": dataset(kind, path, **options)}).result()[0])


def test_tables_are_written_once_though_a_node_dies(rt, local, scene):
    outputs = {
        "a.csv": ("csv", None, {}),
        "a.jsonl": ("jsonl", None, {}),
        "a.db": ("sqlite", None, {"table": "t"}),
        "a.parquet": ("parquet", None, {}),
        "b.parquet": ("parquet", "replace", {}),
        "c.parquet": ("parquet", "append", {}),
        "parts": ("parquet", None, {}),
    }

    def write(ctx):
        numbers = np.arange(2) + ctx.round * 4 + ctx.index * 2
        column = pa.Array.from_buffers(pa.int64(), 2, [None, pa.py_buffer(numbers)])
        for name in outputs:
            ctx.write(name, pa.table([column], names=["n"])[:1])
            ctx.write(name, [{"n": int(numbers[1])}])
        numbers[:] = -1
        if scene.notes("crashed"):
            ctx.report([n for n in range(4 * ctx.round + 4) if n // 2 % 2 == ctx.index])
            ctx.finish()
        elif ctx.index:
            scene.crash_after_a_checkpoint()

    datasets = {
        name: dataset(kind, scene.folder / name, mode=mode, **options)
        for name, (kind, mode, options) in outputs.items()
    }
    checkpoint, schedule = scene.checkpoint(), Schedule(every=0.02)
    job = rt.submit(write, instances=2, schedule=schedule, datasets=datasets, checkpoint=checkpoint)
    one, other = job.result(60)
    for name, (kind, _, options) in outputs.items():
        assert numbers_in(local, kind, scene.folder / name, **options) == sorted(one + other)


def test_a_table_that_does_not_fit_is_refused_in_its_round(local, scene):
    def write(ctx):
        ctx.write("out", pa.table({"n": [1]}))
        with pytest.raises(DatasetError, match="cannot hold string"):
            ctx.write("out", pa.table({"n": ["x"]}))
        ctx.finish()

    datasets = {"out": dataset("parquet", path := scene.folder / "a.parquet")}
    local.submit(write, datasets=datasets, checkpoint=scene.checkpoint()).result(60)
    assert pq.read_table(path).to_pylist() == [{"n": 1}]


def test_new_files_appear_when_a_failed_job_has_resumed_and_stay_as_they_are(local, scene):
    def write(ctx):
        if ctx.round == 5 and not scene.notes("mended"):
            raise KeyError
        if ctx.round >= 6 * ctx.index:
            ctx.write("out", [{"n": ctx.round + 10 * ctx.index}])
        time.sleep(0.02)

    datasets = {"out": dataset("parquet", path := scene.folder / "out/{index}.parquet")}
    options = {"datasets": datasets, "checkpoint": scene.checkpoint(), "instances": 2}
    with pytest.raises(TaskError):
        local.submit(write, schedule=Schedule(count=8), gang=True, **options).result(60)
    assert not list(path.parent.glob("*.parquet"))
    scene.note("mended")
    for _ in range(2):
        local.submit(write, schedule=Schedule(count=8), gang=True, **options).result(60)
        assert numbers_in(local, "parquet", path) == [*range(8), 16, 17]


SERVICE = """
import os, time
from granules import Checkpoint, Runtime, Schedule, dataset

def write(ctx):
    ctx.write("out", [{"n": ctx.round}])
    if os.path.exists("enough"):
        ctx.report(ctx.round)
        ctx.finish()

with Runtime(nodes=1, transport="inproc") as rt:
    options = {"datasets": {"out": dataset("parquet", "out/")}, "schedule": Schedule(every=0.002)}
    print(*rt.submit(write, checkpoint=Checkpoint("saved", 0.02), **options).result())
"""


def test_a_service_gets_its_rows_out_as_it_runs_and_once_though_its_host_dies(tmp_path):
    command = [sys.executable, "-c", SERVICE]
    with subprocess.Popen(command, cwd=tmp_path) as host:
        while len(list(tmp_path.glob("out/*"))) < 3 and host.poll() is None:
            time.sleep(0.005)
        host.kill()
    early = pq.read_table(tmp_path / "out")["n"].to_pylist()
    assert early == list(range(max(len(early), 3)))
    (tmp_path / "enough").touch()
    last = int(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert pq.read_table(tmp_path / "out")["n"].to_pylist() == list(range(last + 1))
