"""A dataset's direction, which is settled at submit."""

import pytest

from granules import DatasetError, Schedule, TaskError, dataset


def run(rt, path, task=lambda ctx: ctx.write("out", [f"new {ctx.index}"]), **options):
    bound = {"out": dataset("text", path, **options)}
    return rt.submit(task, instances=2, datasets=bound).result(60)


def test_a_second_run_must_say_what_becomes_of_the_first(rt, tmp_path):
    run(rt, path := tmp_path / "out.txt")
    with pytest.raises(TaskError, match=r"is an input.*mode='append'.*mode='replace'"):
        run(rt, path)
    run(rt, path, mode="append")
    assert sorted(path.read_text().splitlines()) == ["new 0", "new 0", "new 1", "new 1"]
    run(rt, path, mode="replace")
    assert sorted(path.read_text().splitlines()) == ["new 0", "new 1"]
    assert list(tmp_path.iterdir()) == [path]


def test_a_replacement_is_not_seen_before_the_end_nor_after_a_failure(rt, tmp_path):
    def fail(ctx):
        ctx.write("out", ["new"])
        if ctx.round:
            raise ValueError(path.read_text())

    (path := tmp_path / "out.txt").write_text("old\n")
    bound = {"out": dataset("text", path, mode="replace")}
    with pytest.raises(TaskError, match="ValueError: old"):
        rt.submit(fail, instances=2, schedule=Schedule(count=2), datasets=bound).result(60)
    assert path.read_text() == "old\n" and list(tmp_path.iterdir()) == [path]


def test_an_instance_that_never_writes_runs_once_and_ends(rt, tmp_path):
    (path := tmp_path / "out.txt").write_text("old\n")
    assert run(rt, path, lambda ctx: ctx.report(ctx.round), mode="append") == [0, 0]
    bound = {"out": dataset("stream", "t", mode="write")}
    assert rt.submit(lambda ctx: ctx.report(ctx.round), datasets=bound).result(60) == [0]


@pytest.mark.parametrize("schedule", [None, Schedule(on_data=True)])
def test_reading_a_file_that_is_missing_names_it(rt, tmp_path, schedule):
    bound = {"in": dataset("text", tmp_path / "absent.txt")}
    with pytest.raises(TaskError, match=r"absent\.txt"):
        rt.submit(lambda ctx: ctx.read("in"), schedule=schedule, datasets=bound).result(60)


def test_a_stream_is_written_only_by_name_whatever_on_error_says(rt):
    bound, schedule = {"t": dataset("stream", "t")}, Schedule(count=1)
    write = lambda ctx: ctx.write("t", [1])  # noqa: E731
    with pytest.raises(TaskError, match="mode='write'"):
        rt.submit(write, schedule=schedule, on_error="continue", datasets=bound).result(60)


@pytest.mark.parametrize(
    ("mode", "message"), [("apend", "did you mean 'append'"), ("write", "is for a stream")]
)
def test_a_wrong_mode_is_refused_at_submit(rt, tmp_path, mode, message):
    with pytest.raises(DatasetError, match=message):
        run(rt, tmp_path / "out.txt", mode=mode)
