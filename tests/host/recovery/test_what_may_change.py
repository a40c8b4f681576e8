"""What a job may differ in from its checkpoint, before and after it has finished."""

import importlib
import os
import random
import shutil
import sqlite3
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from granules import Checkpoint, CheckpointError, GranulesError, Runtime, Schedule, Task, dataset
from granules.host.recovery.identity.describe import describe, describe_as_format_1, state_of
from granules.host.recovery.migration import is_cut_elsewhere
from granules.host.recovery.store import Store
from granules.plugin import Dataset, Partition, hookimpl


class Cell:
    def __init__(self, value):
        self.value, self.near = value, set()


def tangle(size, order, odd=None):
    cells = {n: Cell(-1 if n == odd else n % 7) for n in order}
    for n in order:
        cells[n].near |= {cells[(n + step) % size] for step in (1, -1, 40)}
    return cells[0]


def test_each_part_of_a_linked_value_is_looked_at_once_and_counts():
    looks, order = [], list(range(2000))
    text = describe(tangle(2000, order), lambda part: looks.append(0) or state_of(part))
    assert len(looks) < 20 * 2000
    random.Random(0).shuffle(order)  # other addresses, and so another order in each set
    assert describe(tangle(2000, order), state_of) == text
    assert describe(tangle(2000, order, odd=1020), state_of) != text
    shared = [0]
    for _ in range(200):
        shared = [shared, shared]
    assert describe(shared, state_of)


def test_format_1_describes_values_as_the_release_did():
    loop = [1.5, {"b": b"x", "a": {2, 1}}, Path("p")]
    loop.append(loop)
    expected = "[1.5, {'a': {1, 2}, 'b': bytes #2d711642b726b04401627ca9}, 'p', ...]"
    assert describe_as_format_1(loop) == expected
    assert describe_as_format_1(Cell(3)) == "Cell[[Cell], {'near': {}, 'value': 3}, [], []]"


SCRIPT = """
import settings
from granules import Task
RATE, unused = 1, 0
def scale(n): return n * 10
class Base(Task):
    extra = 0
    @property
    def more(self): return 0
class Answer(Base):
    def run(self, ctx):
        self.unused = [scale(RATE) for _ in "."][0]
        ctx.report(self.unused + self.extra + self.more + settings.bonus())
"""


@pytest.fixture
def answer(local, scene, monkeypatch):
    scene.note("settings.py", "import functools\nBONUS = 0\nbonus = functools.cache(lambda: BONUS)")
    monkeypatch.syspath_prepend(scene.folder)

    def run(script):
        exec(script, space := {"__name__": "__main__"})
        return local.submit(space["Answer"](), checkpoint=scene.saved).result(30)

    yield run
    del sys.modules["settings"]


def test_a_finished_checkpoint_answers_only_for_its_own_program(answer):
    assert answer(SCRIPT) == [10]
    for old, new in [
        ("= 1, 0", "= 2, 0"),
        ("* 10", "* 20"),
        ("extra = 0", "extra = 1"),
        ("return 0", "return 1"),
        ("+ self.more", "- self.more"),
    ]:
        with pytest.raises(CheckpointError, match="finished job, whose code or globals"):
            answer(SCRIPT.replace(old, new))
    assert answer("# a comment\n\n" + SCRIPT.replace("= 1, 0", "= 1, 5")) == [10]
    importlib.import_module("settings").BONUS = 1
    with pytest.raises(CheckpointError, match="finished job"):
        answer(SCRIPT)


def test_an_unfinished_job_can_be_mended(answer):
    with pytest.raises(GranulesError, match="ZeroDivisionError"):
        answer(SCRIPT.replace("* 10", "/ 0"))
    assert answer(SCRIPT) == [10]


def test_a_mended_task_may_gain_an_attribute(local):
    class Count(Task):
        schedule = Schedule(every=0.005)

        def __init__(self, **more):
            vars(self).update(more, rounds=0)

        def run(self, ctx):
            self.rounds += 1
            ctx.report((self.rounds - ctx.round, getattr(self, "new", None), ctx.round > 0))

    for more, expected in ({"old": 1}, (1, None, False)), ({"new": 2}, (1, 2, True)):
        job = local.submit(Count(**more), checkpoint=Checkpoint("saved", 0))
        assert next(iter(job)) == expected
        job.suspend(30)
        list(job)


def test_a_finished_job_does_not_answer_for_an_input_that_has_appeared(local):
    def count(ctx):
        with suppress(GranulesError):
            ctx.report(ctx.load("in"))

    options = {"datasets": {"in": dataset("text", "in")}, "schedule": Schedule(count=1)}
    assert local.submit(count, checkpoint="saved", **options).result(30) == []
    Path("in").write_text("a line\n")
    with pytest.raises(CheckpointError, match="was missing"):
        local.submit(count, checkpoint="saved", **options)


def one_by_one(ctx):
    for record in ctx.read("in", limit=1):
        ctx.report(record)
    if not os.path.exists("hurry"):
        time.sleep(0.02)


def begin(rt, data, folder="saved", **options):
    job = rt.submit(one_by_one, datasets={"in": data}, checkpoint=Checkpoint(folder, 0), **options)
    first = next(iter(job))
    job.suspend(30)
    return [first, *job]


def resume(rt, data, folder="saved", **options):
    Path("hurry").touch()
    return rt.submit(one_by_one, datasets={"in": data}, checkpoint=folder, **options).result(30)


def make(kind, folder):
    folder.mkdir()
    options = {"table": "t"} if kind == "sqlite" else {}
    if kind == "npy":
        np.save(folder / "in.npy", np.arange(200))
    elif kind == "sqlite":
        with closing(sqlite3.connect(folder / "in.sqlite")) as database, database:
            database.execute("CREATE TABLE t (n)")
            database.executemany("INSERT INTO t VALUES (?)", [(n,) for n in range(200)])
    else:
        (folder / f"in.{kind}").write_text(
            "n\n" * (kind == "csv") + "".join(f"{n}\n" for n in range(200))
        )
    return lambda folder: dataset(kind, folder / f"in.{kind}", **options)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["text", "csv", "jsonl", "npy", "sqlite"])
def test_an_input_that_was_copied_elsewhere_goes_on_where_it_was(local, tmp_path, kind):
    data = make(kind, tmp_path / "old")
    records = begin(local, data(tmp_path / "old"), instances=2)
    shutil.copytree("old", "new", copy_function=shutil.copy)
    shutil.rmtree("old")
    records += resume(local, data(tmp_path / "new"), instances=2)
    assert sorted(int(r["n"] if isinstance(r, dict) else r) for r in records) == list(range(200))


def test_other_bytes_are_refused_whatever_their_size_and_time(local, tmp_path):
    data, file = make("text", tmp_path / "old"), Path("old/in.text")
    begin(local, data(tmp_path / "old"))
    status = file.stat()
    file.write_text(file.read_text().replace("150", "051"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(CheckpointError, match=r"has changed since .* other records"):
        resume(local, data(tmp_path / "old"))
    with pytest.raises(CheckpointError, match="'kind' of dataset"):
        resume(local, dataset("jsonl", tmp_path / file))
    os.rename("old", "new")
    with pytest.raises(CheckpointError, match="has other arguments"):
        resume(local, data(tmp_path / "new"))


def test_a_service_moves_with_its_checkpoints_though_its_paths_are_absolute(local, tmp_path):
    def submit(home):
        bound = {
            "in": dataset("text", home / "in.text", follow=True),
            "out": dataset("text", str(home / "out")),
        }
        copy = lambda ctx: ctx.report(ctx.write("out", ctx.read("in")))  # noqa: E731
        job = local.submit(copy, datasets=bound, checkpoint=Checkpoint(home / "saved", 0.01))
        for _ in job:
            if (home / "out").exists() and (home / "out").read_text() == (
                home / "in.text"
            ).read_text():
                break
            job.wake()
        job.suspend(30)

    make("text", tmp_path / "old")
    submit(tmp_path / "old")
    shutil.move("old", "new")
    with open("new/in.text", "a") as file:
        file.write("200\n")
    submit(tmp_path / "new")
    assert Path("new/out").read_text().split() == [str(n) for n in range(201)]


@pytest.mark.parametrize(
    ("line", "advice"),
    [(b"1,2,3\n", {"on_malformed": "skip"}), (b"1,\xe9\n", {"encoding": "latin-1"})],
)
def test_an_option_that_an_error_advises_is_accepted(local, line, advice):
    Path("in.csv").write_bytes(b"a,b\n" + b"1,2\n" * 3)
    data = dataset("csv", "in.csv", follow=True)
    begin(local, data)
    with pytest.raises(CheckpointError, match="the option 'encoding' of dataset 'in'"):
        resume(local, dataset("csv", "in.csv", follow=True, encoding="latin-1"))
    with open("in.csv", "ab") as file:
        file.write(line + b"last,row\n")
    with pytest.raises(GranulesError, match=f"{next(iter(advice))}="):
        resume(local, data)
    bound = {"in": dataset("csv", "in.csv", follow=True, **advice)}
    job = local.submit(one_by_one, datasets=bound, checkpoint=Checkpoint("saved", 0.01))
    assert {"a": "last", "b": "row"} in iter(job)
    job.suspend(30)


def test_a_failed_job_writes_nothing_to_its_folder_once_it_has_ended(local, monkeypatch):
    remember, late = Store.remember, []

    def slowly(self, *arguments, **options):
        time.sleep(0.2)
        remember(self, *arguments, **options)
        late.append(ended.is_set())

    def fail(ctx):
        raise ValueError("pass capacity=")

    ended = threading.Event()
    monkeypatch.setattr(Store, "remember", slowly)
    with pytest.raises(GranulesError, match="capacity="):
        local.submit(fail, checkpoint=Checkpoint("saved")).result()
    ended.set()
    time.sleep(0.4)
    assert late and not any(late)


def test_a_dataset_that_has_not_been_used_can_be_mended(local):
    Path("right").write_text("1\n")
    with pytest.raises(GranulesError, match="wrong"):
        resume(local, dataset("text", "wrong"))
    assert resume(local, dataset("jsonl", "right")) == [1]


class Remote(Dataset):
    def __init__(self, address, password=None, query=None):
        pass

    def partitions(self, instances):
        return []

    def open(self, partition, cursor, notify):
        raise AssertionError


class Client(Task):
    schedule = Schedule(every=3600, at_start=True)

    def __init__(self, key):
        self.key = key

    def run(self, ctx):
        ctx.report(ctx.read("in"))


def test_credentials_may_change_and_appear_in_no_message():
    class Plugin:
        @hookimpl
        def granules_datasets(self):
            return {"remote": Remote}

    with Runtime(1, transport="inproc", plugins=[Plugin()]) as rt:

        def submit(key="hush-1", address="db://me:hush-2@here/a", **options):
            bound = {"in": dataset("remote", address, **options)}
            return rt.submit(Client(key), datasets=bound, checkpoint=Checkpoint("saved", 0))

        job = submit(password="hush-3")
        next(iter(job))
        job.suspend(30)
        for change in {"key": "hush-4"}, {"address": "db://me:hush-2@here/b"}, {"query": "hush-5"}:
            with pytest.raises(CheckpointError, match="another graph") as caught:
                submit(**change)
            assert "hush" not in str(caught.value)
        submit(address="db://me:hush-6@here/a", password="hush-7").suspend(30)


def test_format_1_takes_the_same_file_cut_elsewhere_and_no_other_file():
    def cut(at, version="v1", path="a", size=90):
        return {
            0: [Partition(f"{path}:0", at, None, version)],
            1: [Partition(f"{path}:{at}", size - at, None, version)],
        }

    assert is_cut_elsewhere(cut(50), cut(40))
    for other in cut(40, version="v2"), cut(40, path="b"), cut(40, size=99), cut(50, version="v2"):
        assert not is_cut_elsewhere(cut(50), other)
    assert not is_cut_elsewhere(cut(50, None), cut(40, None))
