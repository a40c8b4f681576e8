import os
import sys
import time

import cloudpickle
import pytest

from granules import Checkpoint, GranulesError, Runtime
from granules.plugin.system import try_lock

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Scene:
    """A folder of checkpoints, and flags that outlive a node. Tasks may hold it."""

    def __init__(self, folder):
        self.folder, self.saved = folder, folder / "saved"

    def checkpoint(self, every=0.01, **options):
        return Checkpoint(self.saved, every, **options)

    def numbers(self):
        return sorted(int(file.name[11:]) for file in self.saved.glob("checkpoint-*[0-9]"))

    def file(self, number):
        return self.saved / f"checkpoint-{number:08}"

    def note(self, name, text="."):
        with open(self.folder / name, "a") as file:
            while not try_lock(file.fileno(), by_process=True):  # on Windows, appends can collide
                time.sleep(0.001)
            file.write(text)

    def notes(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def wait(self, name):
        deadline = time.monotonic() + 60
        while not self.notes(name):
            assert time.monotonic() < deadline, f"{name} was never noted"
            time.sleep(0.002)

    def crash(self, name="crashed"):
        """Kills the node, the first time."""
        if not self.notes(name):
            self.note(name)
            os.kill(os.getpid(), 9)

    def crash_after_a_checkpoint(self):
        """Called in each round, it kills the node once a checkpoint holds an earlier round."""
        if not (seen := self.notes("seen")):
            self.note("seen", str(self.numbers()[-1]))
        elif self.numbers()[-1] > int(seen) + 1:
            self.crash()
        if not self.notes("crashed"):
            time.sleep(0.02)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def rt():
    with Runtime(nodes=2) as runtime:
        yield runtime


@pytest.fixture
def local():
    with Runtime(nodes=2, transport="inproc") as runtime:
        yield runtime


@pytest.fixture(params=["submit", "update"])
def upgrade(request, local, scene, monkeypatch):
    """Changes a job's graph in either way. After a refusal, `upgrade.job` has the old one."""
    monkeypatch.chdir(scene.folder)

    def change(graph, drop=()):
        if request.param == "update":
            change.job.update(graph, drop=drop, timeout=30)
            return change.job
        change.job.suspend(30)
        try:
            change.job = local.submit(graph, checkpoint=scene.checkpoint(upgrade=True, drop=drop))
        except GranulesError:
            change.job = local.submit(change.job.graph, checkpoint=scene.checkpoint())
            raise
        return change.job

    def start(graph):
        change.job = local.submit(graph, checkpoint=scene.checkpoint())
        return change.job

    change.start = start
    return change
