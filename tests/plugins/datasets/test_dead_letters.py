import csv
import gzip
import json
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from granules import DatasetError, GraphError, Runtime, Schedule, dataset
from granules_plugins.datasets.lines import blocks


@pytest.fixture
def rt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Runtime(nodes=2, transport="inproc") as runtime:
        yield runtime


def report(ctx):
    batch = ctx.read("in", limit=70)
    for record in batch.to_pylist() if hasattr(batch, "to_pylist") else batch:
        ctx.report(record)


def letters(path="bad.jsonl"):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


FORMS = {  # the header, a good line, a bad line, and how that reads
    "text": (b"", b"%d", b"caf\xe9 %d", "caf\\xe9 %d"),
    "jsonl": (b"", b'{"n": %d}', b'{"n": %d', '{"n": %d'),
    "csv": (b"n,w\r\n", b"%d,x", b'%d,"a, b",c', '%d,"a, b",c'),
}


@pytest.mark.parametrize("way", ["plain", "packed", "followed"])
@pytest.mark.parametrize("form", ["text", "jsonl", "jsonl arrow", "csv", "csv arrow"])
def test_each_bad_line_is_kept_with_its_place(rt, saved, eventually, monkeypatch, form, way):
    monkeypatch.setattr(blocks, "BLOCK", 512)
    kind, *batch = form.split()
    header, good, bad, raw = FORMS[kind]
    wrong = range(99, 600, 50)  # the last line is one of them
    data = header + b"".join((bad if n in wrong else good) % n + b"\r\n" for n in range(600))
    path = saved(gzip.compress(data), "in.gz") if way == "packed" else saved(data)
    options = {"follow": way == "followed"} | ({"batch": "arrow"} if batch else {})
    source = dataset(kind, path, on_malformed=dataset("jsonl", "bad.jsonl"), **options)
    job = rt.submit(report, instances=3, datasets={"in": source})
    if way == "followed":
        eventually(lambda: job.stats().stages["report"].datasets["in"].skipped == len(wrong))
        job.stop()
    assert len(job.result(30)) == 600 - len(wrong)
    assert job.stats().stages["report"].datasets["in"].skipped == len(wrong)
    found = sorted((one["place"], one["record"]) for one in letters())
    assert found == sorted((f"{path}, line {n + 1 + bool(header)}", raw % n) for n in wrong)
    assert all(one["error"].startswith(("not ", "the row has 3")) for one in letters())


def test_a_row_of_many_lines_is_kept_whole(rt, saved, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 64)
    row = '1,"' + "more\n" * 100 + '",extra'
    path = saved("n,w\n" + "0,x\n" * 60 + row + "\n2,y\n")
    source = dataset("csv", path, on_malformed=dataset("jsonl", "bad.jsonl"))
    assert len(rt.submit(report, datasets={"in": source}).result(30)) == 61
    assert [(one["record"], one["place"]) for one in letters()] == [(row, f"{path}, line 62")]


@pytest.mark.parametrize("batch", ["list", "arrow"])
def test_a_parquet_row_that_does_not_fit_is_kept_as_json(rt, tmp_path, batch):
    pq.write_table(pa.table({"n": ["1", "x", "3"], "w": ["a", "é", "c"]}), "in.parquet")
    bad = dataset("jsonl", "bad.jsonl")
    source = dataset("parquet", "in.parquet", types={"n": int}, batch=batch, on_malformed=bad)
    assert [row["n"] for row in rt.submit(report, datasets={"in": source}).result(30)] == [1, 3]
    [letter] = letters()
    assert json.loads(letter["record"]) == {"n": "x", "w": "é"}
    assert letter["place"] == f"{tmp_path / 'in.parquet'}, row 2"


def test_letters_go_to_a_dataset_of_the_stage_and_a_second_run_adds_to_it(rt, saved):
    bound = {
        "in": dataset("jsonl", saved("1\n=cmd\n"), on_malformed="bad"),
        "bad": dataset("sqlite", "bad.db", table="bad"),
    }
    for _ in range(2):
        assert rt.submit(report, datasets=bound).result(30) == [1]
    with closing(sqlite3.connect("bad.db")) as database:
        assert database.execute("SELECT record FROM bad").fetchall() == [("=cmd",)] * 2


@pytest.mark.parametrize(
    "option",
    [
        '"bad"\n[datasets.bad]\nkind = "csv"\npath = "bad.csv"',
        '{ kind = "csv", path = "bad.csv" }',
    ],
)
def test_a_config_names_the_dead_letters(saved, tmp_path, option):
    saved("1\n{\n2\n", "in.jsonl")
    config = saved(f'[datasets.in]\nkind = "jsonl"\npath = "in.jsonl"\non_malformed = {option}')
    with Runtime.from_config(config, nodes=1, transport="inproc") as rt:
        assert rt.submit(report, datasets=["in"]).result(30) == [1, 2]
    with open(tmp_path / "bad.csv", encoding="utf-8") as file:
        assert [row["record"] for row in csv.DictReader(file)] == ["{"]


def test_bad_lines_after_the_last_record_that_a_task_asks_for_are_kept(rt, saved):
    source = dataset("jsonl", saved("1\n{\n"), on_malformed=dataset("jsonl", "bad.jsonl"))
    take = lambda ctx: ctx.read("in", limit=1)  # noqa: E731
    rt.submit(take, schedule=Schedule(count=1), datasets={"in": source}).result(30)
    assert [one["record"] for one in letters()] == ["{"]


def test_a_name_that_is_unknown_or_an_input_is_refused(rt, saved):
    with pytest.raises(DatasetError, match=r"or the name of one .* not 'bda'"):
        rt.submit(report, datasets={"in": dataset("jsonl", saved("1\n"), on_malformed="bda")})
    with pytest.raises(GraphError, match="names an input"):
        rt.submit(report, datasets={"in": dataset("jsonl", saved("1\n"), on_malformed="in")})


def test_letters_that_cannot_be_written_fail_the_job_whatever_on_error_says(rt, saved):
    source = dataset("jsonl", saved("1\n{\n"), on_malformed=dataset("jsonl", "data.txt/bad.jsonl"))
    with pytest.raises(Exception, match=r"bad\.jsonl|data\.txt"):
        rt.submit(report, datasets={"in": source}, on_error="continue").result(30)
