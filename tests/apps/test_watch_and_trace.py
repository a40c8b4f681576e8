import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from granules import Schedule
from granules_apps.commands.group import granules
from granules_apps.commands.options import runtime_options

GRANULES = [sys.executable, "-m", "granules_apps"]
WAITS = """
import os, time
from granules import Graph

def wait(ctx):
    while not os.path.exists("seen"):
        time.sleep(0.01)
    ctx.report("the result")

graph = Graph()
graph.add(wait, name="[/bold]x")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text("b a c\nc b c\n")


def run(*arguments):
    return subprocess.run([*GRANULES, *arguments], capture_output=True, text=True)


def spans(name):
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["name"] == name]


def test_off_a_terminal_an_app_ends_with_a_plain_table_and_keeps_its_result():
    done = run("wordcount", "words.txt", "--top", "1", "--watch", "--trace", "t.json")
    assert (done.returncode, done.stdout) == (0, "3 c\n")
    assert "done after" in done.stderr and "100%" in done.stderr and "\x1b" not in done.stderr
    assert done.stderr.endswith(".\n") and spans("round") and spans("done")


def test_a_failed_command_leaves_a_whole_trace_and_its_error_comes_last():
    Path("words.txt").write_bytes(b"\xff")
    done = run("wordcount", "words.txt", "--watch", "--trace", "t.json", "--transport", "inproc")
    assert done.returncode == 1 and "failed after" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: ")
    assert spans("failed") and spans("round") and sorted(os.listdir()) == ["t.json", "words.txt"]


def test_every_job_of_a_command_is_traced_beside_the_plugins_of_its_config(monkeypatch):
    @click.command()
    @runtime_options
    def command(start):
        with start() as rt:
            for _ in range(7):
                rt.submit(lambda ctx: None).result()
            rt.submit(lambda ctx: None, schedule=Schedule(every=1e4))

    Path("counting_plugin.py").write_text(
        "from granules.plugin import hookimpl\nheard = []\n"
        "@hookimpl\ndef granules_observers(): return [heard.append]"
    )
    monkeypatch.syspath_prepend(os.getcwd())
    Path("c.toml").write_text('plugins = ["counting_plugin"]\ntransport = "inproc"')
    done = CliRunner().invoke(command, ["--config", "c.toml", "--watch", "--trace", "t.json"])
    assert done.exit_code == 0, done.output
    assert (len(spans("done")), len(spans("cancelled"))) == (7, 1)
    assert done.stderr.count(" after ") == 5 and "5 longest of 8 jobs" in done.stderr
    assert [e.kind for e in sys.modules.pop("counting_plugin").heard].count("ended") == 8


@pytest.mark.parametrize(
    ("path", "cause"), [("no/t.json", "no such folder"), (".", "folder"), ("words.txt", "no trace")]
)
def test_a_bad_place_for_the_trace_is_refused_before_the_run(path, cause):
    done = CliRunner().invoke(granules, ["wordcount", "words.txt", "--trace", path])
    assert (done.exit_code, done.stdout) == (2, "") and cause in done.stderr
    assert Path("words.txt").read_text().startswith("b a c")


@pytest.mark.posix("a pseudo-terminal")
def test_a_terminal_shows_the_job_while_it_runs():
    Path("g.py").write_text(WAITS)
    ours, theirs = os.openpty()
    command = [*GRANULES, "run", "g.py", "--watch", "--nodes", "1"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as app:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
                if b"[/bold]x  activated" in shown:
                    Path("seen").touch()
        os.close(ours)
        assert (app.stdout.read(), app.wait()) == (b"the result\n", 0)
    assert b"running for" in shown and b"\x1b" not in shown.partition(b"done after")[2]
    assert b"[/bold]x  terminate" in shown


def test_mermaid_prints_the_graph_and_does_not_run_it():
    Path("g.py").write_text(WAITS)
    done = run("run", "g.py", "--mermaid")
    assert (done.returncode, done.stdout) == (0, 'flowchart LR\n    s0["#91;#47;bold#93;x"]\n')
