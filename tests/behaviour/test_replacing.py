"""A job that has not done its work replaces no output."""

from contextlib import nullcontext

import pytest

from granules import DatasetError, Graph, Schedule, dataset


@pytest.fixture
def out(tmp_path):
    (tmp_path / "in").write_text("1\n2\n3\n")
    (tmp_path / "out").write_text("old\n")
    return tmp_path / "out"


@pytest.fixture(params=[False, True], ids=["plain", "saved"])
def checkpoint(request, tmp_path):
    return tmp_path / "saved" if request.param else None


def stop_in_a_round(rt, marks, out, source, limit=1, **options):
    def copy(ctx):
        ctx.write("out", ctx.read("in", limit) if source else ["tick"])
        marks.set("began")
        marks.wait("stopped")

    bound = {"out": dataset("text", out, mode="replace")} | ({"in": source} if source else {})
    job = rt.submit(copy, datasets=bound, **options)
    marks.wait("began")
    job.stop()
    job.stats()  # the node has heard
    marks.set("stopped")
    job.result(60)
    assert not list(out.parent.glob(".granules-draft*"))
    return out.read_text()


def test_a_stop_that_cuts_a_file_short_keeps_the_old_output(rt, marks, out, checkpoint, caplog):
    source = dataset("text", out.parent / "in")
    for _ in range(2 if checkpoint else 1):
        assert stop_in_a_round(rt, marks, out, source, checkpoint=checkpoint) == "old\n"
    assert "'out' was not written" in caplog.text


def test_a_stop_after_the_last_record_replaces(rt, marks, out, checkpoint):
    source = dataset("text", out.parent / "in")
    assert stop_in_a_round(rt, marks, out, source, 3, checkpoint=checkpoint) == "1\n2\n3\n"


def test_a_stop_is_the_normal_end_of_a_followed_input(rt, marks, out, checkpoint):
    source = dataset("text", out.parent / "in", follow=True)
    assert stop_in_a_round(rt, marks, out, source, checkpoint=checkpoint) == "1\n"


@pytest.mark.parametrize(("count", "expected"), [(None, "tick\n"), (1, "tick\n"), (5, "old\n")])
def test_a_stopped_timer_replaces_unless_its_count_is_left(rt, marks, out, count, expected):
    schedule = Schedule(every=0.01, count=count)
    assert stop_in_a_round(rt, marks, out, None, schedule=schedule) == expected


def pipeline(out, good):
    def parse(ctx):
        for line in ctx.read("in"):
            ctx.emit(good[line])

    graph = Graph()
    source, target = dataset("text", out.parent / "in"), dataset("text", out, mode="replace")
    graph.connect(
        graph.add(parse, 3, datasets={"in": source}, on_error="continue"),
        graph.add(lambda ctx: ctx.write("out", ctx.receive()), datasets={"out": target}),
    )
    return graph


def test_a_stage_whose_every_record_fails_fails_the_job_each_time(rt, out, checkpoint):
    for _ in range(2):
        with pytest.raises(DatasetError, match=r"not written.*'parse'.*KeyError: '1'"):
            rt.submit(pipeline(out, {}), checkpoint=checkpoint).result(60)
        assert out.read_text() == "old\n"


def test_one_good_record_in_a_stage_is_work(rt, out, checkpoint):
    for _ in range(2):
        rt.submit(pipeline(out, {"2": "two"}), checkpoint=checkpoint).result(60)
        assert out.read_text() == "two\n"


@pytest.mark.parametrize("good", [True, False])
def test_a_batch_that_fails_at_its_end_is_work_if_it_gave_results(rt, out, good):
    def copy(ctx):
        for line in ctx.read("in", limit=10):
            if good or line == "3":
                ctx.write("out", [None if line == "3" else line])

    bound = {"in": dataset("text", out.parent / "in"), "out": dataset("text", out, mode="replace")}
    job = rt.submit(copy, datasets=bound, on_error="continue")
    with nullcontext() if good else pytest.raises(DatasetError, match="not written"):
        job.result(60)
    assert out.read_text() == ("1\n2\n" if good else "old\n")


def test_a_source_whose_every_round_fails_fails_the_job(rt, out):
    bound = {"out": dataset("text", out, mode="replace")}
    with pytest.raises(DatasetError, match="ZeroDivisionError"):
        rt.submit(lambda ctx: 1 / 0, datasets=bound, on_error="continue").result(60)
    assert out.read_text() == "old\n"


def test_an_empty_input_empties_the_output(rt, out):
    (out.parent / "in").write_text("")
    rt.submit(pipeline(out, {})).result(60)
    assert out.read_text() == ""
