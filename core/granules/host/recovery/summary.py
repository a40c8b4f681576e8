"""What a checkpoint folder holds, found by reading alone.

It takes no lock and writes nothing, so a job may be using the folder. It opens none of the pickles
that hold the user's values, and quotes no argument or option of a dataset: only names and counts.
"""

import hashlib
import io
import os
import pickle
import pickletools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from time import sleep
from typing import Any, Final, NoReturn

import attrs

from granules.diagnostics.tables import NOTHING, Table, amount
from granules.host.recovery import keyed
from granules.host.recovery.format import modes
from granules.host.recovery.identity.outline import Outline, StageOutline
from granules.host.recovery.store import Damaged, checkpoint_files, count_in, is_in_use, verified
from granules.model.errors import CheckpointError

Content = Mapping[str, Any]

_KIND_IN_FORMAT_1: Final = re.compile(r"\['(csv|files|jsonl|npy|sqlite|stream|text)', ")


@attrs.frozen
class StoredCheckpoint:
    """`size` is in bytes, with the blobs that it shares. `damage` is None if it is whole."""

    number: int
    format: int | None
    time: datetime
    size: int
    damage: str | None


@attrs.frozen
class StoredDataset:
    """`mode` is read, append or replace. It is None if the checkpoint shows no use of it."""

    name: str
    kind: str | None
    mode: str | None


@attrs.frozen
class StoredStage:
    """`ended` counts instances. The rounds and the sizes, in bytes, are sums over all of them."""

    name: str
    instances: int
    ended: int
    rounds: int
    attributes_size: int
    keyed_size: int
    datasets: list[StoredDataset]


@attrs.frozen
class FolderSummary:
    """The checkpoints, newest first, and the job as the newest whole one has it."""

    state: str
    checkpoints: list[StoredCheckpoint]
    stages: list[StoredStage] = attrs.Factory(list)
    waiting_reports: int = 0
    waiting_publishes: int = 0

    def __str__(self) -> str:
        parts = [f"The job is {self.state}.", *(table for table in self._tables() if table.rows)]
        if self.stages:
            parts.append(
                f"Reports not yet taken: {self.waiting_reports:,}\n"
                f"Publishes not yet delivered: {self.waiting_publishes:,}"
            )
        return "\n\n".join(map(str, parts))

    def _tables(self) -> Iterator[Table]:
        checkpoints = [
            [
                str(one.number),
                str(one.format or NOTHING),
                f"{one.time:%Y-%m-%d %H:%M:%S %z}",
                "whole" if one.damage is None else f"damaged: {one.damage}",
                amount(one.size),
            ]
            for one in self.checkpoints
        ]
        yield Table(["checkpoint", "format", "time", "condition", "size"], checkpoints, words=4)
        stages = [
            [
                stage.name,
                *(f"{count:,}" for count in (stage.instances, stage.ended, stage.rounds)),
                *map(amount, (stage.attributes_size, stage.keyed_size)),
            ]
            for stage in self.stages
        ]
        yield Table(["stage", "instances", "ended", "rounds", "attributes", "keyed state"], stages)
        datasets = [
            [data.name, stage.name, data.kind or NOTHING, data.mode or NOTHING]
            for stage in self.stages
            for data in stage.datasets
        ]
        yield Table(["dataset", "stage", "kind", "mode"], datasets, words=4)


def describe_checkpoint(path: str | os.PathLike[str]) -> FolderSummary:
    """Lists what a checkpoint folder holds. It changes nothing, and runs none of the job's code."""
    if os.path.isfile(path):
        raise CheckpointError(f"{path} is not a folder: name the job's checkpoint folder")
    try:
        reader = _Reader(Path(path))
        for _ in range(5):  # Windows refuses a file while the job removes or replaces it
            with suppress(PermissionError):
                return reader.summary()
            sleep(0.02)
        return reader.summary()
    except FileNotFoundError:
        raise CheckpointError(f"{path}: no such folder") from None
    except OSError as error:
        raise CheckpointError(
            f"{error.filename or path} cannot be read: {error.strerror}"
        ) from None


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.size_of = cache(partial(_checked_size, folder / "blobs"))

    def summary(self) -> FolderSummary:
        found: list[tuple[StoredCheckpoint, Content | None]] = []
        while not found:  # a running job may have replaced them all since they were listed
            if not (files := checkpoint_files(self.folder)):
                raise CheckpointError(f"{self.folder} holds no checkpoint")
            for number in sorted(files, reverse=True):
                one = self._read(number, files[number])
                found += [one] if one[1] or os.path.lexists(files[number]) else []
        checkpoints = [checkpoint for checkpoint, _ in found]
        if (content := next((content for _, content in found if content), None)) is None:
            return FolderSummary("damaged", checkpoints)
        return FolderSummary(
            self._state(content),
            checkpoints,
            list(self._stages(content)),
            self._waiting(content, "reports", "taken", "read"),
            self._waiting(content, "publishes", "published", "published"),
        )

    def _read(self, number: int, file: Path) -> tuple[StoredCheckpoint, Content | None]:
        version = content = damage = None
        size, time = 0, 0.0
        try:
            time, stored = file.stat().st_mtime, file.read_bytes()
            size = len(stored)
            version, data = verified(file, stored)
            loaded = _BuiltIns(io.BytesIO(data)).load()
            size += sum(map(self.size_of, loaded["blobs"]))
            content = loaded | {"format": version}
        except FileNotFoundError:
            damage = "it is missing"
        except Damaged as error:
            damage = str(error)
        when = datetime.fromtimestamp(time, UTC).astimezone()
        return StoredCheckpoint(number, version, when, size, damage), content

    def _state(self, content: Content) -> str:
        if is_in_use(self.folder):
            return "running"
        records = content["instances"].values()
        over = records and all(record["over"] for record in records)
        if not over or not (content["format"] == 1 or self._bookmark(content, "ended")):
            return "unfinished"
        return "stopped" if content["stopped"][0] else "finished"

    def _stages(self, content: Content) -> Iterator[StoredStage]:
        instances = content["instances"]  # of which a job's first checkpoint has none
        used = _modes(content)
        for stage in Outline(content["graph"]).stages.values():
            keys = [(stage.number, index) for index in range(stage.size)]
            own = [instances[key] for key in keys if key in instances]
            pickles = [record["attributes"] for record in own if record["attributes"]]
            logs = [record.get("keyed", []) for record in own]
            yield StoredStage(
                stage.name,
                stage.size,
                sum(record["over"] for record in own),
                sum(map(_rounds, own)),
                sum(len(data) + sum(map(self.size_of, blobs)) for data, blobs in pickles),
                sum(map(self.size_of, {blob for log in logs for blob in keyed.blobs(log)})),
                [
                    StoredDataset(name, _kind(content, stage, name), used.get((stage.number, name)))
                    for name in stage.datasets
                ],
            )

    def _waiting(self, content: Content, values: str, taken: str, bookmark: str) -> int:
        count: int = content[values][1] if values in content else 0
        return max(count - int(max(content.get(taken, 0), self._bookmark(content, bookmark))), 0)

    def _bookmark(self, content: Content, name: str) -> int:
        with suppress(FileNotFoundError):
            return count_in((self.folder / name).read_bytes(), content["id"])
        return 0


class _BuiltIns(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Damaged("it holds more than built-in values")


def _checked_size(blobs: Path, name: str) -> int:
    try:
        with open(blobs / name, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != name:
                raise Damaged(f"the checksum of blob {name[:12]} is wrong")
            return file.tell()
    except FileNotFoundError:
        raise Damaged(f"blob {name[:12]} is missing") from None


def _rounds(record: Content) -> int:
    """Format 1 has them only among the user's values, in a pickle that is scanned, not loaded."""
    if "round" in record:
        return int(record["round"])
    values = (value for _, value, _ in pickletools.genops(record["engine"][0]) if value is not None)
    return next((int(count) for key, count in pairwise(values) if key == "round"), 0)


def _modes(content: Content) -> dict[tuple[int, str], str]:
    if content["format"] > 1:
        return modes(content)
    records = content["instances"].items()
    return {(stage, name): "read" for (stage, _), record in records for name in record["read"]}


def _kind(content: Content, stage: StageOutline, name: str) -> str | None:
    """Format 1 has it in one text with the arguments, which must not be shown."""
    if content["format"] > 1:
        options: dict[str, str] = content["datasets"][stage.number, name][2]
        return options.get("kind")
    found = _KIND_IN_FORMAT_1.match(content["graph"][f"dataset {name!r} of stage {stage.name!r}"])
    return found[1] if found else None
