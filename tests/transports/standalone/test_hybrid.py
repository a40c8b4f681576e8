"""Three machines on loopback, of two, two and one nodes."""

import os
import socket
import struct
import time
from contextlib import suppress

import numpy as np
import pytest

from granules import GranulesError, Graph, GraphError, Runtime, Schedule, Task, TaskError

MB = 1 << 20
SCATTERED = [0, 2, 4, 1, 3, 0, 4]


@pytest.fixture(scope="module")
def servers(serve_module):
    return [serve_module(nodes=nodes) for nodes in (2, 2, 1)]


@pytest.fixture(scope="module")
def rt(servers, connect):
    with connect(*servers) as runtime:
        yield runtime


def received(ctx):
    """The bytes that this node has had over TCP."""
    total = 0
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                with socket.fromfd(int(fd), socket.AF_INET, socket.SOCK_STREAM) as sock:
                    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("Q", info, 128)[0]
    return total


@pytest.fixture
def crossed(rt):
    """The whole megabytes that have reached each machine since the test began."""

    def count():
        return np.add.reduceat(rt.bsp(received, size=5, placement=[0, 1, 2, 3, 4]), [0, 2, 4])

    before = count()
    return lambda: ((count() - before) // MB).tolist()


@pytest.mark.parametrize("length", [1, 50_000])
@pytest.mark.parametrize("placement", [None, SCATTERED, [0, 4]])
def test_every_collective_gives_what_it_gives_on_one_machine(rt, placement, length):
    def member(ctx):
        me, everyone = ctx.index, range(ctx.size)

        def item(n):
            return np.full(length, n)

        def plain(items):
            return items and [int(item[-1]) for item in items]

        for root in everyone:
            for to in everyone:
                ctx.send(to, item(me))
                ctx.send(to, item(-me))
            assert plain(ctx.sync()) == [n for i in everyone for n in (i, -i)]
            assert ctx.broadcast(item(me), root)[-1] == root
            assert plain(ctx.allgather(item(me))) == [*everyone]
            assert plain(ctx.gather(item(me), root)) == ([*everyone] if me == root else None)
            assert ctx.scatter([item(i + me) for i in everyone], root)[-1] == me + root
            theirs = ctx.alltoall([item(10 * me + i) for i in everyone])
            assert plain(theirs) == [10 * i + me for i in everyone]
            total, count = ctx.allreduce((item(me), 1))
            total += me  # it is this member's own
            assert (total[-1], count) == (21 + me, 7)
            assert ctx.allreduce(item(me), "max")[-1] == 6
        return ctx.allreduce(str(me), lambda a, b: a + b), ctx.allreduce(me == 3, "any")

    assert rt.bsp(member, size=7, placement=placement) == [("0123456", True)] * 7


@pytest.mark.parametrize("size", [2, 3, 7, 12])
def test_allreduce_gives_the_same_bits_for_any_placement(rt, size):
    def member(ctx):
        values = ctx.rng.normal(size=200) * 10.0 ** ctx.rng.integers(-8, 8, 200)
        return ctx.allreduce(values).tobytes()

    with Runtime(nodes=1, transport="inproc") as alone:
        (expected,) = set(alone.bsp(member, size=size, seed=1))
    for placement in None, 0, [0, 1], [4, 0], [0, 2, 0], [3, 4, 1], SCATTERED:
        placement = placement[:size] if isinstance(placement, list) else placement
        assert set(rt.bsp(member, size=size, seed=1, placement=placement)) == {expected}


def test_a_local_sync_stays_on_its_machine_and_keeps_other_letters_for_later(rt):
    def member(ctx):
        for to in range(ctx.size):
            ctx.send(to, ctx.index)
        near = ctx.sync(local=True)
        for _ in near:  # so machines differ in how often they do
            ctx.sync(local=True)
        return near, ctx.sync()

    homes = [node // 2 for node in SCATTERED]
    assert rt.bsp(member, size=7, placement=SCATTERED) == [
        tuple([i for i in range(7) if (homes[i] == home) == near] for near in (True, False))
        for home in homes
    ]


def test_a_gang_on_a_timer_runs_its_rounds_together(rt):
    def member(ctx):
        ctx.report(ctx.allgather(ctx.round))

    job = rt.submit(member, instances=5, gang=True, schedule=Schedule(every=0.02, count=10))
    assert sorted(job.result(60)) == [[n] * 5 for n in range(10) for _ in range(5)]


def test_data_for_any_one_member_wakes_the_whole_gang(rt):
    def source(ctx):
        ctx.emit(1, key=ctx.round % 5)

    def member(ctx):
        total = ctx.allreduce(sum(ctx.receive()))
        if ctx.index == 0 and total:
            ctx.report(total)

    graph = Graph()
    sender = graph.add(source, schedule=Schedule(every=0.01, count=40))
    graph.connect(sender, graph.add(member, 5, gang=True), route=lambda key, size: key)
    assert sum(rt.submit(graph).result(60)) == 40


ODD = {
    "returns": lambda ctx: None,
    "gathers": lambda ctx: ctx.allgather(1),
    "reduces": lambda ctx: ctx.allreduce(1),
    "stays local": lambda ctx: ctx.sync(local=True),
}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("who", [{1}, {2}, {2, 3}, {4}], ids=str)
def test_members_that_disagree_fail_the_job(rt, odd, who):
    with pytest.raises(TaskError, match=r"disagree: .*sync\(\)"):
        rt.bsp(lambda ctx: ODD[odd](ctx) if ctx.index in who else ctx.sync(), size=5)


def test_a_stage_is_placed_by_machine(rt, servers):
    a, b, c = servers
    assert rt.machines == [server.address for server in (a, a, b, b, c)]
    found = rt.bsp(lambda ctx: (os.getppid(), ctx.node), size=4, placement=[c.address, b.address])
    assert found == [(c.process.pid, 4)] * 2 + [(b.process.pid, 2), (b.process.pid, 3)]
    with pytest.raises(GraphError, match="nowhere:1"):
        rt.bsp(lambda ctx: None, placement="nowhere:1")


def test_a_shared_array_crosses_once_for_each_machine(rt, crossed):
    shared = rt.share(np.ones(MB, "u1"))
    found = rt.bsp(lambda ctx: (shared.sum(), shared.flags.writeable), size=10)
    assert found == [(MB, False)] * 10
    assert crossed() == [1, 1, 1]


def test_a_broadcast_crosses_once_for_each_machine(rt, crossed):
    assert rt.bsp(lambda ctx: ctx.broadcast(np.ones(MB, "u1"), 3).sum(), size=10) == [MB] * 10
    assert crossed() == [0, 1, 1]


def test_each_machine_receives_a_share_of_an_allreduce_twice(rt, crossed):
    assert rt.bsp(lambda ctx: ctx.allreduce(np.ones(3 * MB // 8)).min(), size=10) == [10] * 10
    assert crossed() == [4, 4, 4]  # a third from each of the two others, to fold and then folded


def test_an_allgather_brings_each_value_to_a_machine_once(rt, crossed):
    assert rt.bsp(lambda ctx: len(ctx.allgather(np.ones(MB, "u1"))), size=10) == [10] * 10
    assert crossed() == [6, 6, 8]


def test_the_nodes_of_one_machine_do_not_use_the_network(rt, crossed, servers):
    def member(ctx):
        return len(ctx.alltoall([np.ones(MB, "u1")] * 4))

    assert rt.bsp(member, size=4, placement=servers[0].address) == [4] * 4
    assert crossed() == [0, 0, 0]


def broadcasting(source, target, **edge):
    graph = Graph()
    sender = graph.add(source, placement=0)
    graph.connect(sender, graph.add(target, 10), route="broadcast", **edge)
    return graph


@pytest.mark.parametrize("count", [1, 128])
def test_a_broadcast_edge_crosses_once_for_each_machine(rt, crossed, count):
    def source(ctx):
        for _ in range(count):
            ctx.emit(np.ones(MB // count, "u1"))

    def target(ctx):
        for array in ctx.receive():
            array += 1  # it is this receiver's own
            ctx.report(int(array.sum()))

    job = rt.submit(broadcasting(source, target))
    assert sum(job.result(60)) == 10 * 2 * MB
    assert (job.stats().edges[0].sent, job.stats().edges[0].received) == (10 * count, 10 * count)
    assert crossed() == [0, 1, 1]


@pytest.mark.parametrize("quitters", [(), (4,), (5, 8), (4, 5, 6, 7), range(10)], ids=str)
def test_a_broadcast_edge_serves_slow_receivers_after_others_have_finished(rt, quitters):
    def source(ctx):
        for n in range(200):
            ctx.emit((n, bytes(1000)))

    class Target(Task):
        def setup(self, ctx):
            self.seen = []

        def run(self, ctx):
            self.seen += [n for n, _ in ctx.receive()]
            time.sleep(0.002 * (ctx.index == 7))
            if ctx.index in quitters:
                ctx.finish()
            elif ctx.inputs_ended:
                ctx.report(self.seen)

    job = rt.submit(broadcasting(source, Target(), capacity=8000))
    assert job.result(60) == [list(range(200))] * (10 - len(quitters))
    edge = job.stats().edges[0]
    assert edge.sent == edge.received + edge.dropped == 2000


def test_a_receiver_behind_a_relay_that_takes_nothing_holds_the_sender_back(rt):
    def source(ctx):
        for _ in range(200):
            ctx.emit(bytes(1000))

    def target(ctx):
        ctx.receive(limit=0 if ctx.index == 7 else None)

    with pytest.raises(GranulesError, match=r"stuck.*source\[0\] waits for room"):
        rt.submit(broadcasting(source, target, capacity=8000)).result(60)


@pytest.mark.parametrize("feedback", ["broadcast", "spread"])
def test_a_cycle_through_a_broadcast_edge_ends_once_it_is_quiet(rt, feedback):
    def hub(ctx):
        for n in ctx.receive() if ctx.round else [30]:
            ctx.emit(n)

    def spoke(ctx):
        for n in ctx.receive():
            ctx.report(n)
            if n and n % ctx.size == ctx.index:
                ctx.emit(n - 1)

    graph = Graph()
    a = graph.add(hub, schedule=Schedule(on_data=True, at_start=True))
    b = graph.add(spoke, 10)
    graph.connect(a, b, route="broadcast", feedback=feedback == "broadcast")
    graph.connect(b, a, feedback=feedback == "spread")
    assert sorted(rt.submit(graph).result(60)) == sorted(list(range(31)) * 10)
