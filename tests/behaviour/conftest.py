import sys
import time

import cloudpickle
import pytest

from granules import Graph
from granules.plugin.system import try_lock

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Marks:
    """Named flags in a folder, which the test and its tasks can all set and wait for."""

    def __init__(self, folder):
        self.folder = folder

    def __contains__(self, name):
        return (self.folder / name).exists()

    def set(self, name):
        with open(self.folder / name, "a") as file:
            while not try_lock(file.fileno(), by_process=True):  # on Windows, appends can collide
                time.sleep(0.001)
            file.write(".")

    def count(self, name):
        return (self.folder / name).stat().st_size if name in self else 0

    def wait(self, name, times=1):
        deadline = time.monotonic() + 60
        while self.count(name) < times:
            assert time.monotonic() < deadline, f"{name} was never set"
            time.sleep(0.002)


@pytest.fixture
def marks(tmp_path):
    return Marks(tmp_path)


@pytest.fixture
def pair():
    """Builds a graph of a sending and a receiving stage."""

    def build(source, target, senders=1, receivers=1, sending=None, receiving=None, **edge):
        graph = Graph()
        a = graph.add(source, senders, name="source", schedule=sending)
        b = graph.add(target, receivers, name="target", schedule=receiving)
        graph.connect(a, b, **edge)
        return graph

    return build
