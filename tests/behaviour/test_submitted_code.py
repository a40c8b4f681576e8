import enum
import functools
import importlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import randint

import numpy as np
import pytest
from numpy.random import normal

from granules import Graph, Schedule, Task, dataset
from granules.wire import bundle

RATE, LOG = 1, []


@dataclass(frozen=True)
class Point:
    x: int

    def scaled(self):
        return self.x * RATE


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


class Service(Task):
    schedule = Schedule(every=60)
    factor = 1

    def settings(self, point):
        return RATE, self.factor, point.scaled(), isinstance(point, Point)


def test_each_job_keeps_the_globals_and_class_attributes_of_its_submit(rt, monkeypatch):
    jobs = []
    for rate in 2, 3, 4:
        monkeypatch.setitem(globals(), "RATE", rate)
        monkeypatch.setattr(Service, "factor", -rate)
        jobs.append(rt.submit(Service()))
    found = [job.call("Service", "settings", Point(10)).result(20) for job in jobs]
    for job in jobs:
        job.cancel()
    assert found == [(rate, -rate, 10 * rate, True) for rate in (2, 3, 4)]


def test_each_call_has_the_classes_of_its_submit(rt, monkeypatch):
    class Tally:
        seen = []  # noqa: RUF012

        def add(self):
            self.seen.append(RATE)
            return self, self.seen

    with rt.executor() as pool:
        scaled, added = [], []
        for rate in 2, 2, 3:
            monkeypatch.setitem(globals(), "RATE", rate)
            scaled.append(
                pool.submit(lambda p, a: Point(p.scaled() + a[-1]), Point(1), np.ones(9999))
            )
            added.append(pool.submit(Tally().add))
    assert [future.result() for future in scaled] == [Point(3), Point(3), Point(4)]
    assert [future.result()[1] for future in added] == [[2], [2], [3]]
    assert (type(added[0].result()[0]), Tally.seen) == (Tally, [])


@pytest.mark.parametrize("instances", [4, bundle.FEW + 1])
def test_state_in_a_class_body_or_a_global_is_each_instances_own(rt, instances):
    class Keeper(Task):
        seen = {"by": []}  # noqa: RUF012

        def run(self, ctx):
            self.seen["by"].append(ctx.index)
            LOG.append(ctx.index)
            ctx.report(Keeper.seen["by"] + LOG)

    class Counter(Task):
        count = 0

        def run(self, ctx):
            type(self).count += 1
            ctx.report(self.count)

    assert sorted(rt.submit(Keeper(), instances=instances).result(20)) == [
        [index, index] for index in range(instances)
    ]
    assert rt.submit(Counter(), instances=instances).result(20) == [1] * instances
    assert (LOG, Keeper.seen) == ([], {"by": []})


def test_many_instances_share_classes_that_hold_no_state(rt):
    class Plain(Task):
        def run(self, ctx):
            ctx.report((ctx.node, id(Point)))

    assert len(set(rt.submit(Plain(), instances=bundle.FEW + 1).result(20))) == 2


def test_instances_share_globals_whose_copies_would_be_too_large(rt, monkeypatch):
    table = np.ones(100_000)

    class Reader(Task):
        def run(self, ctx):
            ctx.report((ctx.node, id(table)))

    monkeypatch.setattr(bundle, "MOST_COPIED", 1 << 20)
    assert len(set(rt.submit(Reader(), instances=6).result(20))) == 2


def test_a_function_and_a_class_see_the_same_globals(rt):
    class Logger:
        def note(self, what):
            LOG.append(what)

    assert rt.bsp(lambda ctx: Logger().note(ctx.index) or LOG, size=3) == [[0], [1], [2]]


def test_cached_functions_and_properties_travel_with_empty_caches(rt, monkeypatch):
    @functools.cache
    def power(n):
        return power(n - 1) * RATE if n else 1

    class Model:
        @functools.cached_property
        def value(self):
            return power(3)

    assert power(3) == 1
    monkeypatch.setitem(globals(), "RATE", 2)
    assert rt.bsp(lambda ctx: Model().value, size=2) == [8, 8]


def test_the_body_of_an_imported_class_is_each_instances_own(rt, tmp_path, monkeypatch):
    (tmp_path / "own_keeper.py").write_text(
        "import granules\n"
        "class Keeper(granules.Task):\n"
        "    seen, factor = [], 1\n"
        "    def run(self, ctx):\n"
        "        self.seen.append(ctx.index * self.factor)\n"
        "        ctx.report(self.seen)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    keeper = importlib.import_module("own_keeper").Keeper
    try:
        for keeper.factor in 2, 3:
            found = sorted(rt.submit(keeper(), instances=4).result(20))
            assert found == [[index * keeper.factor] for index in range(4)]
    finally:
        del sys.modules["own_keeper"]


def test_a_class_is_itself_along_edges_in_routes_and_in_gangs(rt):
    def send(ctx):
        for side in Side:
            ctx.emit(Point(side.value), key=side)

    def take(ctx):
        for message in ctx.messages():
            ctx.report(
                (ctx.index, message.key is Side(ctx.index), message.value == Point(ctx.index))
            )

    graph = Graph()
    route = lambda key, size: {Side.LEFT: 0, Side.RIGHT: 1}[key]  # noqa: E731
    graph.connect(graph.add(send), graph.add(take, 2), route=route)
    assert sorted(rt.submit(graph).result(20)) == [(0, True, True), (1, True, True)]
    gathered = lambda ctx: ctx.allgather(Point(ctx.index)) == list(map(Point, range(4)))  # noqa: E731
    assert rt.bsp(gathered, size=4) == [True] * 4
    total = lambda ctx: ctx.allreduce(Point(1), lambda a, b: Point(a.x + b.x)) == Point(4)  # noqa: E731
    assert rt.bsp(total, size=4) == [True] * 4
    counted = rt.map_reduce(lambda p: [(Side.LEFT, p == Point(1))], int.__add__, [Point(1)] * 5)
    assert counted == {Side.LEFT: 5}


def test_a_class_is_itself_in_a_thread_that_a_task_starts(rt):
    def gather(ctx):
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(lambda: ctx.allgather(Point(1)) == [Point(1)] * 2).result()

    assert rt.bsp(gather, size=2) == [True, True]


def test_objects_with_slots_come_back_to_the_host(rt):
    @dataclass(slots=True)
    class Base:
        x: int

    @dataclass(slots=True, weakref_slot=True)
    class Derived(Base):
        y: int

    assert rt.bsp(lambda ctx: (Base(1), Derived(2, 3)), size=1) == [(Base(1), Derived(2, 3))]


def test_a_published_value_takes_the_class_of_the_job_that_reads_it(rt, monkeypatch):
    def read(ctx):
        for point in ctx.read("in"):
            ctx.report((isinstance(point, Point), point.scaled()))

    monkeypatch.setitem(globals(), "RATE", 5)
    reader = rt.submit(read, datasets={"in": dataset("stream", "points")})
    monkeypatch.setitem(globals(), "RATE", 7)
    rt.submit(lambda ctx: ctx.publish("points", Point(1))).result(20)
    with rt.stream("points") as stream:
        stream.publish(Point(2))
    assert sorted(reader.result(20)) == [(True, 5), (True, 10)]


UNSEEDED = {
    "random": lambda: lambda: randint(0, 2**62),
    "numpy.random": lambda: lambda: normal(),
    "a bound method": lambda: random.random,
    "Random": lambda: random.Random().random,
    "default_rng": lambda: np.random.default_rng().random,
    "RandomState": lambda: np.random.RandomState().random_sample,
}


def test_draws_differ_between_instances_and_calls(rt):
    for name, make in UNSEEDED.items():
        draw = make()
        with rt.executor() as pool:
            draws = [pool.submit(draw).result() for _ in range(4)]
        draws += rt.bsp(lambda ctx, draw: draw(), draw, size=4)
        assert len(set(draws)) == 8, name


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_seeded_generator_draws_what_it_would_in_the_host(rt, make):
    for seed in [7] if make is np.random.RandomState else [7, 2**127 + 12345]:
        generator = make(seed)
        assert rt.bsp(lambda ctx, g: g.random(), generator, size=2) == [make(seed).random()] * 2


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_tasks_large_array_is_each_instances_own_and_as_it_was(rt, tmp_path, checkpointed):
    import numpy as np

    array = np.ones(50_000)

    def member(ctx):
        array[ctx.index] += 1
        ctx.sync()
        ctx.report(float(array.sum()))

    job = rt.submit(member, instances=5, gang=True, checkpoint=tmp_path if checkpointed else None)
    assert array.sum() == 50_000
    array[:] = 0
    assert job.result() == [50_001] * 5
