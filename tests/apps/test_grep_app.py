import gzip
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from granules import DatasetError, Runtime
from granules_apps import grep as app
from granules_apps.grep import Match, grep
from granules_plugins.datasets.packing import PACKINGS, pack

GREP = [sys.executable, "-m", "granules_apps", "grep"]
needs_grep = pytest.mark.skipif(not shutil.which("grep"), reason="grep is not installed")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rt():
    with Runtime(nodes=2) as runtime:
        yield runtime


def run(*command, **options):
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, capture_output=True, env=environment, **options)
    return done.returncode, done.stdout, len(done.stderr.splitlines())


@needs_grep
def test_lines_and_numbers_are_those_of_grep_wherever_the_pieces_are_cut(rt, monkeypatch):
    rng = random.Random(0)
    words = ["cat", "Cat", "concat", "é", "É", "42", "a.b", "", "\t", "x" * 90, "«", "\\"]
    lines = [" ".join(rng.choices(words, k=rng.randrange(4))) for _ in range(150)]
    Path("a").write_text("\n".join(lines))
    Path("b").write_text("\n".join(lines[::-1]) + "\n")
    patterns = ["cat", "", "^$", r"\<cat\>", "[[:digit:]]+$", "^[^[:lower:] ]", "é|a[.]b", "42\né"]
    patterns += ["^[[:punct:]]", "^[[:space:]\\]", "[\\]", "^[[=c=]]a", "^[^[:graph:]]"]
    for number, pattern in enumerate(patterns):
        monkeypatch.setattr(app, "PIECE", [7, 64, 1000][number % 3])
        found = grep(pattern, ["a", "b"], rt, ignore_case=number == 6)
        ours = "".join(f"{path}:{number}:{line}\n" for path, number, line in found)
        flags = "-Eni" if number == 6 else "-En"
        assert (0, ours.encode(), 0) == run("grep", flags, pattern, "a", "b"), pattern


@needs_grep
@pytest.mark.parametrize(
    "arguments",
    [
        "-n 99$ numbers",
        "-ci ONE small empty binary missing numbers",
        "one small binary",
        "absent small",
        "( small",
    ],
)
def test_the_command_has_the_output_and_status_of_grep(arguments):
    Path("numbers").write_text("".join(f"{n}\n" for n in range(400_000)))
    Path("small").write_bytes(b"one\r\ntwo\rone\n\x1b[2Jone")
    Path("binary").write_bytes(b"\0\none\n")
    Path("empty").touch()
    assert run(*GREP, *arguments.split()) == run("grep", "-E", *arguments.split())


def test_folders_gzip_and_windows_files_give_the_clean_lines(rt):
    Path("logs/old").mkdir(parents=True)
    Path("logs/new").write_bytes(b"\xef\xbb\xbfend\r\nend\xff\r\n")
    Path("logs/old/1.gz").write_bytes(gzip.compress(b"x\nend\n"))
    expected = [Match("logs/new", 1, "end"), Match("logs/old/1.gz", 2, "end")]
    assert list(grep("^end$", "logs", rt)) == list(grep("^end$", "logs/**", rt)) == expected
    Path("wide").write_text("end", encoding="utf-16")
    Path("cut.gz").write_bytes(gzip.compress(b"end\n")[:-6])
    for path, cause in ("wide", "UTF-16"), ("cut.gz", "truncated"), ("none", "No such file"):
        with pytest.raises(DatasetError, match=cause):
            list(grep("end", path, rt))


def test_the_search_stays_a_few_pieces_ahead_of_its_reader(rt, monkeypatch):
    monkeypatch.setattr(app, "PIECE", 4)
    Path("a").write_text("hit\n")
    paths = iter(["a"] * 1000)
    found = grep("hit", paths, rt)
    assert next(found) == Match("a", 1, "hit")
    found.close()
    assert len(list(paths)) == 1000 - app.AHEAD * rt.cores


def test_an_endless_pipe_is_searched_until_the_reader_leaves():
    with (
        subprocess.Popen(["yes"], stdout=subprocess.PIPE) as source,
        subprocess.Popen(
            [*GREP, "-n", "y", "-"],
            stdin=source.stdout,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as search,
    ):
        assert search.stdout.readline() == b"1:y\n"
        search.stdout.close()
        assert (search.stderr.read(), search.wait()) == (b"", 0)


@pytest.mark.parametrize("ending", PACKINGS)
def test_packed_files_are_searched_up_to_any_cut(rt, ending):
    name = f"log{ending}"
    packed = pack(name, b"hit\nmiss\n")
    Path(name).write_bytes(packed * 2)
    assert [match.number for match in grep("hit", name, rt)] == [1, 3]
    Path(name).write_bytes(packed + packed[:12])
    found = grep("hit", name, rt)
    assert next(found) == Match(name, 1, "hit")
    with pytest.raises(DatasetError, match="truncated"):
        list(found)


def test_standard_input_is_read_from_where_it_stands_and_may_be_a_socket():
    Path("a").write_text("head x\nbody x\n")
    with open("a", "rb", buffering=0) as rest:
        rest.read(7)
        assert run(*GREP, "x", "-", stdin=rest) == (0, b"body x\n", 0)
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            ours.sendall(b"x\n")
        assert run(*GREP, "x", "-", stdin=theirs) == (0, b"x\n", 0)
