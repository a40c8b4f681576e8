import os
import signal
import sys
import time

import cloudpickle
import pytest

from granules import Checkpoint, Runtime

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
            os.kill(os.getpid(), signal.SIGKILL)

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
