import pickle
import sys
from contextlib import closing
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def load_all():
    """Reads a whole dataset, as the instances of a stage would between them."""

    def load(dataset, instances=1, limit=sys.maxsize, reopen=False):
        partitions = pickle.loads(pickle.dumps(dataset.partitions(instances)))
        assert len({partition.name for partition in partitions}) == len(partitions)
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
                cursor = pickle.loads(pickle.dumps(cursor))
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


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real data is absent")
    return folder
