import json
import shlex
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from granules import GranulesError, GraphError, Runtime

RUN = [sys.executable, "-m", "granules_apps", "run"]
PIPELINE = """
from granules import Graph, Schedule

def double(ctx):
    for row in ctx.read("in"):
        ctx.emit({"value": 2 * int(row["value"])})

def store(ctx):
    for row in ctx.receive():
        ctx.write("out", [row])
        ctx.report(row)

graph = Graph()
graph.connect(graph.add(double, 2, datasets=["in"]), graph.add(store, datasets=["out"]))

def ticks():
    graph = Graph()
    tick = graph.add(lambda ctx: ctx.emit(0), name="tick", schedule=Schedule(every=0.01))
    def show(ctx):
        ctx.receive()
        ctx.report("drained" if ctx.inputs_ended else "tick")
    graph.connect(tick, graph.add(show))
    return graph
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pipeline.py").write_text(PIPELINE)


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True)


def test_one_graph_moves_from_files_to_a_database_and_to_another_transport():
    Path("site").mkdir()
    Path("site/in.csv").write_text("value\n1\n2\n3\n")
    Path("site/files.toml").write_text("""
        transport = "inproc"
        datasets.in = { kind = "csv", path = "in.csv" }
        datasets.out = { kind = "sqlite", path = "plant.db", table = "twice" }
    """)
    Path("site/tables.toml").write_text("""
        transport = "shm"
        nodes = 2
        datasets.in = { kind = "sqlite", path = "plant.db", table = "twice" }
        datasets.out = { kind = "sqlite", path = "plant.db", table = "again" }
    """)
    for config, expected in ("files", [2, 4, 6]), ("tables", [4, 8, 12]):
        done = run("pipeline.py:graph", "--config", f"site/{config}.toml", "--json")
        assert (done.returncode, done.stderr) == (0, "")
        assert sorted(json.loads(line)["value"] for line in done.stdout.splitlines()) == expected
    with closing(sqlite3.connect("site/plant.db")) as database:
        assert database.execute("SELECT sum(value) FROM again").fetchone() == (24,)


@pytest.mark.posix("SIGTERM")
def test_sigterm_lets_the_job_drain():
    command = [*RUN, "pipeline.py:ticks", "--nodes", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "tick\n"
        process.send_signal(signal.SIGTERM)
        assert (process.stdout.read().split()[-1], process.wait()) == ("drained", 0)


SERVICE = """
from granules import Graph, Schedule, Task

class Counter(Task):
    schedule = Schedule(every=0.01)

    def __init__(self, label):
        self.label, self.count = label, 0

    def run(self, ctx):
        self.count += 1
        ctx.report(f"{self.label} {self.count}")

def old():
    graph = Graph()
    graph.add(Counter("old"), name="kept")
    graph.add(Counter("spare"), name="it's [spare]")
    return graph

def new():
    graph = Graph()
    graph.add(Counter("new"), name="kept")
    return graph
"""


@pytest.mark.posix("SIGTERM")
def test_a_changed_graph_is_refused_with_the_flags_that_let_it_go_on():
    Path("service.py").write_text(SERVICE)
    options = ["--checkpoint=saved", "--checkpoint-every=0.01", "--transport=inproc", "--nodes=1"]
    with subprocess.Popen([*RUN, "service.py:old", *options], stdout=subprocess.PIPE) as process:
        labels = (line.split()[0] for line in process.stdout)
        assert b"old" in labels and b"spare" in labels
        process.send_signal(signal.SIGTERM)
        process.communicate()
    for advice in ["--upgrade"], ["--drop", "it's [spare]"]:
        (line,) = run("service.py:new", *options).stderr.splitlines()
        assert shlex.join(advice) in line
        options += advice
    done = run("service.py:new", *options, "--stop-after=0.2")
    kept = [line.split() for line in done.stdout.splitlines() if not line.startswith("spare")]
    assert [int(count) for _, count in kept] == list(range(1, len(kept) + 1)), done.stderr
    assert (kept[0][0], kept[-1][0]) == ("old", "new")


def test_checkpoint_show_prints_tables_or_json_without_the_jobs_code():
    Path("job.py").write_text("""if True:
        from granules import Graph
        graph = Graph()
        graph.add(lambda ctx: ctx.report(1), 2, name="[bold]\\x1b[2J")
    """)
    assert run("job.py", "--checkpoint=saved", "--transport=inproc").stdout == "1\n1\n"
    Path("job.py").unlink()
    show = [*RUN[:-1], "checkpoint", "show"]
    lines = subprocess.check_output([*show, "saved"], text=True).splitlines()
    assert lines[0] == "The job is finished."
    assert ["[bold]\\x1b[2J", "2", "2", "2"] in [line.split()[:4] for line in lines]
    summary = json.loads(subprocess.check_output([*show, "saved", "--json"]))
    assert (summary["stages"][0]["rounds"], summary["waiting_reports"]) == (2, 2)
    done = subprocess.run([*show, "absent"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "Error: absent: no such folder\n")


def test_a_mistake_on_the_command_line_is_one_line():
    Path("granules.toml").write_text("nodez = 1")
    for arguments, message in [
        (["pipeline.py:grap"], "its graphs are: graph"),
        (["pipeline.py", "--config", "granules.toml"], "did you mean 'nodes'"),
    ]:
        done = run(*arguments)
        assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("transprot = 'shm'", "did you mean 'transport'"),
        ("transport = 'smh'", "shm"),
        ("nodes = '2'", "nodes must be"),
        ("nodes = 0", "nodes"),
        ("nodes = ", "line 1"),
        ("[dataset.a]\nkind = 'csv'", "did you mean 'datasets'"),
        ("[datasets.a]\nkinds = 'csv'", r"\[datasets.a\].*did you mean 'kind'"),
        ("[datasets.a]\nkind = 'cvs'\npath = 'a'", "csv"),
        ("[datasets.a]\nkind = 'csv'\npaths = 'a'", "did you mean 'path'"),
        ("[datasets.a]\nkind = 'csv'\npath = 'a'\nfolow = true", "did you mean 'follow'"),
        ("[datasets.a]\nkind = 'sqlite'\npath = 'a'\ntabel = 't'", "did you mean 'table'"),
        ("[datasets.a]\nkind = 'stream'\ntopik = 't'", "did you mean 'topic'"),
        ("plugins = ['no_such_plugin']", "no_such_plugin"),
        (r'datasets.d = {kind = "text", path = "C:\Users\a.txt"}', "hex value.*single quotes"),
        (r'datasets.d = {kind = "text", path = "data\new.txt"}', "control char.*single quotes"),
    ],
)
def test_a_mistake_in_the_file_names_the_file_and_the_cure(text, message):
    Path("granules.toml").write_text(text + "\n")
    with pytest.raises(GranulesError, match=f"^granules.toml: .*{message}"):
        Runtime.from_config("granules.toml").close()


def test_keywords_override_the_file_and_a_dataset_that_it_lacks_is_named():
    Path("granules.toml").write_text("nodes = 9\ndatasets.readings = {kind='stream', topic='t'}")
    with Runtime.from_config("granules.toml", nodes=1, transport="inproc") as rt:
        job = rt.submit(lambda ctx: [*map(ctx.report, ctx.read("readings"))], datasets=["readings"])
        with rt.stream("t") as stream:
            stream.publish(5)
        assert (rt.nodes, job.result(60)) == (1, [5])
        with pytest.raises(GraphError, match="did you mean 'readings'"):
            rt.submit(print, datasets=["reading"])
