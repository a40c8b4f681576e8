"""Every later release must resume fixtures/format-1, which has every kind of dataset half done.

Version 0.1.0 wrote it, running this file in an empty folder. Never write it again.
"""

import os
import pickle
import shutil
import sqlite3
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from granules import Checkpoint, Schedule, dataset
from granules.testing import VirtualRuntime

HERE = "/proc/self/cwd/"  # a checkpoint holds absolute paths, and this one can be any folder
KINDS = ["text", "csv", "jsonl", "npy", "sqlite"]
NUMBERS = range(12)


def record(kind, n):
    return {"text": str(n), "npy": n}.get(kind, {"n": str(n)})


def number(record):
    return int(record["n"] if isinstance(record, dict) else getattr(record, "name", record))


def make_input():
    os.makedirs("in/files")
    for name in "in/read", "in/followed":
        Path(f"{name}.text").write_text("".join(f"{n}\n" for n in NUMBERS))
        Path(f"{name}.csv").write_text("n\n" + "".join(f"{n}\n" for n in NUMBERS))
        Path(f"{name}.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in NUMBERS))
        np.save(f"{name}.npy", NUMBERS)
        with closing(sqlite3.connect(f"{name}.sqlite")) as database, database:
            database.execute("CREATE TABLE t (n)")
            database.executemany("INSERT INTO t VALUES (?)", [(n,) for n in NUMBERS])
    for n in NUMBERS:
        Path(f"in/files/{n:02}").touch()
    for path in Path("in").rglob("*"):
        os.utime(path, (1e9, 1e9))


def bind(kind, name, **options):
    table = {"table": "t"} if kind == "sqlite" else {}
    return dataset(kind, f"{HERE}{name}.{kind}", **table, **options)


def inputs():
    return {
        **{f"read {kind}": bind(kind, "in/read") for kind in KINDS},
        **{f"followed {kind}": bind(kind, "in/followed", follow=True) for kind in KINDS},
        "query": dataset("sqlite", f"{HERE}in/read.sqlite", query="SELECT * FROM t"),
        "files": dataset("files", f"{HERE}in/files"),
    }


def copy(ctx):
    for name in inputs():
        for found in ctx.read(name, limit=1 if ctx.round < 4 else 100):
            ctx.report((name, number(found)))
    for kind in KINDS:
        ctx.write(kind, [record(kind, 2 * ctx.round + ctx.index)])


def submit(rt, **options):
    datasets = inputs() | {kind: bind(kind, "out/written") for kind in KINDS}
    schedule = Schedule(count=6, every=10)
    return rt.submit(copy, instances=2, schedule=schedule, datasets=datasets, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_every_kind_of_dataset_resumes_from_format_1(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    make_input()
    with VirtualRuntime() as rt:
        reports = submit(rt, checkpoint="saved").result(30)
        assert sorted(reports) == sorted((name, n) for name in inputs() for n in NUMBERS)
        for kind in KINDS:
            datasets = {"in": bind(kind, "out/written")}
            job = rt.submit(lambda ctx: ctx.report(ctx.load("in")), datasets=datasets)
            assert sorted(map(number, job.result(30)[0])) == list(NUMBERS)


def test_a_class_is_found_under_its_old_name():
    from granules.wire.saved import load
    from granules_plugins.moved import MOVED

    for new in MOVED.values():
        import_module(new)
    for module, name in ("csv", "CsvDataset"), ("jsonl", "JsonlDataset"):
        old = f"cgranules_plugins.datasets.{module}\n{name}\n".encode() + pickle.STOP
        assert load((old, ()), {}).__name__ == name


if __name__ == "__main__":
    make_input()
    with VirtualRuntime() as runtime:
        run = submit(runtime, checkpoint=Checkpoint("saved", 3600))._run
        runtime.advance(25)
        run.suspending = True  # `suspend` would move the clock while it waits
        run.wait(30)
    shutil.rmtree("in")
