"""When a source hears that its records are committed, and dead letters through crashes."""

import json
import re
import time
from pathlib import Path

import pytest

from granules import Runtime, Schedule, TaskError, dataset
from granules.operators import Map, Retry
from granules.plugin import Batch, Dataset, Partition, Reader, hookimpl


class Numbers(Dataset):
    """Ten numbers, of which at most `cap` are in flight. It notes each commit and its close."""

    def __init__(self, scene, cap=None):
        self.scene, self.cap, self.follow = scene, cap or 10, cap is not None

    def partitions(self, instances):
        return [Partition("all")]

    def open(self, partition, cursor, notify):
        return Counting(self, cursor or 0, notify)


class Counting(Reader):
    def __init__(self, source, at, notify):
        self.source, self.at, self.safe, self.notify = source, at, at, notify

    def read(self, limit):
        end = min(self.safe + self.source.cap, 10)
        records = list(range(self.at, end))[:limit]
        self.at += len(records)
        return Batch(records, self.at, self.at < end)

    def wants_commit(self):
        return self.at - self.safe == self.source.cap

    def committed(self, cursor):
        if cursor > self.safe:
            self.safe, scene = cursor, self.source.scene
            scene.note("heard", f"{cursor}:{len(scene.notes('out').split())} ")
            self.notify()

    def close(self):
        self.source.scene.note("heard", "closed")


class Plugin:
    @hookimpl
    def granules_datasets(self):
        return {"numbers": Numbers}


@pytest.fixture
def submit(scene):
    def start(task, cap=None, **options):
        out = dataset("text", scene.folder / "out")
        bound = {"in": dataset("numbers", scene, cap)} | ({} if type(task) is Map else {"out": out})
        return runtime.submit(task, datasets=bound, **options)

    with Runtime(nodes=1, transport="inproc", plugins=[Plugin()]) as runtime:
        yield start


def copy(ctx, bad=None):
    for number in ctx.read("in", limit=4):
        if number == bad:
            raise ValueError(number)
        ctx.write("out", [str(number)])


def test_without_a_checkpoint_each_round_is_committed_once_it_is_written(submit, scene):
    submit(copy).result(30)
    assert scene.notes("heard") == "4:4 8:8 10:10 closed"


def test_a_round_that_fails_the_job_commits_nothing(submit, scene):
    with pytest.raises(TaskError):
        submit(lambda ctx: copy(ctx, 5)).result(30)
    assert scene.notes("heard") == "4:4 closed"


def test_records_that_were_put_back_are_committed_only_once_they_are_taken(submit, scene):
    submit(lambda ctx: copy(ctx, 5), on_error="continue").result(30)
    assert scene.notes("heard") == "4:4 8:7 10:9 closed"


def test_a_record_that_is_passed_over_does_not_stall_a_capped_source(submit, scene, eventually):
    job = submit(lambda ctx: copy(ctx, 5), cap=1, on_error="continue")
    eventually(lambda: "10:9" in scene.notes("heard"))
    job.stop()
    job.result(30)


def test_the_checkpoint_of_the_end_is_committed_before_the_close(submit, scene):
    submit(copy, checkpoint=scene.checkpoint(every=3600)).result(30)
    assert scene.notes("heard") == "10:10 closed"


def test_a_capped_source_brings_checkpoints_forward(submit, scene, eventually):
    job = submit(copy, cap=3, checkpoint=scene.checkpoint(every=3600))
    eventually(lambda: len(scene.notes("out").split()) == 9)
    job.stop()
    job.result(30)
    assert scene.notes("heard").startswith("3:3 6:6 9:9 ")
    assert scene.notes("heard").endswith(f"{len(scene.notes('out').split())} closed")


def test_a_reader_that_waits_for_a_checkpoint_is_closed_by_a_cancel(submit, scene, eventually):
    def task(ctx):
        if ctx.read("in"):
            ctx.finish()

    checkpoint = scene.checkpoint(every=3600)
    job = submit(task, cap=11, instances=2, schedule=Schedule(every=0.001), checkpoint=checkpoint)
    eventually(lambda: job.stats().stages["task"].datasets["in"].records == 10)
    assert scene.notes("heard") == ""
    job.cancel()
    eventually(lambda: scene.notes("heard") == "closed")


def test_the_source_in_the_guide_loses_nothing_in_a_crash(output):
    guide = (Path(__file__).parents[3] / "docs" / "plugins.md").read_text()
    code = re.search(r"## A source that acknowledges.*?```python\n(.*?)```", guide, re.S)[1]
    crash = """
    import os, time
    time.sleep(0.01)
    if not Path("spool/000100").exists() and not Path("crashed").exists():
        ctx.read("in", limit=50)
        Path("crashed").touch()
        os._exit(1)
"""
    code = code.replace("def copy(ctx):\n", "def copy(ctx):" + crash)
    code = code.replace('Checkpoint("saved")', 'Checkpoint("saved", 0.01)')
    quiet = "import logging; logging.disable()\n"
    lines = output(quiet + code + 'print(Path("crashed").exists())')
    assert lines == ["300 copied, 0 left", "True"]


@pytest.mark.parametrize("follow", [False, True])
def test_each_dead_letter_is_written_once_through_a_kill_and_a_rescale(
    rt, scene, eventually, follow
):
    for part in range(3):
        lines = (f"{n}\n" if n % 5 else f"bad {n}\n" for n in range(part, 600, 3))
        scene.note(f"in{part}.jsonl", "".join(lines))

    def task(ctx):
        if ctx.index == 0:
            scene.crash_after_a_checkpoint()
        ctx.write("out", ctx.read("in", limit=2 if ctx.size == 2 else 50))
        time.sleep(0.01)

    def start(size, **options):
        bad = dataset("jsonl", scene.folder / "bad")
        bound = {
            "in": dataset("jsonl", scene.folder / "in*.jsonl", follow=follow, on_malformed=bad),
            "out": dataset("jsonl", scene.folder / "out"),
        }
        checkpoint = scene.checkpoint(**options)
        return rt.submit(task, instances=size, datasets=bound, checkpoint=checkpoint)

    job = start(2)
    scene.wait("crashed")
    before = len(scene.notes("bad"))
    eventually(lambda: len(scene.notes("bad")) > before)
    job.suspend(30)
    assert scene.notes("bad").count("\n") < 120
    job = start(3, upgrade=True)
    if follow:
        eventually(lambda: scene.notes("out").count("\n") >= 480)
        job.stop()
    job.result(30)
    found = [json.loads(line)["record"] for line in scene.notes("bad").splitlines()]
    assert sorted(found) == sorted(f"bad {n}" for n in range(0, 600, 5))
    assert sorted(map(int, scene.notes("out").split())) == [n for n in range(600) if n % 5]


def test_a_job_that_failed_on_a_bad_record_goes_on_with_dead_letters(local, scene):
    scene.note("in", "1\nbad\n2\n")

    def start(on_malformed, **options):
        bound = {"in": dataset("jsonl", scene.folder / "in", on_malformed=on_malformed)}
        task = lambda ctx: [ctx.report(n) for n in ctx.read("in", limit=1)]  # noqa: E731
        return local.submit(task, datasets=bound, checkpoint=scene.checkpoint(**options))

    with pytest.raises(TaskError, match="line 2"):
        start("fail").result(30)
    assert start(dataset("jsonl", scene.folder / "bad"), upgrade=True).result(30)[-1] == 2
    assert json.loads(scene.notes("bad"))["record"] == "bad"


def test_without_a_checkpoint_records_that_a_task_holds_are_not_committed(submit, scene):
    def failing(number):
        raise ConnectionError(number)

    with pytest.raises(TaskError, match="ConnectionError"):
        submit(Map(failing, retry=Retry(2, backoff=0.01))).result(30)
    assert scene.notes("heard") == "closed"
