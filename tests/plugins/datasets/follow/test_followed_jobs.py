import random

import pytest

from granules import Graph, Runtime, dataset


def add(path, sensor, times):
    with open(path, "a") as file:
        file.write("sensor,at\n" * (not file.tell()))
        file.writelines(f"{sensor},{time}\n" for time in times)


def shuffled(times, bound):
    draw = random.Random(times[0])
    return sorted(times, key=lambda time: time + draw.random() * bound)


def read(ctx):
    for row in ctx.read("rows", 100):
        ctx.emit((row["sensor"], row["at"], row["at"] < ctx.watermark), key=row["sensor"])


def judge(ctx):
    """Reports each record with whether it was late, and then the watermark's passing 900."""
    for sensor, at, late in ctx.receive():
        ctx.report((sensor, at, late or at < ctx.watermark))
    if ctx.round == 0:
        ctx.set_timer("end", watermark=900)
    for key in ctx.fired():
        ctx.report(key)


def plant(folder, readers):
    rows = dataset("csv", folder / "*.csv", follow=True, types={"at": int}, time="at", lateness=20)
    graph = Graph()
    graph.connect(graph.add(read, readers, datasets={"rows": rows}), graph.add(judge), "key")
    return graph


@pytest.fixture
def local():
    with Runtime(nodes=2, transport="inproc") as runtime:
        yield runtime


def until_the_end(job):
    seen = list(iter(iter(job).__next__, "end"))
    job.stop()
    return seen + job.result(30)


@pytest.mark.parametrize("readers", [1, 2, 5])
def test_no_record_of_a_backlog_is_late_however_the_files_fall(local, tmp_path, readers):
    starts = {"a": 0, "b": 700, "c": 300, "d": 0}
    for sensor, start in starts.items():
        add(tmp_path / f"{sensor}.csv", sensor, shuffled(range(start, 921), 20))
    seen = until_the_end(local.submit(plant(tmp_path, readers)))
    assert not any(late for _, _, late in seen)
    assert {(s, at) for s, at, _ in seen} >= {(s, t) for s in starts for t in range(starts[s], 900)}
