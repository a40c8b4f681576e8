import gc
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest

from granules import CheckpointError, Schedule, Task, dataset


class Count(Task):
    """It has one large array that changes and one that does not, and ends when it is told."""

    schedule = Schedule(every=0.002)

    def __init__(self, scene, step=1):
        self.scene, self.step = scene, step
        self.fixed, self.moving = np.arange(20_000), np.zeros(20_000)

    def run(self, ctx):
        self.moving += self.step
        ctx.report(int(self.moving[-1]))
        if self.scene.notes("end"):
            ctx.finish()

    def value(self):
        return self.moving[0]


def suspended(rt, scene, times=2):
    """Leaves checkpoints with different states, and takes none of their reports."""
    for _ in range(times):
        job = rt.submit(Count(scene), checkpoint=scene.checkpoint(3600), seed=1)
        first = job.call(job.stage, "value").result(30)
        while job.call(job.stage, "value").result(30) == first:
            time.sleep(0.002)
        job.suspend(30)


def finish(rt, scene, **options):
    scene.note("end")
    reports = rt.submit(Count(scene), checkpoint=scene.saved, **options).result(30)
    assert reports and reports == list(range(1, len(reports) + 1))
    return reports


def test_a_finished_job_runs_no_task_and_gives_what_iterating_has_not_taken(local, scene):
    def task(ctx):
        scene.note("rounds")
        ctx.report(ctx.round)

    def submit():
        return local.submit(task, schedule=Schedule(count=3), checkpoint=scene.saved)

    assert submit().result(30) == submit().result(30) == [0, 1, 2]
    job = submit()
    job._run.wait(30)
    assert next(iter(job)) == 0
    assert list(submit()) == [1, 2]
    assert submit().result(30) == [] and scene.notes("rounds") == "..."


def test_another_graph_and_a_folder_in_use_are_refused_with_the_reason(local, scene):
    suspended(local, scene, 1)
    for task, options, reason in [
        (Count(scene, 2), {}, "starting value of 'step' .* was 1, and is 2"),
        (Count(scene), {"instances": 2}, "size of stage 'Count' was 1, and is 2"),
        (Count(scene), {"schedule": Schedule(count=1)}, "schedule of stage"),
        (Count(scene), {"name": "other"}, "list of stages"),
        (Count(scene), {"datasets": {"in": dataset("text", "x")}}, "dataset 'in' .* was absent"),
        (Count(scene), {"seed": 2}, "seed was 1, and is 2"),
    ]:
        with pytest.raises(CheckpointError, match=f"another graph: .*{reason}"):
            local.submit(task, checkpoint=scene.saved, **options)
    job = local.submit(Count(scene), checkpoint=scene.saved)
    script = "import sys, granules as g\n"
    script += "g.Runtime(1, transport='inproc').submit(print, checkpoint=sys.argv[1])"
    with subprocess.Popen(
        [sys.executable, "-c", script, scene.saved], stderr=subprocess.PIPE, text=True
    ) as other:
        with pytest.raises(CheckpointError, match="in use by another job or host"):
            local.submit(Count(scene), checkpoint=scene.saved)
        assert "in use by another job or host" in other.communicate()[1]
    job.suspend(30)
    finish(local, scene)


def test_changed_input_is_refused(local, scene):
    def submit():
        inputs = {"in": dataset("text", scene.folder / "in")}
        return local.submit(lambda ctx: ctx.read("in"), datasets=inputs, checkpoint=scene.saved)

    scene.note("in", "one\n")
    submit().result(30)
    scene.note("in", "two\n")
    with pytest.raises(CheckpointError, match=r"input 'in' .* has changed since"):
        submit()


def newest_blob(scene):
    return max((scene.saved / "blobs").iterdir(), key=lambda file: file.stat().st_mtime_ns)


@pytest.mark.parametrize("harm", ["torn", "empty", "flipped", "version", "blob", "no blob"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(local, scene, harm, caplog):
    suspended(local, scene)
    before, last = scene.numbers()
    file = newest_blob(scene) if "blob" in harm else scene.file(last)
    data = file.read_bytes()
    harmed = {"torn": data[:-9], "empty": b"", "version": data.replace(b": 3,", b": 4,", 1)}
    file.write_bytes(harmed.get(harm, data[:-1] + bytes([data[-1] ^ 1])))
    if harm == "no blob":
        file.unlink()
    events = []
    finish(local, scene, observer=events.append)
    assert f"{scene.file(last)} is damaged" in caplog.text
    assert [e.kind for e in events].count("checkpoint damaged") == 1
    assert [e.detail for e in events if e.kind == "resumed"] == [before]


def test_a_job_that_has_ended_keeps_no_file_open_and_spares_the_next_in_its_folder(
    local, scene, eventually
):
    def reporting(*values):
        return local.submit(lambda ctx: list(map(ctx.report, values)), checkpoint=scene.saved)

    def held():
        return [f.path for f in psutil.Process().open_files() if scene.folder.name in f.path]

    first = reporting(1, 2)
    assert list(first) == [1, 2] and not held()
    shutil.rmtree(scene.saved)
    unread = reporting(3, 4)
    eventually(lambda: unread.state == "done")
    shutil.rmtree(scene.saved)
    assert list(reporting(5)) == [5] and list(unread) == [3, 4] and not held()
    assert list(reporting(5)) == []


def test_a_folder_with_nothing_whole_or_of_a_later_format_is_refused(local, scene):
    suspended(local, scene, 1)
    for content, message in [
        ("", "no checkpoint in .* is whole"),
        (json.dumps({"format": 4, "sha256": ""}), "has format 4, and this Granules reads up to 3"),
    ]:
        for number in scene.numbers():
            scene.file(number).write_text(content)
        with pytest.raises(CheckpointError, match=message):
            local.submit(Count(scene), checkpoint=scene.saved)
    shutil.rmtree(scene.saved)
    scene.saved.touch()
    with pytest.raises(CheckpointError, match="cannot hold checkpoints"):
        local.submit(Count(scene), checkpoint=scene.saved)


@pytest.mark.posix("a limit on a file's size")
def test_a_full_disk_loses_no_checkpoint_and_no_report(local, scene, eventually):
    suspended(local, scene)
    numbers, events = scene.numbers(), []
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        job = local.submit(Count(scene), checkpoint=scene.checkpoint(0.2), observer=events.append)
        eventually(lambda: [e.kind for e in events].count("checkpoint failed") >= 2)
        assert scene.numbers() == numbers and not list(scene.saved.rglob("*.part"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    scene.note("end")
    assert job.result(30) == finish(local, scene)


def test_many_checkpoints_stay_small_private_and_leak_nothing(local, scene):
    def after(number):
        for _ in job:
            if scene.numbers()[-1] >= number:
                break
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    umask = os.umask(0)
    tracemalloc.start()
    try:
        job = local.submit(Count(scene), checkpoint=scene.checkpoint(0))
        early, threads = after(5), threading.active_count()
        fixed = scene.saved / "blobs" / hashlib.sha256(np.arange(20_000)).hexdigest()
        written = fixed.stat().st_mtime_ns
        # Each checkpoint moves 320,000 bytes. A leak shows in both spans, and in one at most the
        # megabytes that Python takes to rebuild its table of interned names, which paths fill.
        middle = after(35)
        late = after(scene.numbers()[-1] + 30)
        assert min(middle - early, late - middle) < 2_500_000
        assert threading.active_count() < threads + 10
        job.suspend(30)
    finally:
        tracemalloc.stop()
        os.umask(umask)
    assert fixed.stat().st_mtime_ns == written
    kept = [pickle.loads(scene.file(n).read_bytes().partition(b"\n")[2]) for n in scene.numbers()]
    blobs = {blob.name: blob.stat().st_size for blob in (scene.saved / "blobs").iterdir()}
    assert len(kept) == 2 and set(blobs) == {name for one in kept for name in one["blobs"]}
    assert sum(size >= 160_000 for size in blobs.values()) <= 3  # the rest are unread reports
    if os.name == "posix":  # Windows has no modes
        assert not any(f.stat().st_mode & 0o077 for f in [scene.saved, *scene.saved.rglob("*")])
