import ctypes
import os
import signal
import time

import numpy as np
import psutil
import pytest

from granules import Graph, NodeLost, Schedule


@pytest.fixture(scope="module")
def servers(serve_module):
    return serve_module(), serve_module()


def pids(rt):
    return rt.bsp(lambda ctx: ctx.allgather(os.getpid()), size=2, placement=[0, 1])[0]


def dormant(rt):
    return rt.submit(lambda ctx: None, instances=2, schedule=Schedule(every=3600))


def hog(seconds):
    """Computes in one call of C that holds the GIL for at least that long."""
    count = 1_000_000
    while True:
        began = time.monotonic()
        sum(range(count))
        if (took := time.monotonic() - began) > seconds:
            return
        count = int(count * 1.2 * seconds / took)


def test_a_killed_node_is_named_and_replaced_with_the_shared_arrays(servers, connect):
    with connect(*servers) as rt:
        shared, (kept, doomed), job = rt.share(np.ones(1000)), pids(rt), dormant(rt)
        os.kill(doomed, signal.SIGKILL)
        name = rf"node 1 at {servers[1].address} \(pid {doomed}\)"
        with pytest.raises(NodeLost, match=f"{name} (was killed by SIGKILL|closed its link|could)"):
            job.result(30)
        assert pids(rt)[0] == kept
        assert rt.bsp(lambda ctx: ctx.allreduce(shared.sum()), size=2) == [2000, 2000]


def test_a_frozen_node_is_lost_and_ended(servers, connect, eventually):
    with connect(*servers, node_timeout=2) as rt:
        frozen, job = psutil.Process(pids(rt)[1]), dormant(rt)
        frozen.suspend()
        with pytest.raises(NodeLost, match=f"node 1 at {servers[1].address} .* silent"):
            job.result(30)
        eventually(lambda: not frozen.is_running())
        assert frozen.pid not in pids(rt)


def test_a_node_busy_in_c_is_not_lost_though_data_backs_up_towards_it(servers, connect):
    def member(ctx):
        ctx.sync()
        if ctx.index:
            hog(4)
        else:
            time.sleep(0.2)
            ctx.send(1, np.ones(4_000_000))
        return sum(array.sum() for array in ctx.sync())

    with connect(*servers, node_timeout=2) as rt:
        assert rt.bsp(member, size=2) == [0, 4_000_000]


def test_a_node_that_calls_another_and_then_holds_the_gil_for_long_is_not_lost(servers, connect):
    def source(ctx):
        ctx.emit(np.ones(100_000))  # the first frame, so the link has only begun to open
        ctypes.PyDLL(None).sleep(12)

    def target(ctx):
        for array in ctx.receive():
            ctx.report(array.sum())

    graph = Graph()
    graph.connect(graph.add(source, placement=0), graph.add(target, placement=1))
    with connect(*servers, node_timeout=60) as rt:
        assert rt.submit(graph).result(60) == [100_000]


def test_a_host_that_is_only_paused_keeps_its_nodes(servers, python):
    source = f"""if True:
        import granules
        with granules.Runtime({[server.address for server in servers]}, node_timeout=2) as rt:
            job = rt.submit(lambda ctx: None, schedule=granules.Schedule(every=0.1), instances=2)
            print("running")
            input()
            job.stop()
            print(job.result())
    """
    host = python("-c", source)
    assert host.stdout.readline() == "running\n"
    host.send_signal(signal.SIGSTOP)
    time.sleep(3)
    host.send_signal(signal.SIGCONT)
    assert host.communicate("\n", timeout=30) == ("[]\n", "")


def test_jobs_go_on_without_a_machine_that_is_down_and_use_it_once_it_is_back(
    servers, serve, connect, eventually, caplog
):
    def machines_used():
        return len(set(rt.bsp(lambda ctx: ctx.allgather(os.getppid()), size=4)[0]))

    flaky = serve()
    with connect(servers[0], flaky) as rt:
        job = dormant(rt)
        flaky.process.kill()
        with pytest.raises(NodeLost, match=flaky.address):
            job.result(30)
        assert machines_used() == 1
        eventually(lambda: flaky.address in caplog.text)
        with pytest.raises(NodeLost, match="which is down"):
            rt.submit(lambda ctx: None, placement=flaky.address)
        serve(listen=flaky.address)
        eventually(lambda: machines_used() == 2)


def test_with_every_machine_down_a_submit_raises(serve, connect):
    server = serve()
    with connect(server) as rt:
        server.process.kill()
        server.process.wait()
        for _ in range(2):
            with pytest.raises(NodeLost, match=server.address):
                rt.submit(lambda ctx: time.sleep(10)).result()
