import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = """
import dataclasses, enum, os
from granules import Graph, Schedule, Task

class Kind(enum.Enum):
    EVEN, ODD = 0, 1

@dataclasses.dataclass
class Item:
    n: int
    kind: Kind

class Source(Task):
    schedule = Schedule(every=0.01)
    def run(self, ctx):
        ctx.emit(Item(ctx.round, Kind(ctx.round % 2)))
        if os.path.exists("end"):
            ctx.finish()

class Lagging(Task):
    def __init__(self):
        self.last = Item(-1, Kind.ODD)
    def run(self, ctx):
        for item in ctx.receive(limit=1) if ctx.round % 2 or os.path.exists("end") else ():
            assert type(item) is type(self.last) is Item and self.last.kind is Kind(1 - item.n % 2)
            self.last = item
            ctx.report(item)

graph = Graph()
graph.connect(graph.add(Source()), graph.add(Lagging()))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*arguments):
    command = [sys.executable, "-m", "granules_apps", *arguments, "--nodes=2", "--transport=inproc"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run(*arguments):
    with start(*arguments) as process:
        return *process.communicate(timeout=60), process.returncode


@pytest.mark.posix("SIGTERM")
def test_run_prints_the_whole_output_after_a_kill_a_suspension_and_its_end():
    Path("script.py").write_text(SCRIPT)
    arguments = "run", "script.py", "--checkpoint=saved", "--checkpoint-every=0.05"
    for lines, number, status in (3, signal.SIGKILL, -9), (30, signal.SIGTERM, 0):
        with start(*arguments) as process:
            assert all(process.stdout.readline() for _ in range(lines))
            process.send_signal(number)
            errors = process.communicate(timeout=60)[1]
        assert process.returncode == status
    assert "suspended" in errors
    Path("end").touch()
    out, errors, status = run(*arguments)
    assert (errors, status) == ("", 0) and len(lines := out.splitlines()) >= 30
    assert [line.split(",")[0] for line in lines] == [f"Item(n={n}" for n in range(len(lines))]
    assert run(*arguments) == (out, "", 0)


@pytest.mark.parametrize("app", [["wordcount"], ["kmeans", "-k3", "--starts=1"]])
def test_an_app_prints_its_result_again_and_refuses_changed_input(app):
    np.savetxt("in.txt", np.random.default_rng(0).integers(9, size=(200, 2)))
    arguments = *app, "in.txt", "--checkpoint=saved"
    expected = run(*arguments[:-1])
    assert expected[0] and run(*arguments) == run(*arguments) == expected
    Path("in.txt").write_text(Path("in.txt").read_text() + "1 1\n")
    out, errors, status = run(*arguments)
    assert (out, errors.count("\n"), status) == ("", 1, 1) and "checkpoint" in errors


def test_wordcount_refuses_to_count_its_own_checkpoints():
    Path("in.txt").write_text("word\n")
    out, errors, status = run("wordcount", ".", "--checkpoint=saved")
    assert (out, status) == ("", 1) and "would be counted" in errors
    assert run("wordcount", ".", "--checkpoint=.saved") == ("1 word\n", "", 0)
