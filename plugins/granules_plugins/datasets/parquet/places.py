"""The paths of a Parquet dataset, which unlike others may be written as a folder."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from granules import DatasetError
from granules_plugins.datasets.paths import SLASHES, File, PathArgument, Paths, fixed_folder

MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "_started_", "_committed_")
"""How the names begin of the files that Spark, Dask and Hive leave beside their parts."""
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch
ENDINGS = (".parquet", ".parq", ".pq")


class ParquetPaths(Paths):
    def __init__(self, given: Sequence[PathArgument]) -> None:
        super().__init__("parquet", given)
        self._slashed = any(isinstance(name, str) and name.endswith(SLASHES) for name in given)

    def files(self) -> list[File]:
        if files := [file for file in super().files() if not is_marker(file.path)]:
            return files
        raise DatasetError(f"{self.patterns()[0][0]}: the folder has no Parquet files")

    def folder_columns(self, files: Sequence[File]) -> list[dict[str, Any]]:
        """For each file, the values that folders such as `year=2024` give to all its rows."""
        named = self.patterns()
        tops = [os.path.join(fixed_folder(*name) if name[1] else name[0], "") for name in named]
        found: list[dict[str, Any]] = []
        for file in files:
            top = next((top for top in tops if file.path.startswith(top)), file.path)
            pairs = [name.partition("=") for name in file.path[len(top) :].split(os.sep)[:-1]]
            texts = {unquote(key): unquote(value) for key, mark, value in pairs if key and mark}
            found.append({key: None if text == _NULL else text for key, text in texts.items()})
        for key in {key for row in found for key in row}:
            if all(map(_WHOLE, (row[key] for row in found if row.get(key) is not None))):
                for row in found:
                    if row.get(key) is not None:
                        row[key] = int(row[key])
        return found

    def is_folder(self) -> bool:
        """Whether it is written as parts in a folder. A new name with no ending is a folder's."""
        (path, pattern), *others = self.patterns()
        if others or pattern or "{index}" in path or os.path.isfile(path):
            return False
        return self._slashed or os.path.isdir(path) or not os.path.splitext(path)[1]

    def target(self, index: int) -> str:
        if self.is_folder():
            return os.path.realpath(self.patterns()[0][0])
        return super().target(index)

    def exists(self) -> bool:
        if not self.is_folder():
            return super().exists()
        folder = self.target(0)
        return os.path.isdir(folder) and any(name[0] != "." for name in os.listdir(folder))


def is_marker(path: str) -> bool:
    return os.path.basename(path).startswith(MARKERS) and not path.endswith(ENDINGS)
