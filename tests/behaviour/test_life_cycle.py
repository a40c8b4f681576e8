import time

import pytest

from granules import Cancelled, Graph, Runtime, Schedule, Task, TaskError


class Diary(Task):
    def __init__(self, marks, fail_in=None):
        self.marks, self.fail_in = marks, fail_in

    def step(self, name):
        self.marks.set(name)
        if name == self.fail_in:
            raise ValueError(name)

    def setup(self, ctx):
        self.step("setup")

    def run(self, ctx):
        self.step("run")

    def teardown(self, ctx):
        self.step("teardown")


def rounds(ctx):
    ctx.report(ctx.round)


def test_a_task_with_no_schedule_and_no_inputs_runs_once(rt):
    assert rt.submit(rounds).result() == [0]


@pytest.mark.parametrize("count", [0, 1, 50])
def test_without_a_trigger_rounds_run_back_to_back_up_to_the_count(rt, count):
    assert rt.submit(rounds, schedule=Schedule(count=count)).result() == list(range(count))


def test_each_instance_keeps_its_own_copy_of_the_task(rt):
    class Keeper(Task):
        schedule = Schedule(count=3)

        def __init__(self):
            self.seen = []

        def run(self, ctx):
            self.seen.append(ctx.index)

        def teardown(self, ctx):
            ctx.report((ctx.size, self.seen))

    task = Keeper()
    assert sorted(rt.submit(task, instances=4).result()) == [(4, [i] * 3) for i in range(4)]
    assert task.seen == []


def test_count_caps_rounds_that_data_brings(rt, pair):
    def one_at_a_time(ctx):
        ctx.report(ctx.receive(limit=1))

    graph = pair(
        lambda ctx: [ctx.emit(n) for n in range(9)],
        one_at_a_time,
        receiving=Schedule(on_data=True, count=3),
    )
    assert rt.submit(graph).result() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "schedule", [Schedule(), Schedule(count=99), Schedule(every=0.001, on_data=True)]
)
def test_finish_overrides_every_schedule(rt, schedule):
    def third_is_last(ctx):
        if ctx.round == 2:
            ctx.finish()
        ctx.report(ctx.round)

    assert rt.submit(third_is_last, schedule=schedule).result() == [0, 1, 2]


def test_a_new_schedule_holds_from_the_next_round(rt):
    def change(ctx):
        ctx.report(ctx.trigger.timer)
        if ctx.round == 1:
            ctx.reschedule(Schedule(every=0.01, count=2))

    assert rt.submit(change, schedule=Schedule()).result() == [False, False, True, True]


def test_activated_tasks_take_turns_in_one_queue(transport):
    def stamp(ctx):
        ctx.report((time.perf_counter_ns(), ctx.index))

    with Runtime(nodes=1, threads=1, transport=transport) as rt:
        found = rt.submit(stamp, instances=3, schedule=Schedule(count=5)).result()
    assert [index for _, index in sorted(found)] == [0, 1, 2] * 5


def test_an_instance_never_runs_twice_at_once(transport, pair):
    class Alone(Task):
        schedule = Schedule(on_data=True, every=0.001)
        inside = total = 0

        def run(self, ctx):
            self.inside += 1
            self.total += len(ctx.receive())
            time.sleep(0.002)
            assert self.inside == 1
            self.inside -= 1
            if ctx.inputs_ended:
                ctx.report(self.total)

    graph = pair(lambda ctx: ctx.emit(1), Alone(), 4, sending=Schedule(every=0.001, count=30))
    with Runtime(nodes=2, threads=4, transport=transport) as rt:
        assert rt.submit(graph).result() == [120]


def test_data_that_arrives_during_a_round_brings_one_more(rt, pair, marks):
    def source(ctx):
        if ctx.round == 1:
            marks.wait("inside")
        if ctx.round < 2:
            ctx.emit(ctx.round)
        else:
            marks.set("sent")
            marks.wait("second")

    def target(ctx):
        ctx.report(ctx.receive())
        marks.set("second" if ctx.round else "inside")
        marks.wait("sent")

    assert rt.submit(pair(source, target, sending=Schedule(count=3))).result() == [[0], [1], []]


@pytest.mark.parametrize("every", [None, 0.001, 3600])
def test_a_data_driven_task_gets_one_last_round_and_ends(rt, pair, every):
    def target(ctx):
        ctx.report((ctx.inputs_ended, ctx.receive()))

    schedules = {"sending": Schedule(count=5), "receiving": Schedule(on_data=True, every=every)}
    *before, last = rt.submit(pair(lambda ctx: ctx.emit(ctx.round), target, **schedules)).result()
    assert last == (True, [])
    assert not any(ended for ended, _ in before)
    assert [n for _, batch in before for n in batch] == [0, 1, 2, 3, 4]


def test_all_takes_one_from_each_sender_that_has_not_ended_in_sender_order(rt, pair):
    def source(ctx):
        for n in range(ctx.index + 1):
            ctx.emit((ctx.index, n))

    graph = pair(source, lambda c: c.report(c.receive()), 3, receiving=Schedule(on_data="all"))
    assert rt.submit(graph).result() == [[(0, 0), (1, 0), (2, 0)], [(1, 1), (2, 1)], [(2, 2)], []]


def test_setup_cannot_emit(rt, pair):
    class Eager(Task):
        def setup(self, ctx):
            ctx.emit(1)

    with pytest.raises(TaskError, match="setup cannot emit"):
        rt.submit(pair(Eager(), rounds)).result()


@pytest.mark.parametrize(
    ("fail_in", "counts"), [("setup", [1, 0, 0]), ("run", [1, 1, 1]), ("teardown", [1, 1, 1])]
)
def test_teardown_runs_once_for_every_setup_that_succeeded(rt, marks, fail_in, counts):
    with pytest.raises(TaskError, match=f"ValueError: {fail_in}"):
        rt.submit(Diary(marks, fail_in)).result()
    assert [marks.count(name) for name in ("setup", "run", "teardown")] == counts


@pytest.mark.parametrize("gang", [False, True])
def test_teardown_runs_after_a_cancel(rt, marks, gang):
    job = rt.submit(Diary(marks), instances=4, gang=gang, schedule=Schedule(every=0.01))
    marks.wait("setup", 4)
    job.cancel()
    with pytest.raises(Cancelled):
        job.result()
    assert marks.count("teardown") == 4


def test_closing_the_runtime_tears_down_the_jobs_that_still_run(rt, marks):
    job = rt.submit(Diary(marks), instances=3, schedule=Schedule(every=3600))
    marks.wait("setup", 3)
    rt.close()
    assert marks.count("teardown") == 3
    with pytest.raises(Cancelled, match="closed"):
        job.result()


def test_a_seed_fixes_a_different_generator_for_each_instance(rt):
    graph = Graph()
    for _ in range(2):
        graph.add(lambda ctx: ctx.report(ctx.rng.random()), 3)
    first, again, other = (sorted(rt.submit(graph, seed=seed).result()) for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 12
