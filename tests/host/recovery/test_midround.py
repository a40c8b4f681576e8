"""`ctx.checkpoint` and `ctx.restore`: a gang goes on from the middle of a round."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from granules import CheckpointError, Graph, NodeLost, Runtime, Schedule, Task, TaskError, dataset

STEPS = 6


def save(ctx, scene, state):
    """Calls `checkpoint` until the folder surely has this state."""
    if scene is None:
        return ctx.checkpoint(state)
    seen = scene.numbers()[-1]
    while ctx.allreduce(int(scene.numbers()[-1] < seen + 2), "max"):
        ctx.checkpoint(state)
        time.sleep(0.002)


def relax(ctx, start, scene=None):
    """Has effects, letters and draws on both sides of `restore`. It crashes after steps 2 and 4."""
    ctx.report(("begun", ctx.index))
    ctx.write("out", [f"begun {ctx.index}"])
    scale = ctx.rng.random() + len(ctx.load("in")) + start.sum()
    row, after = ctx.split(ctx.index % 2), (ctx.index + 1) % ctx.size
    ctx.send(after, scale)
    step, x = ctx.restore((0, start[1:]))
    if scene and ctx.index == 0:
        scene.note("from", str(step))
    while step < STEPS:
        x += sum(np.sum(letter) for letter in ctx.sync()) / 1e5 + row.allreduce(scale)
        ctx.send(after, ctx.rng.random())
        ctx.send(after, ctx.rng.random(50_000))
        ctx.report((step, ctx.index))
        ctx.write("out", [f"{step} {ctx.index}"])
        step += 1
        if step in (2, 4):
            save(ctx, scene, (step, x))
        if scene and step in (3, 5) and ctx.index == 0:
            scene.crash(f"crashed {step}")
    return x.tobytes()


def run(rt, folder, name, *args, **options):
    (folder / "in.txt").write_text("a\nb\nc\nd\n")
    datasets = {
        "in": dataset("text", folder / "in.txt"),
        "out": dataset("text", folder / name, mode="append"),
    }
    reports = []
    options |= {"size": 3, "seed": 1, "datasets": datasets, "on_report": reports.append}
    values = rt.bsp(relax, np.ones(4), *args, timeout=100, **options)
    lines = sorted((folder / name).read_text().splitlines())
    return values, sorted(reports, key=str), lines


def test_lost_nodes_change_no_bit_and_repeat_no_effect(rt, scene):
    expected = run(rt, scene.folder, "plain")
    assert len(expected[1]) == len(expected[2]) == 3 * (STEPS + 1)
    saving = scene.checkpoint(restarts=1)  # a saved step is progress
    assert run(rt, scene.folder, "lost", scene, checkpoint=saving) == expected
    assert scene.notes("from") == "024"


def test_a_killed_host_goes_on_from_the_saved_step(local, scene):
    here = os.path.dirname(__file__)
    script = (
        f"import sys, pathlib, granules; sys.path.insert(0, {here!r})\n"
        "import conftest, test_midround as test\n"
        f"scene = conftest.Scene(pathlib.Path({str(scene.folder)!r}))\n"
        "with granules.Runtime(2, transport='inproc') as rt:\n"
        "    found = test.run(rt, scene.folder, 'out', scene, checkpoint=scene.checkpoint())\n"
        "print(found[::2])"
    )
    runs = [subprocess.run([sys.executable, "-c", script], stdout=-1, text=True) for _ in range(3)]
    assert [abs(one.returncode) for one in runs] == [9, 9, 0] and scene.notes("from") == "024"
    assert runs[2].stdout.strip() == str(run(local, scene.folder, "plain")[::2])


def test_each_round_has_its_own_state_among_other_stages(rt, scene):
    class Middle(Task):
        schedule = Schedule(count=3)
        begun = 0

        def run(self, ctx):
            self.begun += 1
            draw = ctx.rng.random()
            ctx.emit(("begun", ctx.round, ctx.index))
            step, got = ctx.restore((0, []))
            while step < 2:
                while not (taken := ctx.receive(limit=1)):
                    time.sleep(0.002)
                step, got = step + 1, got + taken
                ctx.emit((step, ctx.round, ctx.index, self.begun, draw, got))
                if (ctx.round, step) == (1, 1):
                    save(ctx, scene if self.crashes else None, (step, got))
                elif self.crashes and (ctx.round, ctx.index) == (1, 0):
                    scene.crash()

    def source(ctx):
        for number in range(6):
            ctx.emit(number)

    def sink(ctx):
        for value in ctx.receive():
            ctx.report(value)

    def results(**options):
        graph, middle = Graph(), Middle()
        middle.crashes = bool(options)
        gang = graph.add(middle, instances=2, gang=True)
        graph.connect(graph.add(source), gang, route="broadcast")
        graph.connect(gang, graph.add(sink))
        return sorted(rt.submit(graph, seed=1, **options).result(100), key=str)

    expected = results()
    assert len(expected) == 18
    assert results(checkpoint=scene.checkpoint()) == expected and scene.notes("crashed")


def test_a_suspended_round_goes_on_and_publishes_once(local, scene):
    def count(ctx):
        ctx.publish("steps", "begun")
        if not (step := ctx.restore(0)):
            ctx.publish("steps", "first")
        while not ctx.allreduce(len(scene.notes("go")), "min"):
            ctx.checkpoint(1)
            scene.note("waiting")
            time.sleep(0.002)
        ctx.publish("steps", "last")
        return step

    def listen(ctx):
        for value in ctx.read("in"):
            ctx.report(value)

    listener = local.submit(listen, datasets={"in": dataset("stream", "steps")})
    job = local.start_bsp(count, size=1, checkpoint=scene.checkpoint(3600))
    scene.wait("waiting")
    job.suspend(60)
    scene.note("go")
    assert local.bsp(count, size=1, checkpoint=scene.checkpoint(3600)) == [1]
    local.stream("steps").close()
    assert listener.result(60) == ["begun", "first", "last"]


def test_a_program_that_is_run_again_gives_its_values_and_no_report_twice(local, scene):
    def member(ctx):
        ctx.report("early")
        resumed = ctx.restore(False)
        while not resumed:
            ctx.checkpoint(True)
        ctx.report("late")
        return ctx.index

    def leave(report):
        reports.append(report)
        if not scene.notes("left"):
            scene.note("left")
            raise KeyboardInterrupt

    reports = []
    job = local.start_bsp(member, size=2, checkpoint=scene.checkpoint())
    with pytest.raises(KeyboardInterrupt):
        job.returns(60, leave)
    job.suspend(60)
    for _ in range(2):
        assert local.bsp(member, size=2, on_report=leave, checkpoint=scene.checkpoint()) == [0, 1]
        assert sorted(reports) == ["early", "early", "late", "late"]


def test_saving_the_same_step_again_is_no_progress(scene):
    def stuck(ctx):
        ctx.restore()
        while not ctx.instance.life.paused:
            time.sleep(0.002)
        seen = scene.numbers()[-1]
        ctx.checkpoint(None)
        while scene.numbers()[-1] == seen and not ctx.instance.life.paused:
            time.sleep(0.002)
        os._exit(1)

    with Runtime(nodes=1) as rt, pytest.raises(NodeLost, match="used its 1 restarts"):
        rt.bsp(stuck, size=1, timeout=100, checkpoint=scene.checkpoint(restarts=1))


def test_with_no_folder_it_is_a_barrier_that_leaves_letters_alone(local):
    def member(ctx):
        ctx.send(1 - ctx.index, ctx.index)
        ctx.checkpoint("unused")
        return ctx.restore("default"), ctx.sync()

    assert local.bsp(member, size=2) == [("default", [1]), ("default", [0])]


def test_misuse_is_named(local, scene):
    def letters(ctx):
        ctx.restore()
        group = ctx.split(0)
        group.send(0, 1)
        while True:
            ctx.checkpoint(None)

    def lock(ctx):
        ctx.restore()
        while True:
            ctx.checkpoint(threading.Lock())

    cases = {
        "needs a ctx.restore before": lambda ctx: ctx.checkpoint(1),
        "called once in a round": lambda ctx: (ctx.restore(), ctx.restore()),
        "group's letters await": letters,
        "state given to ctx.checkpoint .* cannot be pickled": lock,
    }
    for number, (message, member) in enumerate(cases.items()):
        with pytest.raises((TaskError, CheckpointError), match=message):
            saving = type(scene)(scene.folder / str(number)).checkpoint()
            local.bsp(member, size=2, timeout=60, checkpoint=saving)
    with pytest.raises(TaskError, match="restore needs a gang"):
        local.submit(lambda ctx: ctx.restore()).result(60)

    graph = Graph()
    early = graph.add(lambda ctx: (ctx.receive(), ctx.restore()), gang=True, name="early")
    graph.connect(graph.add(lambda ctx: ctx.emit(1)), early)
    with pytest.raises(TaskError, match="took input before"):
        local.submit(graph, checkpoint=scene.checkpoint()).result(60)


def test_a_round_on_a_message_from_each_sender_goes_on_with_them(rt, scene):
    def member(ctx):
        if (got := ctx.restore()) is None:
            got = ctx.receive()
            save(ctx, scene, got)
        if got == [1, 1]:
            scene.crash()
        if got:
            ctx.report(got)

    graph = Graph()
    source = graph.add(lambda ctx: [ctx.emit(n) for n in range(3)], instances=2)
    graph.connect(source, graph.add(member, gang=True, schedule=Schedule(on_data="all")))
    assert rt.submit(graph, checkpoint=scene.checkpoint()).result(100) == [[0, 0], [1, 1], [2, 2]]
