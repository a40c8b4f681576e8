import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from granules import CheckpointError, GranulesError, Graph, Schedule, Task, TaskError, dataset
from granules.operators import Tumbling, Windows


class Alarm(Task):
    def __init__(self, limit=80):
        self.limit, self.seen = limit, 0

    def run(self, ctx):
        for value in ctx.read("in"):
            self.seen += 1
            ctx.report((value, value > self.limit, self.seen))

    def get(self, name):
        return getattr(self, name)

    def put(self, name, value):
        setattr(self, name, value)


def lone(task, topic="t", **options):
    graph = Graph()
    graph.add(task, name="main", datasets={"in": dataset("stream", topic)}, **options)
    return graph


def feed(rt, job, *values):
    """Gives the reports that the values bring."""
    reports = iter(job)
    for value in values:
        rt.stream("t").publish(value)
    found = [next(reports) for _ in values]
    reports.close()
    return found


def get(job, name, stage="main", **where):
    return job.call(stage, "get", name, **where).result(30)


def test_a_threshold_takes_its_new_value_and_the_state_stays(local, upgrade):
    assert feed(local, upgrade.start(lone(Alarm(80))), 85) == [(85, True, 1)]
    assert feed(local, upgrade(lone(Alarm(90))), 85) == [(85, False, 2)]


def test_without_upgrade_the_refusal_says_how_to_go_on(local, scene):
    local.submit(lone(Alarm(80)), checkpoint=scene.checkpoint()).suspend(30)
    with pytest.raises(CheckpointError, match=r"'limit'.* was 80, and is 90. Pass upgrade=True"):
        local.submit(lone(Alarm(90)), checkpoint=scene.checkpoint())


def test_an_altered_attribute_is_refused_by_name_until_it_is_dropped(local, upgrade):
    job = upgrade.start(lone(Alarm(80)))
    feed(local, job, 1)
    job.call("main", "put", "limit", 70).result(30)
    with pytest.raises(CheckpointError, match=r"altered 'limit'.*upgraded.*drop=\['main'\]"):
        upgrade(lone(Alarm(90)))
    assert feed(local, upgrade.job, 75) == [(75, True, 2)]
    assert feed(local, upgrade(lone(Alarm(90)), drop=["main"]), 75) == [(75, False, 1)]


class Careful(Alarm):
    def __init__(self, limit, fails=False):
        super().__init__(limit)
        self.fails = fails

    def upgraded(self, ctx, old):
        if self.fails:
            raise ValueError("not like this")
        self.limit = min(self.limit, old["limit"])


def test_upgraded_decides_and_its_failure_leaves_the_old_graph(local, upgrade):
    job = upgrade.start(lone(Alarm(80)))
    feed(local, job, 1)
    job.call("main", "put", "limit", 70).result(30)
    with pytest.raises(TaskError, match="not like this"):
        upgrade(lone(Careful(90, fails=True)))
    assert feed(local, upgrade.job, 75) == [(75, True, 2)]
    assert feed(local, upgrade(lone(Careful(90))), 75) == [(75, True, 3)]


def test_a_drop_that_stays_in_the_program_acts_once(local, scene):
    job = local.submit(lone(Alarm()), checkpoint=scene.checkpoint())
    feed(local, job, 1, 2)
    for seen in 1, 2:
        job.suspend(30)
        job = local.submit(lone(Alarm()), checkpoint=scene.checkpoint(upgrade=True, drop="main"))
        assert feed(local, job, 5) == [(5, False, seen)]
    with pytest.raises(CheckpointError, match="unknown stage 'mian'"):
        job.update(lone(Alarm()), drop=["mian"])


class Folding(Task):
    def __init__(self, fold, factor):
        self.folds, self.factor, self.total = {"main": fold}, factor, 0

    def setup(self, ctx):
        self.double = 2 * self.factor

    def run(self, ctx):
        for value in ctx.read("in"):
            self.total = self.folds["main"](self.total, value)
            ctx.report((self.total, self.double))


def test_functions_in_attributes_and_what_setup_derives_are_renewed(local, upgrade):
    step = 100
    job = upgrade.start(lone(Folding(lambda total, value: total + value + step, 1)))
    assert feed(local, job, 1) == [(101, 2)]
    job = upgrade(lone(Folding(lambda total, value: total - value - step, 1)))
    assert feed(local, job, 3) == [(-2, 2)]
    assert feed(local, upgrade(lone(Folding(max, 5))), 7) == [(7, 10)]


def keeper(task_name, item_name, field):
    item = type(item_name, (), {field: 0})

    def run(self, ctx):
        for value in ctx.read("in"):
            self.items.append(item())
            ctx.state("items", list)["all"].append(item() if value else None)
            ctx.report([type(one).__name__ for one in self.items + ctx.state("items")["all"]])

    task = type(task_name, (Task,), {"run": run})()
    task.items = []
    return lone(task)


def test_renamed_classes_keep_their_objects_and_one_that_is_gone_is_named(local, upgrade):
    feed(local, upgrade.start(keeper("Keeper", "Point", "x")), 1)
    assert feed(local, upgrade(keeper("Holder", "Spot", "x")), 1) == [["Spot"] * 4]
    with pytest.raises(CheckpointError, match=r"class (Spot|Point)"):
        upgrade(keeper("Holder", "Other", "y"))
    assert feed(local, upgrade.job, 1) == [["Spot"] * 6]


def relay(ctx):
    for value in ctx.read("in"):
        ctx.emit(value)


class Writer(Task):
    def __init__(self):
        self.count = 0

    def run(self, ctx):
        for value in ctx.receive():
            self.count += 1
            ctx.write("out", [str(value)])
            ctx.report(value)


def negate(ctx):
    for value in ctx.receive():
        ctx.emit(-value)


def chain(*middle, backwards=False):
    graph, stages = Graph(), {"relay": (relay, {"in": dataset("stream", "t")})}
    stages |= {task.__name__: (task, {}) for task in middle}
    stages["writer"] = Writer(), {"out": dataset("text", "out.txt")}
    for name in reversed(stages) if backwards else stages:
        graph.add(stages[name][0], name=name, datasets=stages[name][1])
    for source, target in zip(stages, list(stages)[1:], strict=False):
        graph.connect(source, target)
    return graph


def test_stages_are_added_reordered_and_removed_and_each_row_is_written_once(local, upgrade):
    feed(local, upgrade.start(chain()), 1, 2)
    assert feed(local, upgrade(chain(negate, backwards=True)), 3) == [-3]
    assert feed(local, upgrade(chain()), 4) == [4]
    upgrade.job.checkpoint(30)
    assert Path("out.txt").read_text().split() == ["1", "2", "-3", "4"]
    alone = lone(Alarm(), "other")
    with pytest.raises(CheckpointError, match=r"'writer' is gone.*'count'.*drop=\['writer'\]"):
        upgrade(alone)
    with pytest.raises(CheckpointError, match=r"its stream may hold.*drop=\['relay'\]"):
        upgrade(alone, drop=["writer"])
    assert get(upgrade(alone, drop=["writer", "relay"]), "seen") == 0
    assert len(list(Path("saved").glob("stream-*"))) == 1


def tick(ctx):
    ctx.report(ctx.round)


def ticking(every, count):
    graph = Graph()
    graph.add(tick, schedule=Schedule(every=every, count=count, at_start=True))
    return graph


def test_a_new_schedule_goes_on_from_the_round(upgrade):
    job = upgrade.start(ticking(3600, 100))
    assert next(iter(job)) == 0
    assert upgrade(ticking(0.001, 4)).result(30) == [1, 2, 3]


def test_a_new_input_for_a_stage_that_has_ended_is_refused(local, upgrade):
    def graph(connected):
        new = lone(Alarm())
        new.add(tick)
        if connected:
            new.connect("main", "tick")
        return new

    assert next(iter(upgrade.start(graph(False)))) == 0
    upgrade.job.checkpoint(30)
    with pytest.raises(CheckpointError, match=r"'tick' have ended.*drop=\['tick'\]"):
        upgrade(graph(True))
    job = upgrade(graph(True), drop=["tick"])
    local.stream("t").close()
    assert job.result(30) == [0]


def test_another_input_is_read_anew_only_if_that_is_asked_for(local, upgrade):
    def graph(path):
        new = Graph()
        new.add(Alarm(), name="main", datasets={"in": dataset("jsonl", path, follow=True)})
        return new

    Path("a").write_text("1\n")
    Path("b").write_text("2\n")
    assert next(iter(upgrade.start(graph("a")))) == (1, False, 1)
    with pytest.raises(CheckpointError, match=r"drop=\['main.in'\]"):
        upgrade(graph("b"))
    assert next(iter(upgrade(graph("b"), drop=["main.in"]))) == (2, False, 2)


def test_an_input_is_not_read_again_because_its_stage_has_another_name(upgrade):
    def graph(name):
        new = Graph()
        bound = {"in": dataset("jsonl", "a", follow=True)}
        new.add(lambda ctx: ctx.report(ctx.read("in")), name=name, datasets=bound)
        return new

    Path("a").write_text("1\n")
    assert next(iter(upgrade.start(graph("first")))) == [1]
    with pytest.raises(CheckpointError, match="'in' of stage 'first' would be read again"):
        upgrade(graph("second"))


def test_a_stopped_service_goes_on_under_a_new_graph(local, scene):
    job = local.submit(lone(Alarm(80)), checkpoint=scene.checkpoint())
    feed(local, job, 1)
    job.stop()
    job.result(30)
    job = local.submit(lone(Alarm(0)), checkpoint=scene.checkpoint(upgrade=True))
    assert feed(local, job, 5) == [(5, True, 2)]


class Slow(Alarm):
    def __init__(self, scene, crashes=False):
        super().__init__(0)
        self.scene, self.crashes = scene, crashes

    def upgraded(self, ctx, old):
        self.scene.note("upgrading")
        self.scene.crash() if self.crashes else self.scene.wait("go on")
        self.seen += 100


def test_calls_and_values_that_come_during_an_update_reach_the_new_graph(local, scene):
    job = local.submit(old := lone(Alarm()), checkpoint=scene.checkpoint(3600))
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(job.update, lone(Slow(scene)))
        scene.wait("upgrading")
        local.stream("t").publish(5)
        limit = job.call(old.stages[0], "get", "limit")
        scene.note("go on")
        updating.result(30)
    assert limit.result(30) == 0
    job.checkpoint(30)
    assert next(iter(job)) == (5, True, 101)
    assert job.stats().stages


def test_an_update_that_takes_too_long_is_given_up(local, scene):
    job = local.submit(old := lone(Alarm()), checkpoint=scene.checkpoint())
    with pytest.raises(TimeoutError, match="given up"):
        job.update(lone(Slow(scene)), timeout=0.3)
    scene.note("go on")
    assert get(job, "limit") == 80
    assert job.graph is old


@pytest.mark.parametrize("stuck", ["round 0", "setup"])
def test_an_update_that_times_out_names_what_it_waited_for(local, scene, stuck):
    class Stuck(Alarm):
        def setup(self, ctx):
            self.hang("setup", self.limit == 90)

        def run(self, ctx):
            ctx.read("in")
            self.hang("round 0", True)

        def hang(self, where, now):
            if now and where == stuck:
                scene.note("stuck")
                scene.wait("go on")

    job = local.submit(lone(Stuck()), checkpoint=scene.checkpoint())
    local.stream("t").publish(1)
    if stuck != "setup":
        scene.wait("stuck")
    message = ""
    for limit in 0.2, 2, 20:  # a busy machine may need longer to get as far as the setup
        with pytest.raises(TimeoutError, match="given up") as caught:
            job.update(lone(Stuck(90)), timeout=limit)
        if "in wait" in (message := str(caught.value)):
            break
    scene.note("go on")
    assert re.search(rf"{stuck} of main\[0\] on node \d has run for .* at .*\.py:\d+", message)
    assert get(job, "limit") == 80


def test_an_update_outlasts_the_loss_of_a_node(rt, scene):
    job = rt.submit(lone(Alarm()), checkpoint=scene.checkpoint())
    feed(rt, job, 1)
    job.update(lone(Slow(scene, crashes=True)), timeout=30)
    assert scene.notes("upgrading") == ".."
    assert feed(rt, job, 5) == [(5, True, 102)]


def test_only_a_running_job_with_checkpoints_is_updated(local, scene):
    job = local.submit(lone(Alarm()))
    for act in job.checkpoint, lambda: job.update(lone(Alarm(1))):
        with pytest.raises(GranulesError, match="submitted with checkpoint="):
            act()
    job = local.submit(tick, checkpoint=scene.checkpoint())
    job.result(30)
    with pytest.raises(GranulesError, match="has ended"):
        job.update(tick)


def test_windows_take_a_new_fold_and_a_new_size_with_their_open_windows(local, upgrade):
    def graph(fold, size, length=10):
        new = Graph()
        rows = dataset("stream", "t", time="at")
        new.add(by_sensor, datasets={"in": rows})
        new.add(Windows(Tumbling(length), time="at", start=int, fold=fold), size)
        new.connect("by_sensor", "Windows", "key")
        return new

    def publish(at):
        local.stream("t").publish_many([{"sensor": n, "at": at} for n in range(4)])

    job = upgrade.start(graph(lambda total, row: total + 1, 2))
    publish(1)
    while job.stats().edges[0].received < 4:
        job.checkpoint(30)
    with pytest.raises(CheckpointError, match="cannot be upgraded"):
        upgrade(graph(lambda total, row: total + 1, 2, length=20))
    job = upgrade(graph(lambda total, row: total + 100, 3))
    publish(2)
    local.stream("t").close()
    assert sorted((one.key, one.value) for one in job.result(30)) == [(n, 101) for n in range(4)]


def by_sensor(ctx):
    for row in ctx.read("in"):
        ctx.emit(row, key=row["sensor"])


class Client(Alarm):
    def __init__(self, secret):
        super().__init__()
        self.password, self.settings = secret, {"url": f"db://me:{secret}@here/a", "retries": 3}

    def setup(self, ctx):
        self.login = {"password": self.password}

    def run(self, ctx):
        self.settings["retries"] += 1
        super().run(ctx)


def test_credentials_in_a_task_may_change_and_are_never_stored(local, scene, caplog):
    caplog.set_level("DEBUG")
    for seen, secret in enumerate(["hush-1", "hush-2"], 1):
        job = local.submit(lone(Client(secret)), checkpoint=scene.checkpoint())
        assert feed(local, job, 1) == [(1, False, seen)]
        assert get(job, "login") == {"password": secret}
        assert secret in get(job, "settings")["url"]
        assert get(job, "settings")["retries"] >= 3 + seen
        job.suspend(30)
    other = Client("hush-3")
    other.settings["url"] += "b"
    with pytest.raises(CheckpointError, match="'settings'") as refusal:
        local.submit(lone(other), checkpoint=scene.checkpoint())
    local.submit(
        lone(Client("hush-4"), schedule=Schedule(every=9)),
        checkpoint=scene.checkpoint(upgrade=True),
    ).suspend(30)
    stored = b"".join(file.read_bytes() for file in scene.saved.rglob("*") if file.is_file())
    assert b"hush" not in stored + str(refusal.value).encode() + caplog.text.encode()
