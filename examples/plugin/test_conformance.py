import zipfile

import pytest
from granules_example.archive import ZipDataset
from granules_example.loopback import LoopbackTransport

from granules.testing import DatasetSuite, Sample, TransportSuite


class TestLoopback(TransportSuite):
    transport = LoopbackTransport


class TestZip(DatasetSuite):
    @pytest.fixture
    def sample(self, tmp_path):
        path = tmp_path / "sample.zip"
        members = [(f"{n}.txt", b"x" * n) for n in range(40)]

        def write(members):
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members:
                    archive.writestr(name, data)

        write(members)
        return Sample(lambda: ZipDataset(path), members, rewrite=lambda: write(members[1:]))
