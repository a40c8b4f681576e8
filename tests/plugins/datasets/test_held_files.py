"""Files that another program has open, which matters on Windows."""

import os
import threading
from contextlib import closing
from functools import partial

import pytest

from granules import DatasetError
from granules.plugin import system
from granules_plugins.datasets.files import FilesDataset
from granules_plugins.datasets.follow import watcher
from granules_plugins.datasets.text.plain import TextDataset

windows = pytest.mark.skipif(not system.OPEN_HOLDS_NAME, reason="an open file hinders nobody here")


def written(path):
    (replacement := TextDataset(path).replacement("job", 1)).start()
    with closing(replacement.sink(0)) as sink:
        sink.write(["new"])
    return replacement


def test_a_file_that_is_open_for_a_moment_is_replaced(saved):
    replacement = written(path := saved("old\n", "日本.txt"))
    with path.open() as file:
        (timer := threading.Timer(0.1, file.close)).start()
        replacement.commit()
        timer.join()
    assert path.read_bytes() == b"new\n"


@windows
def test_a_file_that_stays_open_is_named_and_kept(saved):
    replacement = written(path := saved("old\n"))
    with path.open(), pytest.raises(DatasetError, match=r"data\.txt: another program has it open"):
        replacement.commit()
    assert path.read_bytes() == b"old\n"


@windows
def test_a_file_that_a_copy_holds_is_given_once_it_is_free(saved, tails):
    import _winapi

    path = saved("x", "in/a")
    (reader,) = tails(FilesDataset(path.parent, follow=True, settle=0))
    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_WRITE, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    assert reader.take() == []
    _winapi.CloseHandle(handle)
    assert reader.wait_for(1) == [path]
    assert reader.take() == []


def age(path, hours):
    os.utime(path, (1.7e9 - 3600 * hours,) * 2)


def test_a_writer_may_rotate_its_log_over_the_last_copy(saved, tails, monkeypatch):
    monkeypatch.setattr(watcher, "PERIOD", 3600)  # it looks at each file once names have changed
    (reader,) = tails(TextDataset(path := saved("", "app.log"), follow=True))
    for line in "abc":
        path.write_text(f"{line}\n")
        assert reader.take() == [line]
        os.replace(path, f"{path}.1")
        assert reader.take() == []


@windows
@pytest.mark.parametrize("content", ["old\n", ""])
def test_the_last_copy_is_left_alone_while_its_log_grows(content, saved, tails, monkeypatch):
    """Even `os.stat` opens it, and a rotation in that moment would fail."""
    copy, path = saved(content, "app.log.1"), saved("first\n", "app.log")
    age(path.parent, 1)
    (reader,) = tails(TextDataset(path, follow=True))
    assert reader.take() == ["first"]
    assert reader.news.wait(20)
    opened = []
    for owner, name in (os, "stat"), (system, "open_file"):
        monkeypatch.setattr(owner, name, partial(noting, opened, getattr(owner, name)))
    for line in "abc":
        with path.open("a") as file:
            file.write(f"{line}\n")
        assert reader.wait_for(1) == [line]
    assert str(path) in opened
    assert str(copy) not in opened


def noting(opened, function, path, *rest, **options):
    opened.append(path)
    return function(path, *rest, **options)


@pytest.mark.parametrize("quiet", [False, True])
def test_a_file_is_told_from_one_of_its_size_and_time_that_takes_its_name(quiet, saved):
    path, other = saved("a", "in/a"), saved("b", "b")
    for each in path, other:
        age(each, 3)
    if quiet:
        age(path.parent, 2)
    before, wanted = system.status(str(path)).st_ino, other.stat().st_ino
    os.replace(other, path)
    if quiet:
        age(path.parent, 1)
    assert system.status(str(path)).st_ino == wanted != before
