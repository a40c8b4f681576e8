"""What `mypy --strict` makes of a user's program, and whether the types tell the truth."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import granules
from granules import Context, Graph, Runtime
from granules.host import keywords

RIGHT = """
import operator
from collections.abc import MutableMapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import granules
from granules import Checkpoint, Context, Graph, Group, Job, Runtime, Schedule, Task, dataset
from granules.operators import Map, Retry, Tumbling, Windows
from granules.plugin import Event, Observer


class Count(Task):
    schedule = Schedule(every=timedelta(seconds=1), on_data=True)
    transient = ("counts",)

    def run(self, ctx: Context) -> None:
        assert_type(ctx.state("counts", int), MutableMapping[Any, int])
        assert_type(ctx.state("means", lambda: 0.0, ttl=5)["a"], float)
        assert_type(ctx.state("anything"), MutableMapping[Any, Any])
        seen = ctx.state("seen", set)
        seen["a"].add(1)
        names: MutableMapping[str, list[str]] = ctx.state("names", list)
        ctx.emit(names["a"], key="a")


def collectives(ctx: Context, array: NDArray[np.float64], scale: float = 1) -> float:
    assert_type(ctx.allreduce(ctx.index), int)
    assert_type(ctx.allreduce(ctx.index > 0), int)
    assert_type(ctx.allreduce(ctx.index, "mean"), float)
    assert_type(ctx.allreduce(scale > 0, op="any"), bool)
    assert_type(ctx.allreduce(array, op=np.maximum, out=array), NDArray[np.float64])
    assert_type(ctx.allreduce(array, op="mean"), NDArray[Any])
    assert_type(ctx.allreduce({"a": 1}, operator.or_), dict[str, int])
    assert_type(ctx.reduce(scale, max), float | None)
    assert_type(ctx.reduce(scale > 0), int | None)
    assert_type(ctx.sync(senders=True), list[tuple[int, Any]])
    assert_type(ctx.reduce_scatter(array), NDArray[Any])
    assert_type(ctx.scan(scale), float)
    assert_type(ctx.scan(scale, exclusive=True), float | None)
    assert_type(ctx.broadcast(array if ctx.index == 0 else None), NDArray[np.float64])
    assert_type(ctx.broadcast(), Any)
    assert_type(ctx.allgather(scale), list[float])
    assert_type(ctx.allgather(scale, out=array), NDArray[np.float64])
    assert_type(ctx.gather(scale), list[float] | None)
    assert_type(ctx.scatter([scale] if ctx.index == 0 else None), float)
    assert_type(ctx.alltoall([scale]), list[float])
    assert_type(ctx.exchange({0: scale}), dict[int, float])
    assert_type(ctx.split(ctx.index % 2), Group)
    assert_type(ctx.split(0 if ctx.index else None), Group | None)
    assert_type(ctx.shared((2, 3), np.int32), NDArray[Any])
    return ctx.allreduce(scale, op="max")


def power(ctx: Context, exponent: int) -> str:
    return str(ctx.index**exponent)


events: list[Event] = []
graph = Graph()
a = graph.add(Count(), 2, on_error="continue", datasets={"in": dataset("text", "in.txt")})
b = graph.add(Map(str.upper, retry=Retry(2, on=KeyError)), placement=[0, 1])
graph.add(Windows(Tumbling(timedelta(minutes=1)), "time", list, list.append))
graph.connect(a, b, route="key")
graph.connect(a, b, lambda key, size: 0)
rt = Runtime.from_config("granules.toml", nodes=2)
shared = rt.share(np.zeros(3, np.float64))
assert_type(rt.share({"a": 1}), dict[str, int])
assert_type(rt.bsp(collectives, shared), list[float])
assert_type(rt.bsp(power, 2, size=4, seed=1, checkpoint="saved"), list[str])
assert_type(rt.bsp(lambda ctx: ctx.index), list[int])
assert_type(rt.executor().submit(len, "text"), Future[int])
assert_type(list(rt.executor().map(ord, "text")), list[int])
rt.submit(graph, observer=[events.append, Observer()], checkpoint=Checkpoint("saved", every=5))
job = rt.submit(Count(), instances=4, gang=True, observer=print, timeout=5)
assert_type(job, Job)
job.update(Count(), instances=8)
rt.gang(object(), size=2, name="model")
rt.map_reduce(lambda line: [(line, 1)], operator.add, ["a"], stop_after=1)
"""

MISTAKES = """
from granules import Runtim
from granules.plugin import Datasett
from granules.operators import Window5
granules.Grahp()
Runtime.from_config("granules.toml", nodez=2)
rt.submit(Count(), instancez=4)
rt.submit(Count(), instances="4")
rt.submit(Count(), gang="yes")
rt.submit(Count(), on_error="skip")
rt.submit(Count(), observer="log")
rt.submit(power)
pending = rt.asubmit(Count(), instancez=4)
job.update(Count(), instancez=4)
job.state == "finished"
graph.add(Count(), instancez=4)
graph.add(Count(), gang="yes")
graph.add(Count(), on_error="skip")
graph.connect(a, b, route="keyy")
rt.bsp(power)
rt.bsp(power, "2")
rt.bsp(power, 2, 3)
rt.bsp(power, exponent=2)
rt.bsp(power, 2, instances=4)
rt.start_bsp(power, "2")
rt.gang(object(), checkpoint="saved")
rt.map_reduce(lambda line: [(line, 1)], operator.add, ["a"], mapz=2)
rt.executor().submit(ord, 1)
rt.bsp(power, 2)[0] + 1
def allreduce(ctx: Context) -> object: return ctx.allreduce(1, op="summ")
def reduce(ctx: Context) -> object: return ctx.reduce(1, op="summ")
def scan(ctx: Context) -> object: return ctx.scan(1, op="summ")
def reduce_scatter(ctx: Context) -> object: return ctx.reduce_scatter([1], op="summ")
def misspelt(ctx: Context) -> object: return ctx.recieve()
def state(ctx: Context) -> None: ctx.state("counts", int)["a"] = "one"
Schedule(missed="never")
"""


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    """By line of the program, what mypy says of it."""
    folder, program = tmp_path_factory.mktemp("types"), RIGHT + MISTAKES
    (folder / "program.py").write_text(program)
    # mypy cannot follow an editable install. A package on the path is read as an installed one is.
    environment = os.environ | {"PYTHONPATH": str(Path(granules.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "program.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    errors = re.findall(r"^program\.py:(\d+): error: (.*)", done.stdout, re.M)
    return {program.splitlines()[int(line) - 1]: error for line, error in errors}


def test_a_right_program_passes_and_its_results_have_types(refused):
    assert {line: why for line, why in refused.items() if line not in MISTAKES.splitlines()} == {}


def test_each_mistake_is_refused(refused):
    assert [line for line in MISTAKES.strip().splitlines() if line not in refused] == []


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(one.name, one.kind, one.default) for one in found if one.name != "self"]


def test_the_typed_keywords_are_those_that_the_calls_take():
    def names(function):
        return {name for name, _, _ in parameters(function)}

    stage, job = names(Graph.add) - {"task"}, names(Runtime.submit) - {"work", "options"}
    assert keywords.StageOptions.__optional_keys__ == stage - {"timeout"}
    assert keywords.JobOptions.__optional_keys__ == job
    assert keywords.SubmitOptions.__optional_keys__ == stage | job
    assert keywords.RuntimeOptions.__optional_keys__ == names(Runtime) - {"clock"}


@pytest.fixture
def rt():
    with Runtime(1, transport="inproc") as runtime:
        yield runtime


def public(kind):
    fields = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return [name for name in [*dir(kind), *fields] if not name.startswith("_")]


@pytest.mark.parametrize("kind", [Context, granules.Group])
def test_the_real_object_has_all_of_its_type_with_the_same_parameters(rt, kind):
    names = public(kind)
    methods = [name for name in names if inspect.isfunction(getattr(kind, name, None))]

    def look(ctx):
        real = ctx if kind is Context else ctx.split(0)
        missing = [name for name in names if not hasattr(real, name)]
        return missing, {name: parameters(getattr(real, name)) for name in methods}

    ((missing, found),) = rt.bsp(look, size=1)
    assert missing == []
    assert found == {name: parameters(getattr(kind, name)) for name in methods}


def test_collectives_of_numbers_return_the_types_that_are_declared(rt):
    def fold(ctx):
        folded = [ctx.allreduce(ctx.index, op) for op in ("sum", "max", "mean", "any")]
        return [*folded, ctx.allreduce(True), ctx.allgather(1), ctx.alltoall((1, 2))]

    values = rt.bsp(fold, size=2)[0]
    assert list(map(type, values)) == [int, int, float, bool, int, list, list]
