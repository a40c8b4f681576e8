"""Every later release must resume fixtures/format-3. Never write it again: add a new one beside it.

It is what running this file left in an empty folder: a job with keyed state and timers, suspended
after an update that reordered its stages and changed their sizes.
"""

import shutil
from pathlib import Path

import pytest

from granules import Checkpoint, Graph, Runtime, Task, dataset

FIXTURE = Path(__file__).parent / "fixtures" / "format-3"


def route(ctx):
    for key, value in ctx.read("in"):
        ctx.emit((key, value), key=key)


class Totals(Task):
    def __init__(self, factor):
        self.factor = factor

    def setup(self, ctx):
        self.sums = ctx.state("sums", int, ttl=10**10)

    def run(self, ctx):
        for key, value in ctx.receive():
            self.sums[key] += self.factor * value
            ctx.set_timer(key, **{"watermark": 5} if key % 2 else {"at": ctx.now + 10**10})
            ctx.write("out", [f"{key}:{self.sums[key]}"])
            ctx.report(None)
        for key in ctx.fired():
            ctx.report((key, self.sums[key]))


def graph(factor, size, backwards=False):
    new, out = Graph(), dataset("text", "out.txt", mode="append")
    stages = [(route, {"in": dataset("stream", "t")}), (Totals(factor), {"out": out})]
    for task, datasets in stages[::-1] if backwards else stages:
        new.add(task, size, datasets=datasets)
    new.connect("route", "Totals", "key")
    return new


def feed(rt, job, keys):
    rt.stream("t").publish_many([(key, 1) for key in keys], key=lambda pair: pair[0])
    for _ in zip(keys, job, strict=False):
        pass


@pytest.mark.parametrize(("factor", "size"), [(10, 3), (100, 2)])
def test_a_checkpoint_of_format_3_resumes_and_upgrades(local, tmp_path, monkeypatch, factor, size):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "service"))
    saved = Checkpoint("saved", 0.01, upgrade=size != 3)
    job = local.submit(graph(factor, size, backwards=True), checkpoint=saved)
    feed(local, job, [0, 1])
    job.stop()
    assert sorted(filter(None, job.result(30))) == [(1, 11 + factor), (3, 11), (5, 11)]
    written = [f"{key}:{total}" for key in range(6) for total in (1, 11)]
    written += [f"{key}:{11 + factor}" for key in (0, 1)]
    assert sorted(Path("out.txt").read_text().split()) == sorted(written)


if __name__ == "__main__":
    with Runtime(1, transport="inproc") as runtime:
        run = runtime.submit(graph(1, 2), checkpoint=Checkpoint("saved", 0.01))
        feed(runtime, run, range(6))
        run.update(graph(10, 3, backwards=True))
        feed(runtime, run, range(6))
        run.suspend()
