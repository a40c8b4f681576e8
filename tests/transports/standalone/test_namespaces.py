"""Machines made of network namespaces, each with its own /dev/shm.

A namespace has no name. It lives as long as a process that holds it, which ends with its standard
input, so nothing can be left behind. No interface or rule is made outside them.
"""

import json
import shutil
import subprocess
import textwrap
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

HOLD = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo ready && exec cat"
NODES = ["10.77.0.2:7400", "10.77.0.3:7400"]


class Machine:
    def __init__(self, stack, ip=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["unshare", "--net", "--mount", "sh", "-c", HOLD]
        holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if (line := holder.stdout.readline()) != "ready\n":
            pytest.skip(f"network namespaces cannot be made here: {line.strip()}")
        self.ip, self.pid = ip, holder.pid
        self.prefix = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--wd=."]

    def run(self, script):
        command = [*self.prefix, "sh", "-ec", script]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"this system cannot run `{script}`: {done.stderr.strip()}")

    def cut_from(self, *others):
        """Drops their packets both ways, as they arrive, so that no sender is told."""
        for a, b in [pair for other in others for pair in ((self, other), (other, self))]:
            a.run(f"nft add rule ip cut input ip saddr {b.ip} drop")


@pytest.fixture(scope="module")
def lan():
    """The host's machine and two others, on a bridge."""
    for tool in "unshare", "nsenter", "ip":
        if not shutil.which(tool):
            pytest.skip(f"network namespaces need `{tool}`")
    with ExitStack() as stack:
        switch = Machine(stack)
        switch.run("ip link add name lan type bridge; ip link set dev lan up")
        machines = [Machine(stack, f"10.77.0.{n}") for n in (1, 2, 3)]
        for n, machine in enumerate(machines):
            switch.run(
                f"ip link add name port{n} type veth peer name eth0 netns {machine.pid};"
                f"ip link set dev port{n} master lan up"
            )
            machine.run(f"ip address add {machine.ip}/24 dev eth0; ip link set dev eth0 up")
        yield machines


@pytest.fixture(scope="module")
def servers(lan, serve_module):
    return [
        serve_module(nodes=nodes, listen="0.0.0.0:7400", prefix=machine.prefix)
        for machine, nodes in zip(lan[1:], (2, 1), strict=True)
    ]


@pytest.fixture(autouse=True)
def servers_end_idle(servers, eventually):
    yield
    eventually(lambda: not any(server.nodes() for server in servers), timeout=40)


@pytest.fixture
def firewall(lan):
    for machine in lan:
        machine.run("nft add table ip cut")
        machine.run("nft 'add chain ip cut input { type filter hook input priority 0; }'")
    yield
    for machine in lan:
        machine.run("nft delete table ip cut")


@pytest.fixture
def app(lan, printed):
    def run(*arguments, nodes=None):
        nodes = nodes or ",".join(NODES)
        command = ["-m", "granules_apps", *arguments, "--json", "--nodes", nodes]
        return json.loads("".join(printed(*command, prefix=lan[0].prefix)))

    return run


def program(source):
    start = f"import os, sys, time\nfrom granules import *\nNODES = {NODES}\n"
    return "-c", start + textwrap.dedent(source)


def test_word_count_gives_the_counts_of_a_real_book(app, data):
    book = data / "text" / "alice29.txt"
    assert app("wordcount", book) == Counter(book.read_text().split())


def test_k_means_finds_the_centres_of_separate_clusters(app, tmp_path):
    centres = np.array([[0, 0], [50, 0], [100, 100]])
    points = centres[:, None] + np.random.default_rng(0).normal(size=(3, 5000, 2))
    np.save(tmp_path / "points.npy", points.reshape(-1, 2))
    found = app("kmeans", tmp_path / "points.npy", "-k", 3)
    np.testing.assert_allclose(sorted(found["centroids"]), points.mean(axis=1), atol=1e-9)


def test_a_gang_spans_machines_that_share_no_memory(lan, printed):
    source = """
        import numpy as np

        def member(ctx):
            ctx.send((ctx.index + 1) % ctx.size, np.full(300_000, ctx.index))
            (left,) = ctx.sync()
            where = os.readlink("/proc/self/ns/net"), os.stat("/dev/shm").st_dev
            return int(left[-1]), int(ctx.allreduce(left + shared).sum()), where

        with Runtime(NODES) as rt:
            shared = rt.share(np.ones(300_000))
            lefts, totals, places = zip(*rt.bsp(member, size=6))
        print(lefts, set(totals), [len(set(kind)) for kind in zip(*places)])
    """
    lines = printed(*program(source), prefix=lan[0].prefix)
    assert lines == ["(5, 0, 1, 2, 3, 4) {6300000} [2, 2]"]


def test_a_file_that_one_machine_lacks_is_named_with_its_node(lan, python, tmp_path):
    (tmp_path / "words.txt").write_text("a b c\n" * 400_000)
    lan[2].run(f"mount -t tmpfs tmpfs {tmp_path}")
    source = f"""
        with Runtime(NODES) as rt:
            words = {{"words": dataset("text", {str(tmp_path / "words.txt")!r})}}
            rt.submit(lambda ctx: ctx.load("words"), datasets=words, placement=NODES[1]).result()
    """
    _, errors = python(*program(source), prefix=lan[0].prefix).communicate(timeout=60)
    assert f"node 2 at {NODES[1]}" in errors
    assert "words.txt" in errors


SYNCING = """
    def member(ctx):
        ctx.sync()
        if ctx.index == 0:
            ctx.report("running")
        while True:
            time.sleep(0.01)
            ctx.sync()

    with Runtime(NODES, node_timeout=3) as rt:
        try:
            for word in rt.submit(member, instances=3, gang=True):
                print(word)
        except NodeLost as error:
            print(error)
        input()
        print(rt.bsp(lambda ctx: ctx.allreduce(1), size=2, placement=NODES[0]))
"""


def test_a_cut_between_two_machines_raises_node_lost(lan, firewall, python):
    host = python(*program(SYNCING), prefix=lan[0].prefix)
    assert host.stdout.readline() == "running\n"
    lan[1].cut_from(lan[2])
    assert "could not be reached from node" in host.stdout.readline()
    assert host.communicate("\n", timeout=60)[0] == "[2, 2]\n"


def test_a_machine_cut_from_its_host_is_lost_and_drops_its_jobs(
    lan, servers, firewall, python, eventually
):
    host = python(*program(SYNCING), prefix=lan[0].prefix)
    assert host.stdout.readline() == "running\n"
    assert servers[1].nodes()
    lan[0].cut_from(lan[2])
    assert host.stdout.readline().startswith(f"node 2 at {NODES[1]}")
    assert host.communicate("\n", timeout=60)[0] == "[2, 2]\n"
    eventually(lambda: not servers[1].nodes(), timeout=40)


def test_an_address_that_answers_nothing_is_named(lan, firewall, python):
    lan[0].cut_from(lan[2])
    _, errors = python(*program("Runtime(NODES)"), prefix=lan[0].prefix).communicate(timeout=30)
    assert f"NodeLost: the node at {NODES[1]} cannot be reached: timed out" in errors
