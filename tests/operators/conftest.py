import os
import random
import signal
import sys
import time
from datetime import datetime
from itertools import count

import cloudpickle
import pytest

from granules import Checkpoint, Graph, Runtime, Schedule, dataset
from granules.testing import VirtualRuntime

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# The virtual clock moves on while a test waits for a job to end, so time cannot hold a script back.
ALLOWED = "ROUNDS_ALLOWED"


def scripted(operator, rounds, instances=1, edges=("in",), service=False, **options):
    """A graph with a source that plays a round each second, and the operator as the stage "it".

    A round is a list of `(key, record)` or `(key, record, edge)`, and of watermarks.
    """

    def source(ctx):
        played = ctx.state("played", int)
        if played["rounds"] >= min(len(rounds), int(os.environ.get(ALLOWED, len(rounds)))):
            return
        played["rounds"] += 1
        for step in rounds[played["rounds"] - 1]:
            if isinstance(step, tuple):
                ctx.emit(step[1], step[0], *step[2:])
            else:
                ctx.advance_watermark(step)

    graph = Graph()
    first = graph.add(source, schedule=Schedule(every=1, count=None if service else len(rounds)))
    stage = graph.add(operator, instances, name="it", **options)
    for edge in edges:
        graph.connect(first, stage, route="key", name=edge)
    return graph


@pytest.fixture(scope="session")
def script():
    return scripted


@pytest.fixture(scope="session")
def play():
    """Runs a graph, or makes one as `scripted` does, and gives its reports."""

    def run(*args, **options):
        graph = args[0] if isinstance(args[0], Graph) else scripted(*args, **options)
        with VirtualRuntime() as rt:
            return rt.submit(graph).result()

    return run


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Runs a checkpointed service for so many more rounds, ends it, and gives its reports."""

    def run(graph, rounds, end, **options):
        monkeypatch.setenv(ALLOWED, str(int(os.environ.get(ALLOWED, 0)) + rounds))
        with VirtualRuntime() as rt:
            job = rt.submit(graph, checkpoint=Checkpoint(tmp_path / "saved", 1000, **options))
            rt.advance(rounds + 0.5)
            getattr(job, end)()
            return list(job)  # which takes them, so that the next run does not give them again

    return run


@pytest.fixture
def from_file(tmp_path):
    """Runs an operator behind readers that call `route(ctx, rows)`. It may kill a node."""
    runs = count()

    def run(operator, readings, route, instances, edges=("in",), kill=False):
        saved = tmp_path / f"saved-{next(runs)}"
        killed = saved.with_suffix(".killed")

        def reader(ctx):
            route(ctx, ctx.read("readings", 100))
            if kill and not killed.exists():
                time.sleep(0.01 * 1.5 ** min(max(ctx.round - 5, 0), 10))  # until it has one
                if ctx.round > 5 and any(
                    int(f.name[11:19]) > 1 for f in saved.glob("checkpoint-*")
                ):
                    killed.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

        graph = Graph()
        readers = graph.add(reader, instances, datasets={"readings": readings})
        stage = graph.add(operator, instances)
        for edge in edges:
            graph.connect(readers, stage, route="key", name=edge)
        with Runtime(nodes=2, transport="shm" if kill else "inproc") as rt:
            found = rt.submit(graph, checkpoint=Checkpoint(saved, 0.01) if kill else None).result()
        assert killed.exists() == kill
        return found

    return run


@pytest.fixture
def temperatures(data, tmp_path):
    """The real readings, dealt to three sensors and up to five hours out of order.

    It gives a dataset of them, and a pandas frame.
    """
    import pandas as pd

    frame = pd.read_csv(data / "csv" / "ambient_temperature_system_failure.csv", parse_dates=[0])
    draw = random.Random(1)
    frame["sensor"] = [draw.choice("abc") for _ in frame.index]
    delays = pd.to_timedelta([draw.randrange(5 * 3600) for _ in frame.index], "s")
    frame.loc[(frame.timestamp + delays).argsort()].to_csv(tmp_path / "shuffled.csv", index=False)
    types = {"timestamp": datetime, "value": float}
    path = tmp_path / "shuffled.csv"
    return dataset("csv", path, types=types, time="timestamp", lateness=5 * 3600), frame
