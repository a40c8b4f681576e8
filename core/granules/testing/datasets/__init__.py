"""The conformance suite of datasets."""

from granules.testing.datasets.following import FollowingChecks
from granules.testing.datasets.reading import ReadingChecks
from granules.testing.datasets.sample import Sample
from granules.testing.datasets.writing import WritingChecks

__all__ = ["DatasetSuite", "Sample"]


class DatasetSuite(ReadingChecks, FollowingChecks, WritingChecks):
    """Checks a dataset against the contract of `granules.plugin.Dataset`.

    Supply a fixture named `sample`:

        class TestLedger(DatasetSuite):
            @pytest.fixture
            def sample(self, tmp_path):
                path = write_ledger(tmp_path, ENTRIES)
                return Sample(lambda: LedgerDataset(path), ENTRIES)
    """
