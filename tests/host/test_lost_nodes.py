import itertools
import os
import signal
import socket
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from granules import Graph, NodeLost, Runtime, Schedule
from granules_plugins.launchers.process import ProcessLauncher
from granules_transports.shm.link import Outbound
from granules_transports.shm.ring import FRAME
from granules_transports.shm.transport import ShmTransport


@pytest.fixture
def rt():
    with Runtime(nodes=2) as runtime:
        yield runtime


def pids(rt):
    return rt.bsp(lambda ctx: ctx.allgather(os.getpid()), size=2, placement=[0, 1])[0]


def test_a_node_killed_while_idle_is_replaced(rt):
    for victim in (0, 1, 1):
        before = pids(rt)
        os.kill(before[victim], signal.SIGKILL)
        after = pids(rt)
        assert after[victim] != before[victim]
        assert after[1 - victim] == before[1 - victim]


@pytest.mark.parametrize("doing", ["computing", "syncing", "dormant"])
def test_a_node_killed_during_a_job_is_named_and_the_next_job_runs(rt, doing):
    def member(ctx):
        if ctx.index == 1:
            ctx.report(os.getpid())
        while doing != "dormant" and not ctx.cancelled:
            if doing == "syncing":
                ctx.sync()

    job = rt.submit(member, instances=2, gang=True, schedule=Schedule(every=3600, at_start=True))
    pid = next(iter(job))
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(NodeLost, match=rf"node 1 \(pid {pid}\) was killed by SIGKILL"):
        job.result(30)
    assert pid not in pids(rt)


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_node_killed_in_the_middle_of_a_transfer_delivers_nothing_torn(rt, victim):
    def source(ctx):
        ctx.emit(np.full(2_000_000, ctx.round))

    def target(ctx):
        for array in ctx.receive():
            ctx.report(array.min() == array.max())

    doomed = pids(rt)[victim]
    graph = Graph()
    sender = graph.add(source, schedule=Schedule(), placement=0)
    graph.connect(sender, graph.add(target, placement=1))
    with pytest.raises(NodeLost):
        for count, whole in enumerate(rt.submit(graph)):
            assert whole
            if count == 3:
                os.kill(doomed, signal.SIGKILL)
    assert doomed not in pids(rt)


def test_a_task_that_ends_its_process_loses_the_node(rt):
    with pytest.raises(NodeLost, match="exited with status 7"):
        rt.submit(lambda ctx: os._exit(7)).result()
    assert len(set(pids(rt))) == 2


def test_a_job_on_the_other_node_outlives_the_loss(rt):
    job = rt.submit(lambda ctx: ctx.report(1), schedule=Schedule(every=0.01), placement=0)
    with pytest.raises(NodeLost):
        rt.submit(lambda ctx: os._exit(1), placement=1).result()
    job.stop()
    assert set(job.result()) <= {1}
    assert job.state == "done"


def test_a_replacement_gets_the_shared_arrays(rt):
    shared = rt.share(np.ones(1000))
    os.kill(pids(rt)[1], signal.SIGKILL)
    assert rt.bsp(lambda ctx: shared.sum(), size=2) == [1000, 1000]


def test_a_frozen_node_is_lost_after_the_timeout(gone):
    with Runtime(nodes=2, node_timeout=2) as rt:
        frozen = psutil.Process(pids(rt)[1])
        job = rt.submit(lambda ctx: None, instances=2, schedule=Schedule(every=3600))
        frozen.suspend()
        with pytest.raises(NodeLost, match=r"node 1 .* silent"):
            job.result(60)
        assert gone([frozen])
        assert frozen.pid not in pids(rt)


def test_a_node_that_computes_in_c_with_the_gil_held_is_not_lost():
    def hog(ctx):
        count = 1_000_000
        while True:
            began = time.monotonic()
            sum(range(count))
            if (took := time.monotonic() - began) > 4:
                return "done"
            count = int(count * 5 / took)

    with Runtime(nodes=1, node_timeout=1) as rt:
        assert rt.bsp(hog, size=1) == ["done"]


def test_closing_ends_a_frozen_node(rt, gone):
    nodes = [psutil.Process(pid) for pid in pids(rt)]
    nodes[0].suspend()
    rt.close()
    assert gone(nodes)


def test_a_loss_and_a_greeting_that_are_noticed_together_are_both_handled(eventually):
    with closing(ShmTransport(0)) as reader, socket.socket(socket.AF_UNIX) as newcomer:
        name, token = reader.address
        with closing(ShmTransport(1)) as doomed:
            reader.connect(1, doomed.address)
            reader.send(1, b"opens the link")
            newcomer.connect(name)
            reader.wait(5)
            assert not reader.poll()
        Outbound(newcomer, token, 2, reader.segment).put(FRAME, b"hello")
        newcomer.send(b".")
        reader.wait(5)
        arrivals = []
        eventually(lambda: arrivals.extend(reader.poll()) or len(arrivals) == 2)
    assert {rank: frame for rank, frame, _ in arrivals} == {1: None, 2: b"hello"}


def test_the_runtime_takes_calls_while_a_node_is_being_launched():
    class Slow(ProcessLauncher):
        def launch(self, order):
            if next(launches) == 2:
                launching.set()
                assert go_on.wait(60)
            return super().launch(order)

    launches, launching, go_on = itertools.count(), threading.Event(), threading.Event()
    with Runtime(nodes=2, launcher=Slow()) as rt:
        other = rt.submit(lambda ctx: None, schedule=Schedule(on_data=True), placement=0)
        rt.submit(lambda ctx: os._exit(1), placement=1)
        assert launching.wait(60)
        other.stop()
        go_on.set()
        assert other.result(60) == []
        assert rt.submit(lambda ctx: ctx.report(1), placement=1).result(60) == [1]
