import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import pytest

from granules_apps.commands.options import smaller_than

GRANULES = [sys.executable, "-m", "granules_apps"]
IRIS = (Path(__file__).parents[2] / "../shared/data/csv/iris.csv").resolve()
POINTS = "x,y,kind\n10,10,b\n0,0,a\n0,2,a\n10,12,b\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("points.csv").write_text(POINTS)
    Path("words.txt").write_text("b a c\nc b c\n")


def run(*arguments, **options):
    return subprocess.run([*GRANULES, *arguments], capture_output=True, encoding="utf-8", **options)


def test_wordcount_prints_the_commonest_words_and_nothing_else():
    done = run("wordcount", "words.txt", "--top", "2")
    assert (done.returncode, done.stdout, done.stderr) == (0, "3 c\n2 b\n", "")


def test_wordcount_json_has_every_count_in_the_encoding_given():
    Path("words.txt").write_bytes("é a é".encode("cp1252"))
    done = run("wordcount", "words.txt", "--json", "--encoding", "cp1252", "--transport", "inproc")
    assert list(json.loads(done.stdout).items()) == [("é", 2), ("a", 1)]


def test_markup_and_control_characters_stay_text():
    Path("words.txt").write_text("[/bold] \x1b[2J")
    assert run("wordcount", "words.txt").stdout == "1 \\x1b[2J\n1 [/bold]\n"


def test_a_reader_that_leaves_early_causes_no_error():
    Path("words.txt").write_text("\n".join(map(str, range(50_000))))
    with subprocess.Popen([*GRANULES, "wordcount", "words.txt"], stdout=PIPE, stderr=PIPE) as app:
        assert app.stdout.readline() == b"1 0\n"
        app.stdout.close()
        assert (app.stderr.read(), app.wait()) == (b"", 0)


def test_a_piped_wordcount_loads_neither_numpy_nor_rich():
    done = run("wordcount", "words.txt", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "rich"}


@pytest.mark.parametrize(("options", "processes"), [([], 1), (["--nodes", "1"], 2)])
@pytest.mark.posix("getrusage")
def test_a_small_input_starts_nodes_only_if_they_are_asked_for(options, processes):
    script = "import os, sys; from granules_apps.cli import main\ntry: main()\nfinally: "
    script += "import resource as r; print(1 + bool(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss))"
    command = [sys.executable, "-c", script, "wordcount", "words.txt", "--top", "1", *options]
    assert subprocess.check_output(command, text=True) == f"3 c\n{processes}\n"


@pytest.mark.posix("named pipes")
def test_the_size_of_an_input_counts_folders_globs_packing_and_pipes(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    os.makedirs("in/deep")
    Path("in/deep/a.txt").write_text("x" * 50)
    Path("in/.hidden").write_text("which is not read")
    Path("b.gz").write_text("x" * 5)
    os.mkfifo("pipe")
    for paths in ["in"], ["~/in"], ["in/**/*.txt"], ["b.gz"], ["absent", "in/deep/a.txt"]:
        assert (smaller_than(50, paths), smaller_than(51, paths)) == (False, True)
    assert not smaller_than(1 << 60, ["pipe"])


@pytest.mark.posix("a pseudo-terminal")
def test_a_terminal_shows_progress_apart_from_the_result():
    ours, theirs = os.openpty()
    script = "from granules_apps import cli, commands; import granules_apps.commands.terminal; "
    script += "commands.terminal.DELAY = 0; cli.main()"
    command = [sys.executable, "-c", script, "wordcount", "words.txt", "--top", "1"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=PIPE, stderr=theirs, env=environment) as app:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while piece := os.read(ours, 4096):
                shown += piece
        os.close(ours)
        assert app.stdout.read() == b"3 c\n"
    assert b"6 words" in shown


@pytest.mark.skipif(not IRIS.exists(), reason="needs the shared data")
def test_kmeans_finds_the_best_clustering_of_iris_and_says_what_it_left_out():
    done = run("kmeans", IRIS, "-k", "3", "--json")
    result = json.loads(done.stdout)
    assert result["inertia"] == pytest.approx(78.85144142614601, rel=1e-12)
    assert result["sizes"] == [50, 62, 38]
    assert "species" in done.stderr


@pytest.mark.parametrize(
    "source", ["~/points.csv", pytest.param("/dev/stdin", marks=pytest.mark.posix("/dev/stdin"))]
)
def test_kmeans_prints_a_table_and_writes_labels_in_input_order(source, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, os.getcwd())
    done = run("kmeans", source, "-k", "2", "--labels", "out", "--nodes", "3", input=POINTS)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert rows[1:3] == [["0", "2", "0", "1"], ["1", "2", "10", "11"]]
    assert Path("out").read_text() == "1\n0\n0\n1\n"


def test_kmeans_says_when_it_has_not_converged():
    done = run("kmeans", "--random", "500", "-k", "4", "--max-iter", "1", "--json")
    result = json.loads(done.stdout)
    assert (sum(result["sizes"]), result["converged"]) == (500, False)
    assert "did not converge" in done.stderr


@pytest.mark.posix("symbolic links")
def test_labels_never_replace_the_input_even_through_a_link():
    os.symlink("points.csv", "link")
    done = run("kmeans", "points.csv", "-k", "2", "--labels", "link")
    assert done.returncode == 1
    assert Path("points.csv").read_text() == POINTS


def test_a_failed_run_leaves_the_old_labels_and_no_other_file():
    Path("out").write_text("old")
    assert run("kmeans", "points.csv", "-k", "9", "--labels", "out").returncode == 1
    assert Path("out").read_text() == "old"
    assert sorted(os.listdir()) == ["out", "points.csv", "words.txt"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("wordcount absent.txt", "absent.txt: no such file"),
        ("wordcount *.md", "*.md: no file matches"),
        ("wordcount latin.txt", "latin.txt"),
        ("kmeans absent.npy -k 1", "absent.npy: no such file"),
        ("kmeans latin.txt -k 1", "pass --encoding with"),
        ("kmeans points.csv -k 1 --labels absent/out", "absent/out: cannot be written"),
    ],
)
def test_bad_input_gives_one_line_that_names_the_file(arguments, named):
    Path("latin.txt").write_bytes(b"caf\xe9\n1\n")
    done = run(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert named in line
    assert (done.returncode, done.stdout) == (1, "")


@pytest.mark.parametrize(
    "arguments",
    [
        "kmeans -k 2",
        "kmeans points.csv --random 5 -k 2",
        "kmeans points.csv -k 0",
        "wordcount words.txt --encoding hex",
        "wordcount words.txt --transport pigeon",
    ],
)
def test_bad_options_give_no_traceback(arguments):
    done = run(*arguments.split())
    assert done.returncode in (1, 2)
    assert done.stderr.splitlines()[-1].startswith("Error: ")
    assert "Traceback" not in done.stderr


@pytest.mark.posix("SIGINT")
def test_ctrl_c_exits_quietly_with_130():
    os.mkfifo("slow.csv")
    command = [*GRANULES, "kmeans", "slow.csv", "-k", "2"]

    def as_in_a_terminal():  # a shell starts background jobs with the signal ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with (
        subprocess.Popen(command, stderr=PIPE, preexec_fn=as_in_a_terminal) as app,
        open("slow.csv", "w"),  # which returns once the command is reading
    ):
        app.send_signal(signal.SIGINT)
        assert (app.stderr.read(), app.wait()) == (b"", 130)


@pytest.mark.parametrize(
    ("command", "content", "advice", "result"),
    [
        ("wordcount", "é é\n".encode() + b"\xe9\n", "--on-malformed 'skip'", "2 é"),
        ("wordcount", "abc abc".encode("utf-16-be"), "--encoding 'utf-16-be'", "2 abc"),
        ("kmeans -k 1 --json", b"x,y\nwide,tall\n1,2\n", "--skip 2", "[[1.0, 2.0]]"),
        ("kmeans -k 1 --json", b"0,1\n1.5,2.5\n", "--header", "[[1.5, 2.5]]"),
        ("kmeans -k 1 --json", b"x;y\n1,234;2\n", "--decimal ','", "[[1.234, 2.0]]"),
        ("kmeans -k 1 --json", b'"A" b\t7\n', "--no-quoting", "[[7.0]]"),
    ],
)
def test_advice_names_a_flag_that_works(command, content, advice, result):
    Path("given").write_bytes(content)
    words = [*command.split(), "given", "--nodes", "1", "--transport", "inproc"]
    assert advice in run(*words).stderr
    assert result in run(*words, *shlex.split(advice)).stdout
