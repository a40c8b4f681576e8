"""The commands give the same bytes on every system, with a shell that expands nothing."""

import os
import subprocess
import sys

import numpy as np
import pytest

from granules.plugin import system

WORDS = "żółw 日本 żółw\r\n".encode()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "дом").mkdir()
    monkeypatch.chdir(home)
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(home))
    (home / "é.txt").write_bytes(WORDS)
    return home


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "granules_apps", *arguments], capture_output=True)
    return done.returncode, done.stdout, done.stderr


def test_a_pipe_gets_utf8_and_line_feeds():
    assert run("wordcount", "~/*.txt", "--checkpoint", "saved") == (
        0,
        "2 żółw\n1 日本\n".encode(),
        b"",
    )


def test_the_pattern_of_grep_is_not_taken_for_a_glob(home):
    (home / ".other").touch()
    assert run("grep", ".*", "~/é.txt") == (0, WORDS, b"")


def test_matmul_replaces_a_product_under_the_home_folder(home):
    np.save("a.npy", a := np.arange(4.0).reshape(2, 2))
    (home / "c.npy").write_bytes(b"old")
    assert run("matmul", "~/a.npy", "~/a.npy", "-o", "~/c.npy") == (0, b"", b"")
    assert np.array_equal(np.load("c.npy"), a @ a)


def test_plugins_lists_each_once():
    rows = [tuple(line.split()[:2]) for line in run("plugins")[1].splitlines()]
    assert rows.count((b"dataset", b"stream")) == 1


@pytest.mark.skipif(system.PROCESS_GROUPS, reason="exec works here")
def test_exec_says_in_one_line_that_it_does_not_work():
    status, out, errors = run("exec", "sort {}", os.devnull)
    assert (status, out) == (1, b"")
    assert errors == b"Error: exec does not work on Windows; run it under WSL\n"
