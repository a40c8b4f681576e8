import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from granules import (
    Checkpoint,
    CheckpointError,
    Graph,
    NoSubscriber,
    Runtime,
    Schedule,
    Task,
    dataset,
    describe_checkpoint,
)
from granules.host.recovery.store import FORMAT

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def rt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Runtime(nodes=1, transport="inproc") as runtime:
        yield runtime


class Keeper(Task):
    schedule = Schedule(on_data=True, at_start=True)

    def __init__(self):
        self.password, self.bulk = "hunter2", b""

    def run(self, ctx):
        self.bulk = os.urandom(100_000)
        for key in ctx.read("in"):
            ctx.state("by key")[key] = os.urandom(30_000)
            ctx.write("out", ["hunter2"])
            ctx.report("hunter2")


def keeper(rt, **options):
    graph = Graph()
    datasets = {"in": dataset("stream", "hunter2"), "out": dataset("text", "hunter2.txt")}
    graph.add(Keeper(), 2, datasets=datasets)
    graph.add(lambda ctx: None, name="thrice", schedule=Schedule(count=3))
    job = rt.submit(graph, checkpoint=Checkpoint("saved", **options))
    rt.stream("hunter2").publish_many(range(10), key=int)
    return job


def snapshot(folder):
    files = [Path(folder), *Path(folder).rglob("*")]
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in files}


def test_it_gives_each_stage_with_its_sizes_and_none_of_the_users_values(rt):
    job = keeper(rt, every=0.01)
    for number, _ in enumerate(job):
        if number == 3:
            break
    for index in range(2):
        job.call("Keeper", "__repr__", index=index).result()
    job.suspend()
    before = snapshot("saved")
    summary = describe_checkpoint("saved")
    assert snapshot("saved") == before
    assert (summary.state, summary.waiting_reports) == ("unfinished", 6)
    first, second = summary.stages
    assert (first.name, first.instances, first.ended) == ("Keeper", 2, 0)
    assert 200_000 < first.attributes_size < 210_000
    assert 300_000 < first.keyed_size < 310_000
    datasets = list(map(attrs.astuple, first.datasets))
    assert datasets == [("in", "stream", "read"), ("out", "text", "append")]
    assert attrs.astuple(second) == ("thrice", 1, 1, 3, 0, 0, [])
    assert [(one.format, one.damage) for one in summary.checkpoints] == [(FORMAT, None)] * 2
    assert 500_000 < summary.checkpoints[0].size < 550_000
    assert "hunter2" not in str(summary) + repr(summary)


def test_it_reads_a_folder_in_use_and_leaves_the_job_its_lock(rt):
    job = rt.submit(
        lambda ctx: ctx.state("bulk").update(key=os.urandom(100_000)),
        schedule=Schedule(every=0.001),
        checkpoint=Checkpoint("saved", every=0),
    )
    seen = set()
    while len(seen) < 30:
        summary = describe_checkpoint("saved")
        assert (summary.state, {one.damage for one in summary.checkpoints}) == ("running", {None})
        seen.add(summary.checkpoints[0].number)
    script = "import granules; print(granules.describe_checkpoint('saved').state)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "running\n"
    job.stop()
    job.result(60)
    assert describe_checkpoint("saved").state == "stopped"


def test_it_counts_the_publishes_that_found_no_subscriber(rt, eventually):
    def publish(ctx):
        ctx.publish("nobody", 1)
        ctx.publish("nobody", 2)
        ctx.report("published", now=True)

    listener = rt.submit(lambda ctx: ctx.read("in"), datasets={"in": dataset("stream", "nobody")})
    once = Schedule(at_start=True, every=3600)
    job = rt.submit(publish, schedule=once, checkpoint=Checkpoint("saved", every=3600))
    next(iter(job))
    listener.stop()
    listener.result(60)
    with pytest.raises(NoSubscriber):
        job.suspend(60)
    eventually(lambda: describe_checkpoint("saved").state == "unfinished")
    assert describe_checkpoint("saved").waiting_publishes == 2


def test_it_reads_format_1():
    summary = describe_checkpoint(FIXTURES / "format-1")
    assert [(one.number, one.format, one.damage) for one in summary.checkpoints] == [(1, 1, None)]
    assert (summary.state, summary.waiting_reports) == ("unfinished", 6)
    assert attrs.astuple(summary.stages[0]) == (
        "Member", 2, 0, 6, 182, 0, [("rows", "sqlite", "read")],
    )  # fmt: skip


def test_it_reads_format_2():
    summary = describe_checkpoint(FIXTURES / "format-2/saved")
    assert [(one.number, one.format) for one in summary.checkpoints] == [(2, 2), (1, 2)]
    assert attrs.astuple(summary.stages[0]) == (
        "Ledger", 1, 0, 1, 243, 0, [("in", "stream", "read"), ("out", "csv", "append")],
    )  # fmt: skip


def test_it_names_the_damage_and_describes_the_newest_whole_checkpoint(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2/saved", tmp_path / "saved")
    newest = folder / "checkpoint-00000002"
    newest.write_bytes(newest.read_bytes()[:-1])
    summary = describe_checkpoint(folder)
    assert [one.damage for one in summary.checkpoints] == ["its checksum is wrong", None]
    assert [stage.name for stage in summary.stages] == ["Ledger", "rows"]

    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "older")
    blob = next((folder / "blobs").iterdir())
    blob.write_bytes(b"other")
    assert f"damaged: the checksum of blob {blob.name[:12]}" in str(describe_checkpoint(folder))
    blob.unlink()
    summary = describe_checkpoint(folder)
    assert summary.checkpoints[0].damage == f"blob {blob.name[:12]} is missing"
    assert (summary.state, summary.stages) == ("damaged", [])


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "no such folder"), ("file", "is not a folder"), ("", "holds no checkpoint")],
)
def test_what_is_no_checkpoint_folder_is_named_and_left_alone(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=message):
        describe_checkpoint(tmp_path / name)
    assert os.listdir(tmp_path) == ["file"]
