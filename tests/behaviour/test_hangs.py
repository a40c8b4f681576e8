import asyncio
import ctypes
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from granules import (
    Cancelled,
    Checkpoint,
    GranulesError,
    Graph,
    GraphError,
    Runtime,
    Schedule,
    Task,
    TaskError,
    dataset,
)
from granules.host.jobs import looking, lookout
from granules.host.recovery import pause
from granules.operators import Map, Retry, Tumbling, Windows
from granules.plugin import Observer
from granules_plugins.observers.prometheus import PrometheusObserver

NAMED = r"round 0 of stuck\[0\] on node \d has run for [\d.]+ s, at .*\.py:\d+ in \w+"


def stuck_until(marks):
    def stuck(ctx):
        marks.set("stuck")
        marks.wait("free")

    return stuck


def test_stacks_show_rounds_that_wait_on_a_lock_a_socket_or_their_gang_or_compute(
    rt, marks, eventually
):
    def member(ctx):
        def release(how):
            threading.Thread(target=lambda: (marks.wait("free"), how())).start()

        if ctx.index == 0:
            release((event := threading.Event()).set)
            event.wait()
        elif ctx.index == 1:
            ours, theirs = socket.socketpair()
            with ours:
                release(theirs.close)
                ours.recv(1)
        elif ctx.index == 3:
            marks.wait("compute")  # as no round starts behind one that computes
            sum(iter(lambda: "free" not in marks, False))
        ctx.sync()

    def lines():
        stacks = sorted(job.stacks(), key=lambda stack: stack.index)
        return [stack.frames[0].code[:9] for stack in stacks if stack.frames]

    job = rt.submit(member, instances=4, gang=True)
    eventually(lambda: len(lines()) == 4)
    marks.set("compute")
    eventually(lambda: lines() == ["event.wai", "ours.recv", "ctx.sync(", "sum(iter("])
    assert rt.jobs == [job]
    eventually(lambda: [stack.index for stack in job.stacks() if stack.waits] == [2])
    [locked] = [stack for stack in job.stacks() if stack.index == 0]
    assert (locked.stage, locked.what, locked.line.code) == ("member", "round 0", "event.wait()")
    assert "threading.py" in str(locked) and "    ours.recv(1)\n" in f"{job.stacks()}\n"
    marks.set("free")
    job.result()
    assert (rt.jobs, job.stacks(), job.stats().oldest_round) == ([], [], 0)


@pytest.mark.posix("a signal that asks for stacks")
def test_a_node_whose_gil_is_held_is_read_from_outside_and_its_round_times_out(
    monkeypatch, eventually
):
    def hog(ctx):
        ctypes.PyDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)

    monkeypatch.setattr("granules.host.jobs.run.GRACE", 0.1)
    with Runtime(nodes=1) as rt:
        job = rt.submit(hog, timeout=2)
        [stack] = eventually(lambda: [s for s in job.stacks() if s.what == looking.IN_C])
        assert (stack.stage, stack.index, stack.line.function) == ("hog", 0, "hog")
        assert re.match("A silent node.*PyDLL", job.explain())
        with pytest.raises(TaskError, match=r"timeout=2 has passed.*hog\[0\].*PyDLL"):
            job.result()
        assert rt.submit(lambda ctx: ctx.report("replaced")).result(30) == ["replaced"]


def test_a_hang_in_pickling_for_a_checkpoint_is_shown(marks, eventually, tmp_path):
    class Slow:
        def __getstate__(self):
            marks.wait("free")

    class Keep(Task):
        def run(self, ctx):
            self.slow = Slow()

    with Runtime(nodes=1, transport="inproc") as rt:
        saving = Checkpoint(tmp_path / "saved", 0.01)
        job = rt.submit(Keep(), schedule=Schedule(every=0.01), checkpoint=saving)
        eventually(lambda: "marks.wait" in str(job.stacks()) and "the saving" in str(job.stacks()))
        marks.set("free")
        job.suspend()


def test_explain_a_timeout_and_a_cancel_name_the_round_its_age_and_its_line(marks, eventually):
    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(stuck_until(marks))
        eventually(lambda: job.explain().startswith("A long round"))
        with pytest.raises(TimeoutError, match=NAMED):
            job.result(0.01)
        eventually(lambda: re.search(r"round 0 of stuck\[0\].*conftest.py", job.explain()))
        assert job.stats().bottleneck.stage == "stuck"
        assert (
            job.stats().to_dict()["stages"]["stuck"]["oldest"]["frames"][0]["function"] == "stuck"
        )
        job.cancel()
        time.sleep(0.2)
        marks.set("free")
        with pytest.raises(Cancelled, match=NAMED):
            job.result()
        with pytest.raises(TimeoutError, match=r"<lambda>\[0\].*in <lambda>"):
            rt.bsp(lambda ctx: time.sleep(0.5), size=1, timeout=0.2)


def test_explain_names_the_member_that_a_gang_waits_for_after_many_supersteps(marks, eventually):
    def member(ctx):
        for _ in range(150):
            ctx.sync()
        if ctx.index == 1:
            marks.wait("free")
        ctx.sync()

    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.start_bsp(member, size=2)
        eventually(lambda: job.explain().startswith("A long round: round 0 of member[1]"))
        marks.set("free")


def test_a_timeout_fails_the_round_that_keeps_its_gang_waiting_and_spares_short_rounds(rt):
    def member(ctx):
        time.sleep(0.6 if ctx.index == 1 and ctx.round == 12 else 0.03)
        ctx.sync()

    job = rt.submit(member, instances=2, gang=True, schedule=Schedule(count=20), timeout=0.3)
    with pytest.raises(TaskError, match=r"timeout=0.3 .*member\[1\].*time.sleep") as caught:
        job.result()
    assert (caught.value.index, caught.value.round) == (1, 12)
    assert isinstance(caught.value.__cause__, TimeoutError)
    with pytest.raises(GraphError, match="more than 0"):
        Graph().add(member, timeout=0)


@pytest.mark.parametrize("method", ["setup", "restored", "upgraded", "teardown"])
def test_a_timeout_ends_a_hang_in_any_method_of_a_task(method, tmp_path):
    def hang(self, *_):
        time.sleep(0.6)

    class Main(Task):
        def __init__(self, version):
            self.version = version

        def run(self, ctx):
            pass

    def submit(version, timeout):
        saved = Checkpoint(tmp_path, upgrade=True)
        schedule = Schedule(on_data=True)
        return rt.submit(Main(version), schedule=schedule, timeout=timeout, checkpoint=saved)

    with Runtime(nodes=1, transport="inproc") as rt:
        submit(1, None).suspend(30)
        setattr(Main, method, hang)
        with pytest.raises(TaskError, match=r"timeout=0.2 .* of Main\[0\].*time.sleep") as caught:
            job = submit(2, 0.2)
            job.stop()
            job.result(30)
    assert isinstance(caught.value.__cause__, TimeoutError)


def test_a_timeout_does_not_count_the_loading_of_a_checkpoint(tmp_path):
    class Heavy:
        def __reduce__(self):
            return time.sleep, (1.5,)

    class Main(Task):
        def run(self, ctx):
            ctx.state("state").setdefault("key", Heavy())
            ctx.report("ran")

    with Runtime(nodes=1, transport="inproc") as rt:
        for timeout in None, 1:
            saved, schedule = Checkpoint(tmp_path, 0.01), Schedule(every=0.01)
            job = rt.submit(Main(), schedule=schedule, timeout=timeout, checkpoint=saved)
            next(iter(job))
            job.checkpoint(30)
            job.suspend(30)
            assert job.state == "suspended"


def test_a_resident_gangs_timeout_limits_its_setup():
    class Model:
        def setup(self, ctx):
            for _ in range(1000):
                time.sleep(0.01)
                ctx.sync()

    with (
        Runtime(nodes=1, transport="inproc") as rt,
        pytest.raises(GranulesError, match=r"setup\(\) of Model\[\d\]"),
    ):
        rt.gang(Model(), size=2, timeout=0.2)


def test_a_resident_gangs_timeout_limits_each_call_and_not_the_time_between():
    class Model:
        def nap(self, ctx, seconds):
            time.sleep(seconds)

    with Runtime(nodes=1, transport="inproc") as rt:
        gang = rt.gang(Model(), size=1, timeout=0.2)
        time.sleep(0.3)
        [job] = rt.jobs
        assert job.stacks() == []
        gang.call("nap", 0)
        gang.call("nap", 0.5)  # which ends within a cancel's grace
        with pytest.raises(TaskError, match=r"nap\(\) of Model\[0\]"):
            job.result()


def test_a_checkpoint_that_stays_put_off_keeps_saying_so_and_observers_get_the_ages(
    marks, tmp_path, monkeypatch, eventually, caplog
):
    monkeypatch.setattr(pause, "FIRST_PATIENCE", 0.05)
    monkeypatch.setattr(pause, "FIRST_REMINDER", 0.05)
    events, registry = [], CollectorRegistry()

    class Ages(Observer):
        stats_every = 0.05
        on_event = staticmethod(events.append)

    def details(kind):
        return [event.detail for event in events if event.kind == kind]

    with PrometheusObserver(registry) as metrics, Runtime(nodes=1, transport="inproc") as rt:
        saving = Checkpoint(tmp_path / "saved", every=0.1)
        job = rt.submit(stuck_until(marks), checkpoint=saving, observer=[Ages(), metrics])
        eventually(lambda: len(details("checkpoint put off")) >= 3)
        assert caplog.text.count("conftest.py") >= 3
        eventually(lambda: any(s.oldest_round > 0.2 < s.checkpoint_age for s in details("stats")))
        for name in "oldest_round", "checkpoint_age":
            assert registry.get_sample_value(f"granules_{name}_seconds") > 0.2
        with pytest.raises(TimeoutError, match=NAMED):
            job.suspend(0.01)
        marks.set("free")
        job.result()
        assert job.stats().checkpoints > 0


@pytest.mark.parametrize("silent", ["partition", "sender"])
def test_explain_names_what_holds_a_watermark_back(silent, tmp_path, eventually):
    def forward(ctx):
        ctx.emit_many(ctx.read("rows"), key=lambda row: 0)

    for name, last in ("busy", 500), ("quiet", 2 if silent == "partition" else 500):
        Path(tmp_path, f"{name}.jsonl").write_text(f'{{"at": 1}}\n{{"at": {last}}}\n')
    rows = dataset("jsonl", tmp_path / "*.jsonl", follow=True, time="at")
    graph = Graph()
    windows = graph.add(Windows(Tumbling(10), time="at", start=list, fold=list.append), name="w")
    graph.connect(graph.add(forward, datasets={"rows": rows}), windows, route="key")
    if silent == "sender":
        graph.connect(graph.add(print, name="mute", schedule=Schedule(every=1e4)), windows, "key")
    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(graph)
        culprit = "quiet.jsonl" if silent == "partition" else "the sender mute[0]"
        held = f"A watermark is held back: the windows or timers of 'w' .*{re.escape(culprit)}"
        eventually(lambda: re.match(held, job.explain()))
        eventually(lambda: job.stats().stages["forward"].watermark in (2, 500))


@pytest.mark.parametrize(("idle", "last", "stalls"), [(None, 500, 1), (3600, 500, 0), (None, 2, 0)])
def test_windows_that_a_silent_partition_keeps_open_are_logged_once(
    idle, last, stalls, monkeypatch, caplog, eventually
):
    def forward(ctx):
        ctx.emit_many(ctx.read("rows"), key=lambda _: 0)

    monkeypatch.setattr(lookout, "STALL", 0.04)
    rows, graph = dataset("stream", "t", time=float, idle=idle), Graph()
    windows = graph.add(Windows(Tumbling(10), float, list, list.append), name="w")
    graph.connect(graph.add(forward, 2, datasets={"rows": rows}), windows, route="key")
    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(graph)
        for value in 1, last:
            rt.stream("t").publish(value, key="only")
        eventually(lambda: job.stats().stages["w"].holdback and len(caplog.messages) >= stalls)
        time.sleep(0.15)
        job.stop()
        assert not any(window.late for window in job.result(30))
    named = r"'w' .* partition '\d' of dataset 'rows' in forward\[\d\].* idle="
    assert [bool(re.search(named, message)) for message in caplog.messages] == [True] * stalls


@pytest.mark.parametrize("kind", ["plain", "async", "lambda", "blocking"])
def test_a_call_of_map_that_hangs_is_named_with_its_age_and_its_line(kind, marks, eventually):
    def plain(record):
        marks.wait("free") if record else None

    async def inner():
        await asyncio.Event().wait()

    async def waiting(record):
        await inner() if record else None

    async def blocking(record):
        plain(record)

    fn = {"plain": plain, "async": waiting, "lambda": lambda r: waiting(r), "blocking": blocking}
    function = "inner" if kind in ("async", "lambda") else "plain"
    named = r"a call of stuck\[0\] on node \d has run for [\d.]+ s, at .*\.py:\d+ in \w+"
    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit_many([0, 0, 1]))
    graph.connect(source, graph.add(Map(fn[kind], concurrency=3), name="stuck", timeout=30))
    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(graph)
        eventually(lambda: job.explain().startswith("A long call: a call of stuck[0]"))
        eventually(lambda: len(job.stacks()) == 1 and f"in {function}" in str(job.stacks()))
        [stack] = job.stacks()
        assert stack.line.file.endswith(("test_hangs.py", "conftest.py"))
        assert 0 < stack.age <= job.stats().oldest_round
        job.stop()
        with pytest.raises(TimeoutError, match=named):
            job.result(0.01)
        job.cancel()
        with pytest.raises(Cancelled, match=named):
            job.result()
        marks.set("free")
        assert job.stacks() == []


def test_a_map_shows_no_call_that_has_ended_or_timed_out(marks, eventually):
    def call(record):
        marks.set(f"called {record}")
        marks.wait("free") if record else 1 / 0

    graph = Graph()
    retrying = Map(call, Retry(1, backoff=1000), timeout=0.05, concurrency=2)
    graph.connect(graph.add(lambda ctx: ctx.emit_many([0, 1])), graph.add(retrying))
    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(graph)
        eventually(lambda: "called 0" in marks and "called 1" in marks and not job.stacks())
        marks.set("free")
        job.cancel()


@pytest.mark.posix("a SIGTERM that can be handled")
@pytest.mark.parametrize(
    ("stage", "flags", "what"),
    [
        ("graph.add(stuck)", ["--checkpoint", "saved"], "round 0"),
        (
            "graph.add(Map(stuck), name='stuck', datasets={'in': dataset('text', 'app.py')})",
            [],
            "a call",
        ),
    ],
    ids=["round", "call"],
)
def test_sigterm_ends_granules_run_although_work_is_stuck(host, tmp_path, stage, flags, what):
    Path(tmp_path, "app.py").write_text(
        "import threading\nfrom granules import Graph, dataset\n"
        "from granules.operators import Map\ngraph = Graph()\n"
        f"def stuck(ctx):\n    print('stuck')\n    threading.Event().wait()\n{stage}\n"
    )
    process = host(f"""
        import runpy, sys
        from granules_apps.commands import run
        run.STUCK = 0.3
        sys.argv[1:] = ["run", "app.py", "--nodes", "1", *{flags}]
        runpy.run_module("granules_apps", run_name="__main__")
    """)
    assert process.stdout.readline() == "stuck\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGTERM)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert f"cancelled; {what} of stuck[0]" in errors and "app.py:7 in stuck" in errors


def test_reading_stacks_beside_garbage_that_holds_a_thread_local_does_not_deadlock(output):
    source = """
        import faulthandler, gc, threading
        from granules.plugin.system import current_frames

        def look():  # a new frame has no object yet, so reading it allocates one
            return len(current_frames())

        faulthandler.dump_traceback_later(20, exit=True)
        for threshold in range(1, 30):
            gc.set_threshold(threshold)
            for _ in range(50):
                garbage = [threading.local()]
                garbage.append(garbage)
                del garbage
                look()
        print(gc.isenabled())
    """
    assert output(source) == ["True"]


@pytest.mark.skipif(getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs no GIL")
@pytest.mark.parametrize("transport", ["inproc", "shm"])
@pytest.mark.parametrize(("first", "then"), [("sys", "sys"), ("pyarrow", "sys"), ("sys", "pandas")])
def test_instances_may_all_make_pyarrows_first_conversion_at_once(output, transport, first, then):
    source = f"""
        import numpy, sys, {first}
        from granules import Runtime

        def member(ctx):
            import {then}, pyarrow
            column = pyarrow.Array.from_buffers(pyarrow.int8(), 2, [None, pyarrow.py_buffer(b"ab")])
            ctx.sync()
            pyarrow.chunked_array([column]).to_numpy()
            import pandas
            return pyarrow.array(pandas.Series([2, 3], index=[1, 0]))[0].as_py()

        finders = list(sys.meta_path)
        with Runtime(1, transport={transport!r}, threads=4) as rt:
            print(rt.bsp(member, size=4))
        print([one for one in sys.meta_path if "granules" in repr(one) and one not in finders])
    """
    assert output(source) == ["[2, 2, 2, 2]", "[]"]
