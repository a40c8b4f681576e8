import os
import shutil
import sys
from functools import partial
from hashlib import blake2b
from math import inf

import numpy as np
import pytest

from granules.plugin.system import identity, replace
from granules_plugins.datasets.files import FilesDataset
from granules_plugins.datasets.follow import watcher
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.text.plain import TextDataset

KINDS = {"text": TextDataset, "npy": NpyDataset, "files": partial(FilesDataset, settle=0)}


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    monkeypatch.setattr(watcher, "CHEAP_SCAN", inf)


def fill(kind, folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for n in numbers:
        with (folder / f"part{n}x").open("wb") as file:
            np.save(file, [n]) if kind == "npy" else file.write(b"same\n%d\n" % n)


def taken(readers, limit=None):
    found = [record for reader in readers for record in reader.take(limit)]
    return sorted(int(str(getattr(r, "name", r)).strip("partx")) for r in found if r != "same")


in_use = pytest.mark.posix("to replace or remove files while their folder is watched")


def restore(old, new):
    shutil.copytree(old, new, copy_function=shutil.copy)
    shutil.rmtree(old)
    new.rename(old)
    return old


def restore_each(old, new):
    for path in list(old.glob("*/*")):
        os.replace(shutil.copy2(path, new), path)
    return old


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize(
    "move", [shutil.move, shutil.copytree, restore, pytest.param(restore_each, marks=in_use)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_that_is_moved_or_copied_is_not_read_again(
    kind, move, instances, tmp_path, tails, monkeypatch
):
    fill(kind, (home := tmp_path / "0") / "in", range(12))
    monkeypatch.chdir(home)
    readers = tails(KINDS[kind]("in", follow=True), instances, reopen=True)
    assert taken(readers) == list(range(12))
    for turn in 1, 2:
        monkeypatch.chdir(tmp_path)  # Windows cannot move the current folder
        home = move(home, tmp_path / str(turn))
        monkeypatch.chdir(home)
        fill(kind, home / "in", new := range(12 * turn, 12 * turn + 12))
        for reader in readers:
            reader.dataset = KINDS[kind]("in", follow=True)
        assert taken(readers) == list(new)


def test_a_file_that_is_delivered_again_is_a_new_one(tmp_path, tail, saved):
    os.utime(path := saved("x", "go"), (1, 1))
    reader = tail(FilesDataset(tmp_path, follow=True, settle=0))
    assert reader.take() == [path]
    replace(saved("x", ".new"), path)
    assert reader.take() == [path]


def test_files_given_under_format_1_do_not_come_again(tmp_path, tails, saved):
    new = saved("y", "new")
    with saved("x", "old").open() as old:
        inode, birth = identity(old.fileno())
    (reader,) = tails(FilesDataset(tmp_path, follow=True, settle=0))
    tag = blake2b(f"{inode} {birth or old.name}".encode(), digest_size=8).digest()
    reader.cursor = {"given": tag, "missing": b""}
    assert reader.take() == [new]


@pytest.mark.parametrize("kind", KINDS)
@in_use
def test_the_work_of_reading_moving_and_emptying_a_folder_is_linear(kind, tmp_path):
    def drain(reader):
        count, more = 0, True
        while more:
            records, _, more = reader.read(1)
            count += len(records)
        return count

    def calls(count):
        fill(kind, folder := tmp_path / str(count), range(count))
        dataset, events = KINDS[kind](folder, follow=True), []
        reader = dataset.open(dataset.partitions(1)[0], None, lambda: None)
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert drain(reader) == count * (2 if kind == "text" else 1)
            restore(folder, tmp_path / "copy")
            assert not drain(reader)
            for path in folder.iterdir():
                path.unlink()
            assert not drain(reader)
        finally:
            sys.setprofile(None)
            reader.close()
        return len(events)

    assert calls(400) < 16 * calls(50)
