import pickle
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from granules.plugin.system import being_written
from granules_plugins.datasets.sqlite.partitions import Version


@pytest.fixture(scope="session")
def load_all():
    """Reads a whole dataset, as the instances of a stage would between them."""

    def load(dataset, instances=1, limit=sys.maxsize, reopen=False):
        partitions = pickle.loads(pickle.dumps(dataset.partitions(instances)))
        assert len({partition.name for partition in partitions}) == len(partitions)
        assert all(is_plain(tuple(partition)) for partition in partitions)
        batches = []
        for partition in partitions:
            cursor, more = None, True
            while more:
                with closing(dataset.open(partition, cursor, lambda: None)) as reader:
                    while more:
                        records, cursor, more = reader.read(limit)
                        assert limit is None or len(records) <= limit
                        batches.append(records)
                        if reopen:
                            break
                assert is_plain(cursor)
            with closing(dataset.open(partition, cursor, lambda: None)) as reader:
                assert len(reader.read(None).records) == 0
        return dataset.join(batches)

    return load


@pytest.fixture
def saved(tmp_path):
    """Writes a file, exactly as given, and returns its path."""

    def save(content, name="data.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def local(saved):
    with saved("x", ".probe").open() as probe:
        if being_written(probe.fileno()) is None:
            pytest.skip("this file system does not tell whether a file is open")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[4] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real data is absent")
    return folder


def is_plain(value):
    if type(value) in (tuple, list, Version):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return type(value) in (str, bytes, int, float, bool, type(None))


class Tail:
    """Follows one partition. With `reopen`, it has a reader only during each read."""

    def __init__(self, dataset, partition, reopen):
        self.dataset, self.partition, self.reopen = dataset, partition, reopen
        self.reader = self.cursor = None
        self.news = threading.Event()

    def take(self, limit=None):
        taken, more = [], True
        while more:
            self.news.clear()
            if self.reader is None:
                self.reader = self.dataset.open(self.partition, self.cursor, self.news.set)
            records, self.cursor, more = self.reader.read(limit)
            assert limit is None or len(records) <= limit
            assert is_plain(self.cursor)
            taken.extend(records)
            if self.reopen:
                self.close()
        return taken

    def wait_for(self, count):
        """Reads only when notified, as the engine does."""
        taken = []
        while len(taken) < count:
            assert self.news.wait(20), f"no news came after {taken[-3:]}"
            taken += self.take()
        return taken

    def close(self):
        if self.reader is not None:
            self.reader.close()
            self.reader = None


@pytest.fixture
def tails():
    """Follows a dataset, with a `Tail` for each partition."""
    made = []

    def follow(dataset, instances=1, reopen=False):
        new = [Tail(dataset, partition, reopen) for partition in dataset.partitions(instances)]
        made.extend(new)
        return new

    yield follow
    for each in made:
        each.close()


@pytest.fixture(params=["kept open", "reopened"])
def tail(request, tails):
    return lambda dataset: tails(dataset, reopen=request.param == "reopened")[0]
