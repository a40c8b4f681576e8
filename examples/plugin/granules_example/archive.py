"""`dataset("zip", path)`: a record is a member of the archive, as `(name, bytes)`."""

import os
import zipfile

from granules import DatasetError
from granules.plugin import Batch, Dataset, Partition, Reader


class ZipDataset(Dataset):
    def __init__(self, path):
        self.path = os.path.abspath(path)

    def partitions(self, instances):
        with self._archive() as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        cuts = [len(members) * index // instances for index in range(instances + 1)]
        runs = [members[cuts[index] : cuts[index + 1]] for index in range(instances)]
        return [
            Partition(
                name=str(index),
                weight=sum(member.file_size for member in run),
                detail=[member.filename for member in run],
                version=[member.CRC for member in run],
            )
            for index, run in enumerate(runs)
            if run
        ]

    def open(self, partition, cursor, notify):
        return ZipReader(self._archive(), partition.detail, cursor or 0)

    def _archive(self):
        try:
            return zipfile.ZipFile(self.path)
        except (OSError, zipfile.BadZipFile) as error:
            raise DatasetError(f"{self.path}: {error}") from None


class ZipReader(Reader):
    def __init__(self, archive, names, at):
        self.archive, self.names, self.at = archive, names, at

    def read(self, limit):
        names = self.names[self.at : self.at + (limit or 16)]
        self.at += len(names)
        records = [(name, self.archive.read(name)) for name in names]
        return Batch(records, cursor=self.at, more=self.at < len(self.names))

    def close(self):
        self.archive.close()
