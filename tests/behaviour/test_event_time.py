import random
from datetime import datetime, timedelta
from math import inf

import pytest

from granules import DatasetError, Graph, Runtime, Schedule, TaskError, dataset, epoch_seconds
from granules.node.data import bindings
from granules.node.keyed import pace
from granules.testing import VirtualRuntime

START = datetime(2024, 1, 1)


def write(path, count, disorder=0, first=0):
    draw = random.Random(count)
    times = sorted(range(first, first + count), key=lambda time: time + draw.random() * disorder)
    path.write_text("at,n\n" + "".join(f"{START + timedelta(seconds=t)},{t}\n" for t in times))


def timed(path, **options):
    return dataset("csv", path, types={"at": datetime, "n": int}, time="at", **options)


def tasks():
    def read(ctx):
        for row in ctx.read("rows", 50):
            ctx.emit((epoch_seconds(row["at"]), row["n"]), key=row["n"] % 5)

    def forward(ctx):
        for message in ctx.messages():
            ctx.emit(message.value, key=message.key)

    def shuffle(ctx):
        passed = ctx.alltoall([ctx.receive()] + [[]] * (ctx.size - 1))
        for value in (value for part in passed for value in part):
            ctx.emit(value, key=value[1] % 5)

    def check(ctx):
        """Reports each record once the watermark has passed it, and says if it came late."""
        waiting = ctx.state("waiting", list)
        for message in ctx.messages():
            waiting[message.key].append((*message.value, message.value[0] < ctx.watermark))
            ctx.set_timer(message.key, watermark=min(waiting[message.key])[0] + 1)
        for key in ctx.fired():
            for time, number, late in sorted(waiting.pop(key)):
                if time + 1 <= ctx.watermark:
                    ctx.report((number, late, ctx.watermark))
                else:
                    waiting[key].append((time, number, late))
            if key in waiting:
                ctx.set_timer(key, watermark=waiting[key][0][0] + 1)

    return read, forward, shuffle, check


def pipeline(rows, readers, middle=None):
    (read, forward, shuffle, check), graph = tasks(), Graph()
    stages = [graph.add(read, readers, datasets={"rows": rows})]
    if middle:
        stages.append(graph.add(shuffle if middle == "gang" else forward, 3, gang=middle == "gang"))
    stages.append(graph.add(check, 2))
    for a, b in zip(stages, stages[1:], strict=False):  # noqa: RUF007
        graph.connect(a, b, "key")
    return graph


@pytest.mark.parametrize(("readers", "middle"), [(1, None), (3, None), (2, "stage"), (4, "gang")])
def test_a_record_within_lateness_in_its_file_is_never_late(rt, tmp_path, readers, middle):
    write(tmp_path / "a.csv", 1500, disorder=20)
    write(tmp_path / "b.csv", 700, disorder=20, first=300)
    seen = rt.submit(pipeline(timed(tmp_path / "*.csv", lateness=20), readers, middle)).result()
    assert sorted(number for number, _, _ in seen) == sorted([*range(1500), *range(300, 1000)])
    assert [number for number, late, _ in seen if late] == []
    for key in range(5):
        numbers = [number for number, _, _ in seen if number % 5 == key]
        assert numbers == sorted(numbers)


@pytest.mark.parametrize("middle", [None, "stage", "gang"])
def test_the_watermark_moves_while_the_input_is_open(rt, tmp_path, middle):
    write(tmp_path / "a.csv", 100)
    job = rt.submit(pipeline(timed(tmp_path / "a.csv", lateness=9, follow=True), 3, middle))
    values = iter(job)
    early = [next(values) for _ in range(90)]
    job.stop()
    assert sorted(number for number, _, _ in early) == list(range(90))
    assert sorted(values) == [(number, False, inf) for number in range(90, 100)]


def test_a_silent_partition_holds_back_until_it_is_idle():
    def watch(ctx):
        ctx.read("busy"), ctx.read("silent")
        if ctx.round == 0:
            ctx.set_timer("k", watermark=50)
        for _ in ctx.fired():
            ctx.report((ctx.now, ctx.watermark))

    with VirtualRuntime() as rt:
        busy = dataset("stream", "busy", time=float)
        silent = dataset("stream", "silent", time=float, idle=60)
        job = rt.submit(watch, datasets={"busy": busy, "silent": silent})
        rt.stream("silent").publish(10)
        rt.stream("busy").publish(100)
        assert next(iter(job)) == (60, 100)
        job.stop()


def test_a_task_that_makes_its_records_gives_its_own_watermark(rt, pair):
    def make(ctx):
        ctx.emit(ctx.round)
        ctx.advance_watermark(ctx.round + 1)

    def watch(ctx):
        assert all(value >= ctx.watermark for value in ctx.receive())
        if ctx.round == 0:
            ctx.set_timer("k", watermark=20)
        for _ in ctx.fired():
            ctx.report(ctx.watermark)

    job = rt.submit(pair(make, watch, senders=2, sending=Schedule(every=0.001)))
    assert 20 <= next(iter(job)) < inf
    job.stop()
    job.result()


def test_a_feedback_edge_holds_no_watermark_back(rt, tmp_path):
    write(tmp_path / "a.csv", 100)
    graph = pipeline(timed(tmp_path / "a.csv", follow=True), 1, "stage")
    graph.connect("check", "forward", "key", feedback=True)
    job = rt.submit(graph)
    assert next(iter(job))[2] < inf
    job.stop()
    job.result()


def test_readers_of_one_file_stay_near_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "LEAD", 500)
    monkeypatch.setattr(pace, "PATIENCE", 60)
    monkeypatch.setattr(bindings, "PIECE", 4096)
    write(tmp_path / "a.csv", 20_000)

    def read(ctx):
        for row in ctx.read("rows", 200 if ctx.index else 10):
            ctx.emit(epoch_seconds(row["at"]))

    def lead(ctx):
        for time in ctx.receive():
            if ctx.watermark > -inf:
                ctx.state("s")["most"] = max(ctx.state("s", float)["most"], time - ctx.watermark)
        if ctx.inputs_ended:
            ctx.report(ctx.state("s")["most"])

    graph = Graph()
    graph.connect(graph.add(read, 2, datasets={"rows": timed(tmp_path / "a.csv")}), graph.add(lead))
    with Runtime(1, 1, "inproc") as rt:
        assert 0 < rt.submit(graph).result()[0] < 4000


@pytest.mark.parametrize("batch", ["dicts", "arrow"])
@pytest.mark.parametrize("time", ["n", lambda row: row["n"]])
def test_time_is_a_column_or_a_function_and_may_be_missing(tmp_path, batch, time):
    (tmp_path / "a.csv").write_text("n,x\n4,a\n,b\n7,c\n9,d\n")

    def watch(ctx):
        ctx.report(ctx.watermark)
        ctx.read("rows", 3)

    form = {"batch": "arrow"} if batch == "arrow" else {}
    rows = dataset("csv", tmp_path / "a.csv", types={"n": float}, time=time, lateness=2, **form)
    with VirtualRuntime() as rt:
        assert rt.submit(watch, datasets={"rows": rows}).result()[:2] == [-inf, 5]


def test_a_time_that_cannot_be_read_is_named(tmp_path):
    write(tmp_path / "a.csv", 3)

    def run(**options):
        rows = dataset("csv", tmp_path / "a.csv", **options)
        rt.submit(lambda ctx: ctx.read("r"), datasets={"r": rows}).result()

    with VirtualRuntime() as rt:
        with pytest.raises(TaskError, match="give its column a type"):
            run(time="at")
        with pytest.raises(TaskError, match="it has no 'when'"):
            run(time="when")
        with pytest.raises(DatasetError, match="need time="):
            run(lateness=5)
        with pytest.raises(DatasetError, match="not negative"):
            run(time="at", lateness=-1)


def test_under_continue_a_record_with_no_time_moves_no_watermark(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"at": 3}\n{}\n{"at": "x"}\n{"at": 9}\n')

    def watch(ctx):
        ctx.report((ctx.watermark, len(ctx.read("r", 3))))

    rows = {"r": dataset("jsonl", tmp_path / "a.jsonl", time="at")}
    with VirtualRuntime() as rt:
        assert rt.submit(watch, datasets=rows, on_error="continue").result()[:2] == [
            (-inf, 3),
            (3, 1),
        ]
    assert "move no watermark" in caplog.text


def test_a_timer_that_sets_itself_for_ever_fails_the_job(pair):
    def hourly(ctx):
        if ctx.receive() or ctx.fired():
            ctx.set_timer("k", watermark=ctx.round * 3600)

    with VirtualRuntime() as rt, pytest.raises(TaskError, match="keeps setting watermark timers"):
        rt.submit(pair(lambda ctx: ctx.emit(1), hourly)).result(60)


def test_the_watermark_waits_for_what_an_all_round_leaves_queued(pair):
    def send(ctx):
        ctx.emit(ctx.index)
        ctx.advance_watermark(10)

    def take_one(ctx):
        for time in ctx.receive(limit=1):
            ctx.report((time, time < ctx.watermark))

    with VirtualRuntime() as rt:
        job = rt.submit(pair(send, take_one, 3, receiving=Schedule(on_data="all")))
        assert job.result() == [(0, False), (1, False), (2, False)]
