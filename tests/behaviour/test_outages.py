"""`on_error="continue"` passes over a bad record, and never over an outage."""

import errno
import sqlite3
from contextlib import closing, suppress

import pytest

from granules import Checkpoint, GranulesError, NoSubscriber, TaskError, dataset


@pytest.fixture
def submit(rt, tmp_path):
    (tmp_path / "in").write_text("1\n2\n3\n")

    def submit(task, out=None, source="in", **options):
        bound = {"in": dataset("text", tmp_path / source)} | ({"out": out} if out else {})
        return rt.submit(task, on_error="continue", datasets=bound, **options)

    return submit


def copy(ctx):
    ctx.write("out", [{"n": int(line)} for line in ctx.read("in")])


@pytest.mark.parametrize("source", ["absent", "absent/in", "absent-*"])
def test_a_missing_input_fails_the_job_and_replaces_nothing(submit, tmp_path, source):
    (out := tmp_path / "out").write_text("old\n")
    with pytest.raises(TaskError, match="absent"):
        submit(copy, dataset("csv", out, mode="replace"), source).result(60)
    assert out.read_text() == "old\n"


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_topic_with_no_subscriber_fails_the_job(submit, wrapped):
    def publish(ctx):
        try:
            ctx.publish("nobody", ctx.read("in"))
        except NoSubscriber as error:
            raise RuntimeError("could not send") from error if wrapped else None

    with pytest.raises(TaskError, match="could not send"):
        submit(publish).result(60)


def test_a_task_may_catch_an_outage(submit):
    def publish(ctx):
        for line in ctx.read("in"):
            with suppress(NoSubscriber):
                ctx.publish("nobody", line)
            ctx.report(6 // (int(line) - 1))

    assert submit(publish).result(60) == [6, 3]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("csv", "out.csv.gz", b"\x1f\x8b damaged"),
        ("jsonl", "out.jsonl.gz", b"\x1f\x8b damaged"),
        ("csv", "out.csv", b"n,n\n1,2\n"),
        ("npy", "out.npy", b"no array at all"),
        ("sqlite", "out.db", b"no database" * 100),
        ("jsonl", "in/out", None),
        ("sqlite", "in/out", None),
    ],
)
def test_an_output_that_cannot_be_written_fails_the_job(
    submit, tmp_path, kind, name, content, saved
):
    if content:
        (tmp_path / name).write_bytes(content)
    options = {"table": "t"} if kind == "sqlite" else {}
    out = dataset(kind, tmp_path / name, mode="append", **options)
    task = (lambda ctx: ctx.write("out", [len(ctx.read("in"))])) if kind == "npy" else copy
    with pytest.raises(GranulesError, match=r"[/\\](out\.|in\b)"):
        submit(task, out, checkpoint=tmp_path / "saved" if saved else None).result(60)


def test_a_job_that_resumes_has_the_records_that_met_a_locked_database(submit, tmp_path):
    out = dataset("sqlite", tmp_path / "out.db", table="t", mode="append", timeout=0.05)
    saved = Checkpoint(tmp_path / "saved", every=0.01)
    with closing(sqlite3.connect(tmp_path / "out.db", isolation_level=None)) as database:
        database.executescript("CREATE TABLE t (n); BEGIN IMMEDIATE")
        with pytest.raises(TaskError, match="stayed locked"):
            submit(copy, out, checkpoint=saved).result(60)
        database.execute("ROLLBACK")
        submit(copy, out, checkpoint=saved).result(60)
        assert database.execute("SELECT n FROM t").fetchall() == [(1,), (2,), (3,)]


def test_a_full_disk_in_the_tasks_own_code_fails_the_job(submit):
    def store(ctx):
        ctx.read("in")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(TaskError, match="No space"):
        submit(store).result(60)


def test_the_tasks_own_missing_file_costs_only_its_record(submit, tmp_path):
    def write(ctx):
        for line in ctx.read("in"):
            if line == "1":
                ctx.write("out", (path.read_text() for path in [tmp_path / "absent"]))
            try:
                (tmp_path / "absent").read_text()
            except OSError:
                ctx.write("out", [None if line == "2" else line])

    submit(write, dataset("text", tmp_path / "out")).result(60)
    assert (tmp_path / "out").read_text() == "3\n"
