"""`kill -9` at seeded moments. GRANULES_CHAOS_RUNS says how many runs kill each kind of victim."""

import functools
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

RUNS = int(os.environ.get("GRANULES_CHAOS_RUNS", 4))
JOBS = ["kmeans", "wordcount", "gang", "stream"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    rng, file = random.Random(0), tmp_path_factory.mktemp("chaos") / "words.txt"
    lines = [" ".join(f"w{rng.randrange(3000)}" for _ in range(12)) + "\n" for _ in range(5000)]
    file.write_text("".join(lines) * 50)
    return file


@pytest.fixture(scope="module")
def unbroken(text):
    @functools.cache
    def answer(job):
        with hosting(text.parent, job, "shm", "nobody", text) as host:
            return finish(host)[0]

    return answer


@contextmanager
def hosting(folder, *arguments):
    command = [sys.executable, Path(__file__).with_name("chaos_host.py"), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as host:
        try:
            yield host
        finally:
            host.kill()


def finish(host):
    out, errors = host.communicate(timeout=90)
    assert host.returncode == 0, errors
    return out, errors


def nodes(host):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(host.pid).children(recursive=True)
    return []


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_a_moment(host, scene, rng, eventually):
    """Some checkpoints on, and then anywhere in the period, much of which the next one takes."""
    wanted = max(scene.numbers(), default=0) + rng.randint(1, 3)
    eventually(lambda: max(scene.numbers(), default=0) >= wanted or host.poll() is not None, 90)
    time.sleep(rng.uniform(0, 0.04))


def choose(seed):
    return random.Random(seed), JOBS[seed % 4], ["shm", "tcp"][(seed + seed // 4) % 2]


@pytest.mark.parametrize("seed", range(RUNS))
def test_killing_nodes_changes_no_answer(seed, scene, text, unbroken, eventually, record_property):
    rng, job, transport = choose(seed)
    seen = []
    with hosting(scene.folder, job, transport, "node", text) as host:
        wait_for_a_moment(host, scene, rng, eventually)
        for _ in range(rng.randint(1, 3)):  # the later ones fall in the recovery, or just after
            seen += (living := list(filter(alive, nodes(host))))
            with suppress(psutil.NoSuchProcess, IndexError):
                rng.choice(living).kill()
            time.sleep(rng.uniform(0, 0.4))
        seen += nodes(host)
        answer, warnings = finish(host)
    record_property("recoveries", warnings.count("goes back"))
    assert answer == unbroken(job)
    eventually(lambda: not any(map(alive, seen)))


@pytest.mark.parametrize("seed", range(RUNS))
def test_killing_hosts_changes_no_answer(seed, scene, text, unbroken, eventually, record_property):
    rng, job, transport = choose(seed)
    seen, deaths = [], 0
    for life in range(rng.randint(1, 2)):
        with hosting(scene.folder, job, transport, "host", text) as host:
            if life and rng.random() < 0.7:  # while it resumes
                eventually(lambda: nodes(host) or host.poll() is not None, 90)
                time.sleep(rng.uniform(0, 0.6))
            else:
                wait_for_a_moment(host, scene, rng, eventually)
            seen += nodes(host)
            deaths += host.poll() is None
    record_property("deaths", deaths)
    with hosting(scene.folder, job, transport, "host", text) as host:
        answer, warnings = finish(host)
    assert answer == unbroken(job)
    assert all("is put off" in line for line in warnings.splitlines())  # as on a slow machine
    eventually(lambda: not any(map(alive, seen)))
