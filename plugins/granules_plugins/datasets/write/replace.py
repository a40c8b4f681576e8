"""Outputs with `mode="replace"`: a job writes drafts, which take the old files' places at its end.

Each draft lies in a hidden folder beside its target, under the target's name, so that it is packed
alike and one rename installs it. The folder's name comes from the job's, so all instances and
stages that replace one path share a draft, and find it again after a crash.

The drafts of instances that an upgrade has removed are installed with the rest.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from hashlib import blake2b
from typing import Any

from granules import DatasetError
from granules.plugin import Replacement, Sink, system
from granules_plugins.datasets.paths import Paths, naming
from granules_plugins.datasets.write.append import Appender, journal_of, sync
from granules_plugins.datasets.write.sink import rehearsing

DRAFT = ".granules-draft-"


class FileReplacement(Replacement):
    """`sink_at` opens a sink on a path for a writer."""

    def __init__(
        self, paths: Paths, name: str, instances: int, sink_at: Callable[[str, str | None], Sink]
    ) -> None:
        self.paths, self._name, self._instances = paths, name, instances
        self._sink_at = sink_at

    def start(self) -> None:
        for target in self._targets():
            self.begin(target)

    def begin(self, target: str) -> None:
        """Makes the draft of one file."""
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise DatasetError(f"{target}: permission denied")
        draft = self._draft(target)
        with naming(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.makedirs(os.path.dirname(draft), 0o700, exist_ok=True)
            self.create(draft, target)
            sync(os.path.dirname(draft), os.path.dirname(target))

    def has_draft(self, draft: str, target: str) -> bool:
        """Of a file that is about to be written. If it has none, that has been committed."""
        return os.path.exists(draft)

    def sink(self, index: int, writer: str | None = None) -> Sink:
        draft = self._draft(target := self.paths.target(index))
        if self.has_draft(draft, target):
            return self.draft_sink(draft, target, writer)
        with closing(self._sink_at(target, writer)) as installed:
            return _Committed(target, installed.done)

    def rehearsal(self, index: int) -> Sink | None:
        draft = self._draft(target := self.paths.target(index))
        return self.draft_rehearsal(draft, target) if self.has_draft(draft, target) else None

    def commit(self) -> None:
        drafts = {target: self._draft(target) for target in self._targets()}
        if waiting := [target for target, draft in drafts.items() if os.path.exists(draft)]:
            for target in waiting:
                with naming(target):
                    if not os.path.getsize(drafts[target]):
                        self.fill(drafts[target], [*drafts.values(), target])
            for index, path in self.paths.numbered():
                if index >= self._instances and os.path.realpath(path) not in drafts:
                    with naming(path):
                        self.remove(path)
        for target in waiting:
            with naming(target):
                self.install(drafts[target], target)
        self.discard()

    def discard(self) -> None:
        for target in self._targets():
            draft = self._draft(target)
            with naming(target), suppress(FileNotFoundError, NotADirectoryError):
                self.drop(draft, target)  # first, so that no draft outlives its journal
                shutil.rmtree(os.path.dirname(draft))

    def create(self, draft: str, target: str) -> None:
        """Makes an empty draft, unless there is one."""
        open(draft, "ab").close()

    def drop(self, draft: str, target: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(draft)

    def draft_sink(self, draft: str, target: str, writer: str | None) -> Sink:
        return self._sink_at(draft, writer)

    def draft_rehearsal(self, draft: str, target: str) -> Sink:
        return rehearsing(self._sink_at(draft, None))

    def fill(self, draft: str, models: list[str]) -> None:
        """Makes an empty draft a valid file of no records, like the first of `models` that is."""
        with closing(self._sink_at(draft, None)) as sink:
            sink.write([])

    def install(self, draft: str, target: str) -> None:
        with Appender(draft, None).locked() as descriptor:  # which finishes a torn append
            system.sync(descriptor)
        inherit(draft, target)
        carry_journal(draft, target)
        system.replace(draft, target)
        sync(os.path.dirname(target))

    def remove(self, path: str) -> None:
        """Removes the output of an instance that an earlier, larger job had."""
        with suppress(FileNotFoundError):
            system.remove(journal_of(path))
        system.remove(path)

    def _targets(self) -> list[str]:
        """Those of its instances, and of any that an upgrade removed and that left a draft."""
        others = {*self.paths.numbers_within(f"{DRAFT}*"), *dict(self.paths.numbered())}
        left = map(self.paths.target, sorted(n for n in others if n >= self._instances))
        targets = [*map(self.paths.target, range(self._instances))]
        targets += (path for path in left if os.path.exists(os.path.dirname(self._draft(path))))
        return list(dict.fromkeys(targets))

    def _draft(self, target: str) -> str:
        folder, name = os.path.split(target)
        tag = blake2b(os.fsencode(f"{self._name}/{name}"), digest_size=8).hexdigest()
        return os.path.join(folder, DRAFT + tag, name)


def carry_journal(draft: str, target: str) -> None:
    """The writers' counts go with their records. The old file's would be wrong for the new."""
    with suppress(FileNotFoundError):
        system.remove(journal_of(target))
    if os.path.exists(journal_of(draft)):
        sync(copy := shutil.copy(journal_of(draft), journal_of(draft) + "-new"))
        system.replace(copy, journal_of(target))


def inherit(new: str, old: str) -> None:
    """Gives a file the owner and permissions of the one that it replaces, if there is one."""
    with suppress(FileNotFoundError):
        system.copy_owner(os.stat(old), new)
        shutil.copymode(old, new)


class _Committed(Sink):
    """Tells a job that resumes after its commit that its records are written, and takes no more."""

    def __init__(self, path: str, done: int) -> None:
        self._path, self.done = path, done

    def write(self, records: Any) -> None:
        if any(True for _ in records):
            raise DatasetError(
                f"{self._path}: the draft that was to replace it is gone; start the job afresh",
                outage=True,
            )

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
