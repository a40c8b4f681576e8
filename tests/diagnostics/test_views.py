import json
import os
import re
import subprocess
import sys
import time
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from granules import GranulesError, Graph, Runtime, Schedule, TaskError, dataset, write_trace

NASTY = '<script>"[/b]\x1b[2J\n%%{x}`*\udc80'


@pytest.fixture
def inproc():
    with Runtime(nodes=2, transport="inproc") as rt:
        yield rt


def finished(rt, work, **options):
    job = rt.submit(work, **options)
    job.result()
    return job


def tracks(path):
    """The spans of each named track."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    found = {tid: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid in names}
    for spans in found.values():
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
    return {names[tid]: spans for tid, spans in found.items()}


def test_stats_print_render_and_convert_with_names_as_text(inproc):
    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit(1), 500, name="many")
    graph.connect(source, graph.add(lambda ctx: ctx.report(len(ctx.receive())), name=NASTY))
    metadata = {"path": Path("a"), (1, 2): np.int64(3), "limit": float("inf")}
    stats = finished(inproc, graph, metadata=metadata).stats()

    text = str(stats)
    assert text == repr(stats) and len(text.splitlines()) < 25
    assert re.search(r"^many x500 +terminate +500 ", text, re.M) and "least busy" in text
    assert (text + stats.explain()).replace("\n", "").isprintable() and "\\x1b[2J" in text

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(stats._repr_html_())
    assert tags == {"div", "p", "b", "table", "thead", "tr", "th", "td"}
    assert "&lt;script&gt;" in stats._repr_html_()

    plain = json.loads(stats.to_json())
    assert plain == stats.to_dict()
    assert plain["metadata"] == {"path": "a", "(1, 2)": 3, "limit": "inf"}
    assert plain["stages"]["many"]["rounds"] == len(plain["stages"]["many"]["instances"]) == 500
    assert plain["stages"][NASTY]["messages_in"] == plain["edges"][0]["sent"] == 500


def test_rich_is_loaded_only_to_print_and_a_narrow_or_coloured_terminal_changes_nothing():
    code = """if True:
        import sys, granules
        with granules.Runtime(nodes=1, transport="inproc") as rt:
            job = rt.submit(lambda ctx: None, name="[red]:smile:")
            job.result()
        job.explain()
        print("rich" in sys.modules, job.stats())"""
    terminal = os.environ | {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}
    text = subprocess.check_output([sys.executable, "-c", code], text=True, env=terminal)
    assert text.startswith("False job") and "\x1b" not in text
    assert re.search(r"^\[red]:smile: +terminate +0 +1( |$)", text, re.M)


def test_a_trace_has_every_round_and_superstep_at_its_wall_time(tmp_path):
    def step(ctx):
        ctx.report((ctx.index, ctx.round, time.time()))
        time.sleep(0.01)
        ctx.sync()

    with Runtime(nodes=2) as rt:
        options = {"instances": 2, "gang": True, "schedule": Schedule(count=3), "name": NASTY}
        job = finished(rt, step, trace=True, **options)
    job.trace(path := tmp_path / "t.json")
    found, origin = tracks(path), json.loads(path.read_text())["otherData"]["origin"]
    for index, round, when in job.result():
        spans = found[f"{NASTY}[{index}]"]
        assert [span["name"] for span in spans] == ["setup", *["round"] * 3, "teardown"]
        span = spans[1 + round]
        assert span["args"] == {"round": round} and span["dur"] >= 9_999
        assert -50e3 < (when - origin) * 1e6 - span["ts"] < span["dur"] + 50e3
    assert [s["name"] for s in found[f"{NASTY} supersteps"]] == ["compute", "exchange"] * 6
    assert os.listdir(tmp_path) == ["t.json"]


def test_a_trace_has_the_round_that_failed_and_the_one_that_still_runs(
    inproc, tmp_path, eventually
):
    def long(ctx):
        while not ctx.cancelled:
            time.sleep(0.005)

    def observer(event):
        pass

    observer.trace = True
    failed = inproc.submit(lambda ctx: 1 / 0, name="bad", observer=observer)
    with pytest.raises(TaskError):
        failed.result()
    running = inproc.submit(long, trace=True)
    eventually(lambda: running.stats().stages["long"].busy > 0.05)
    write_trace(tmp_path / "t.json", [failed, running])
    found = tracks(tmp_path / "t.json")
    assert found["bad"][-1]["name"] == "failed" and found["bad[0]"][1]["name"] == "round"
    assert found["long[0]"][-1]["name"] == "round" and found["long[0]"][-1]["dur"] > 50_000


def test_a_trace_that_cannot_be_made_leaves_the_old_file(inproc, tmp_path, monkeypatch):
    (path := tmp_path / "t.json").write_text("old")
    with pytest.raises(GranulesError, match="trace=True"):
        finished(inproc, lambda ctx: None).trace(path)
    job = finished(inproc, lambda ctx: None, trace=True)
    with pytest.raises(GranulesError, match="cannot be written: No such file"):
        job.trace(tmp_path / "no" / "t.json")
    monkeypatch.setattr("granules.diagnostics.trace._Process.span", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        job.trace(path)
    assert os.listdir(tmp_path) == ["t.json"] and path.read_text() == "old"


def test_a_picture_has_each_stage_edge_and_dataset_and_names_stay_text():
    graph = Graph()
    a = graph.add(print, 4, name="end", datasets={"my_lines": dataset("text", "a.txt")})
    b = graph.add(print, 2, name='"]<b>_#', gang=True)
    graph.connect(a, b, route="key")
    graph.connect(b, a, route=lambda key, size: 0, feedback=True, name="a|b")
    assert graph.mermaid().split("\n    ") == [
        "flowchart LR",
        's0["end x4"]',
        's0d0[("my_lines (text)")] --- s0',
        's1[["#34;#93;#60;b#62;#95;#35; x2 (gang)"]]',
        's0 -->|"key"| s1',
        's1 -.->|"a#124;b (function)"| s0',
    ]
