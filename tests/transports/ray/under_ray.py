"""Tests that `test_ray_cluster.py` runs in a namespace. The last takes a raylet away for good."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from granules import Checkpoint, GranulesError, Runtime, Schedule, Task
from granules_transports.ray import RayLauncher
from granules_transports.ray.agent import Agent

pytestmark = [pytest.mark.usefixtures("loopback_only"), pytest.mark.timeout(300)]

CLUSTER = """
import sys
import ray
from ray.cluster_utils import Cluster

local = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
cluster = Cluster(True, head_node_args={"num_cpus": 2, "resources": {"head": 1}, **local})
second = cluster.add_node(num_cpus=2, resources={"second": 2}, **local)
ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
answers, sys.stdout = sys.stdout, sys.stderr  # Ray prints its own news
print(cluster.address, second.node_id[:8], file=answers, flush=True)
for line in sys.stdin:
    if line == "hold\\n":
        held = ray.util.placement_group([{"CPU": 2, "head": 1}])
        held.wait(60)
    if line == "spread\\n":
        held = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}], "STRICT_SPREAD")
        held.wait(60)
    if line == "release\\n":
        ray.util.remove_placement_group(held)
    if line == "remove\\n":
        ray.util.remove_placement_group(held)
        cluster.remove_node(second, allow_graceful=False)
    print(ray.available_resources().get("CPU", 0), file=answers, flush=True)
"""


class RayCluster:
    def __init__(self, process):
        self.process = process
        self.address, self.second = process.stdout.readline().split()

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def free_cpus(self):
        time.sleep(0.05)
        return self.ask("free")


@pytest.fixture(scope="module")
def cluster(loopback_only):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as process:
        yield RayCluster(process)
        process.kill()  # the rest ends with the namespace


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Ray's workers come and go below this process, so only its own children count."""
    yield
    assert [p for p in psutil.Process().children() if "granules-ray" in p.cmdline()] == []


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def host_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, list(logging.root.handlers), logging.getLogRecordFactory(), sys.excepthook


def test_no_cluster_is_an_error_and_none_is_started():
    with pytest.raises(GranulesError, match=r"Ray cluster at '127.0.0.1:1': Connection refused"):
        Runtime(launcher=RayLauncher("127.0.0.1:1"))
    with pytest.raises(GranulesError, match="cannot join a Ray cluster at 'auto'"):
        Runtime(launcher="ray")
    assert [p for p in psutil.process_iter() if p.name() in ("raylet", "gcs_server")] == []


def test_too_few_resources_are_named(cluster, tmp_path):
    (tmp_path / "granules.toml").write_text(
        f'nodes = 2\n[launcher]\nkind = "ray"\naddress = "{cluster.address}"\n'
        "timeout = 0.5\nresources = { second = 3 }\n"
    )
    with pytest.raises(GranulesError, match=r"0 of 2 nodes .* 1 CPU, 3 second .* 4 CPU, 2 second"):
        Runtime.from_config(tmp_path / "granules.toml")


def test_a_killed_host_leaves_no_node_and_frees_its_resources(cluster, eventually):
    source = """
import os, sys
from granules import Runtime
rt = Runtime(launcher="ray", nodes=1)
print(*rt.bsp(lambda ctx: os.getpid()), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    with subprocess.Popen([sys.executable, "-c", source], env=environment, **pipes) as host:
        node = int(host.stdout.readline())
        eventually(lambda: cluster.free_cpus() == 3)
        host.kill()
    eventually(lambda: gone(node) and cluster.free_cpus() == 4, 60)


def test_nodes_fill_the_cluster_meet_by_memory_within_a_machine_and_are_released(
    cluster, eventually
):
    def program(ctx):
        ctx.alltoall([bytes(10)] * ctx.size)
        total = ctx.allreduce(ctx.index)
        maps = psutil.Process().memory_maps(grouped=False)
        memory = "memfd:granules" if hasattr(os, "memfd_create") else "/dev/shm/granules"
        return total, os.getpid(), any(memory in one.path for one in maps)

    before = host_state()
    with Runtime(launcher="ray") as rt:
        totals, pids, by_memory = zip(*rt.bsp(program), strict=True)
        first, second = sorted(set(rt.machines))
        assert rt.machines == [first, first, second, second]
        assert (totals, by_memory) == ((6,) * 4, (True,) * 4)
        eventually(lambda: cluster.free_cpus() == 0)
    assert host_state() == before and "ray" not in sys.modules
    eventually(lambda: all(map(gone, pids)) and cluster.free_cpus() == 4)


def test_room_is_counted_on_each_machine(cluster, eventually):
    cluster.ask("spread")
    eventually(lambda: cluster.free_cpus() == 2)
    with closing(Agent(cluster.address, {}, {"CPU": 2})) as agent:
        assert agent.connect() == 0
    cluster.ask("release")
    eventually(lambda: cluster.free_cpus() == 4)


class Sum(Task):
    schedule = Schedule(every=0.01)

    def __init__(self):
        self.total, self.fresh = 0, True

    def restored(self, ctx):
        self.fresh = True

    def run(self, ctx):
        self.total += ctx.allreduce(ctx.round)
        if self.fresh:
            self.fresh = False
            ctx.report((ctx.index, os.getppid(), self.total == ctx.round * (ctx.round + 1)))


def test_a_checkpointed_job_outlives_a_worker_and_then_a_raylet(cluster, tmp_path):
    def next_life():
        reports = sorted([next(values), next(values)])
        assert [(index, right) for index, _, right in reports] == [(0, True), (1, True)]
        return [worker for _, worker, _ in reports]

    def on_second():
        return [machine.endswith(cluster.second) for machine in rt.machines]

    # Only the second raylet has room while the nodes are placed, and while the worker is replaced.
    cluster.ask("hold")
    with Runtime(nodes=2, launcher=RayLauncher(cluster.address, timeout=100)) as rt:
        job = rt.submit(Sum(), instances=2, gang=True, checkpoint=Checkpoint(tmp_path, every=0.05))
        values = iter(job)
        workers = next_life()
        time.sleep(0.2)
        os.kill(workers[0], signal.SIGKILL)
        replaced = next_life()
        assert workers[0] not in replaced and workers[1] in replaced
        assert on_second() == [True, True]
        cluster.ask("remove")
        assert len(set(next_life())) == 2
        assert on_second() == [False, False]
