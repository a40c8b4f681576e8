import gzip
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import granules
from granules import DatasetError, Runtime
from granules_apps.grep import Match, grep, pieces, search, threads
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
        monkeypatch.setattr(pieces, "PIECE", [7, 64, 1000][number % 3])
        monkeypatch.setattr(search, "LARGE", [0, 1 << 30][number // 2 % 2])
        found = grep(pattern, ["a", "b"], rt if number % 4 == 1 else None, ignore_case=number == 6)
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
        "-n % small 5%d",
        "-ni \\<ЁЖ.?\\> 5%d",
        "-n a+b$ huge",
        "-n 7 numbers --nodes=1",
        "absent small",
        "( small",
    ],
)
def test_the_command_has_the_output_and_status_of_grep(arguments):
    Path("numbers").write_text("".join(f"{n}\n" for n in range(400_000)))
    Path("small").write_bytes(b"one\r\ntwo\rone\n\x1b[2Jone")
    Path("binary").write_bytes(b"\0\none\n")
    Path("empty").touch()
    Path("5%d").write_text("100%d %s\nёжики\n«ёжи»\n%\n")
    Path("huge").write_text(f"ab\n{'a' * 3_000_000}b\nb\nab")
    theirs = arguments.removesuffix("--nodes=1").split()
    assert run(*GREP, *arguments.split()) == run("grep", "-E", *theirs)


def test_a_plain_search_loads_no_engine_and_nothing_heavy():
    Path("a").write_text("hit\n")
    command = [sys.executable, "-X", "importtime", *GREP[1:], "-n", "hit", "a"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.stdout, "hyperscan" in imported) == ("1:hit\n", True)
    assert not imported & {"attrs", "granules.host", "numpy", "pluggy", "psutil", "rich"}


@pytest.mark.skipif(granules.usable_cores() < 2, reason="one core gains nothing from nodes")
@pytest.mark.parametrize(("pattern", "runtimes"), [("0$", 1), ("999$", 0)])
def test_nodes_take_over_a_search_in_which_many_lines_match(monkeypatch, pattern, runtimes):
    started = []
    monkeypatch.setattr(granules, "Runtime", lambda: started.append(1) or Runtime(nodes=1))
    monkeypatch.setattr(pieces, "PIECE", 10_000)
    monkeypatch.setattr(threads, "CROWDED", 50)
    monkeypatch.setattr(threads, "WORTH_NODES", 1000)
    Path("a").write_text("".join(f"{n}\n" for n in range(1, 30_000)))
    expected = [Match("a", n, str(n)) for n in range(1, 30_000) if str(n).endswith(pattern[:-1])]
    assert (list(grep(pattern, "a")), len(started)) == (expected, runtimes)


@pytest.mark.posix("SIGINT")
def test_ctrl_c_ends_a_search_that_backtracks():
    Path("a").write_text("aa\n" + "-\n" * 2_500_000 + "a" * 99 + "!\n")
    with subprocess.Popen(
        [*GREP, "--backtrack", r"^(a+)+\1$", "a"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as app:
        assert app.stdout.readline() == b"aa\n"
        app.send_signal(signal.SIGINT)
        assert app.wait() == 130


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
    monkeypatch.setattr(pieces, "PIECE", 4)
    Path("a").write_text("hit\n")
    paths = iter(["a"] * 1000)
    found = grep("hit", paths, rt)
    assert next(found) == Match("a", 1, "hit")
    found.close()
    assert len(list(paths)) == 1000 - search.AHEAD * rt.cores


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
