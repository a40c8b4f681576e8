"""Turning a program into a real job, with real files, and reading what came of it."""

import csv
import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from operator import add, itemgetter
from types import SimpleNamespace

import attrs
import cloudpickle
import numpy as np

from granules import Checkpoint, GranulesError, Graph, NoSubscriber, Schedule, dataset
from granules.operators import Session, Sliding, Tumbling, Windows

from . import model, tasks
from .model import OLD, WINDOWS, has_fixed_places, is_bad, is_keyed, is_punctual, numbers

cloudpickle.register_pickle_by_value(tasks)

PATIENCE = 60
SCHEDULES = {
    None: None,
    "data": Schedule(on_data=True),
    "data and ticks": Schedule(on_data=True, every=0.004),
    "ticks": Schedule(every=0.001),
    "late": Schedule(on_data=True, at_start=True, delay=0.02),
    "all": Schedule(on_data="all"),
}
SHAPES = {
    "tumbling": Tumbling(model.SIZE),
    "sliding": Sliding(model.SIZE, model.STEP),
    "session": Session(model.GAP),
}


def save(kind, path, column, values):
    """Writes a file or table of one column, with the standard library."""
    if kind == "sqlite":
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(f"create table records ({column})")
            db.executemany("insert into records values (?)", [(value,) for value in values])
        return
    lines = [json.dumps({column: value}) if kind == "jsonl" else value for value in values]
    path.write_text("".join(f"{line}\n" for line in [column] * (kind == "csv") + lines))


def written(kind, path):
    if not path.exists():
        return []
    if kind == "sqlite":
        with closing(sqlite3.connect(path)) as db:
            made = db.execute("select 1 from sqlite_master where name = 'records'").fetchall()
            return [row[0] for row in db.execute("select * from records")] if made else []
    lines = path.read_text().splitlines()
    if kind == "csv":
        return [row["line"] for row in csv.DictReader(lines)]
    return [json.loads(line)["line"] for line in lines] if kind == "jsonl" else lines


def bind(kind, path, **options):
    return dataset(kind, path, **options, **({"table": "records"} if kind == "sqlite" else {}))


def lay_out(program, folder):
    """Writes the inputs, and what the outputs hold beforehand."""
    for number, stage in enumerate(program):
        kind, path, ids = stage.input, folder / f"in{number}", numbers(number, stage)
        if kind == "npy":
            np.save(path.with_suffix(".npy"), np.array(ids, int))
        elif kind == "packed":
            save("text", path, "id", ids)
            path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        elif kind == "folder":
            path.mkdir()
            for part in range(4):
                save("text", path / f"{part}.txt", "id", ids[part::4])
        elif kind not in (None, "stream", "rounds"):
            save(kind, path, "id", ids)
        if stage.mode:
            save(stage.output, folder / f"out{number}", "line", [OLD])


def bind_input(stage, path):
    kind, source = {
        "stream": ("stream", str(path)),
        "npy": ("npy", path.with_suffix(".npy")),
        "packed": ("text", path.with_suffix(".gz")),
        "folder": ("text", path / "*.txt"),
    }.get(stage.input, (stage.input, path))
    time = "id" if kind in ("jsonl", "sqlite") else tasks.PARSE.get(kind, int)
    return bind(kind, source, **({"time": time, "lateness": model.LATENESS} if stage.timed else {}))


def build(program, folder, graph=None, backwards=False, kill=None, changing=None, version=0):
    """Adds a program's stages to a graph. A file named `changing` appears after the last change."""
    graph, every_id = graph or Graph(), [id for one in enumerate(program) for id in numbers(*one)]
    edges = [
        (f"{e.source} to stage{n}", e, n) for n, stage in enumerate(program) for e in stage.edges
    ]

    def keys(edge, target):
        keyed = edge.route in ("key", "function")
        return model.KEYS if is_keyed(program[target]) else 1 << 30 if keyed else None

    for number, stage in sorted(enumerate(program), key=itemgetter(0), reverse=backwards):
        raises = stage.raises == "on some records" or stage.fatal == "raises"
        habits = SimpleNamespace(
            **attrs.asdict(stage),
            number=number,
            numbers=numbers(number, stage),
            bad=[id for id in every_id if raises and is_bad(id)],
            exits=[(name, keys(edge, to)) for name, edge, to in edges if edge.source == number],
            fixed_places=has_fixed_places(stage),
            punctual=is_punctual(program, number),
            windows=stage.keeps in WINDOWS,
            keys=model.KEYS,
            step=model.STEP,
            lateness=model.LATENESS,
            kill=kill,
            changing=changing,
            version=version,
        )
        if changing and stage.keeps and stage.input != "npy":
            habits.limit = stage.limit or 4  # which leaves input waiting when a change comes
        datasets, schedule = {}, SCHEDULES[stage.schedule]
        if stage.loop == "on a later tick":  # long after the cycle has fallen quiet
            schedule = Schedule(on_data=True, every=0.1)
        if stage.input == "rounds":
            schedule = Schedule(count=stage.records + 1)
        elif stage.input:
            datasets["in"] = bind_input(stage, folder / f"in{number}")
        if stage.output:
            mode = {"mode": stage.mode} if stage.mode else {}
            datasets["out"] = bind(stage.output, folder / f"out{number}", **mode)
        added = graph.add(
            tasks.make_task(habits),
            stage.instances,
            name=f"stage{number}",
            schedule=schedule,
            datasets=datasets,
            gang=stage.gang,
            on_error="continue" if stage.raises else "fail",
        )
        if stage.loop:
            graph.connect(added, added, feedback=True, name="loop")
        if habits.windows:
            windows = Windows(
                SHAPES[stage.keeps], time=itemgetter(0), start=list, fold=tasks.collect, merge=add
            )
            graph.connect(
                graph.add(windows, stage.instances, name=f"windows{number}"), added, "key"
            )
    for name, edge, target in reversed(edges) if backwards else edges:
        route = (lambda key, size: key % size) if edge.route == "function" else edge.route
        ends = f"stage{edge.source}", "windows" if program[target].keeps in WINDOWS else "stage"
        graph.connect(ends[0], f"{ends[1]}{target}", route, name=name, capacity=edge.capacity)
    return graph


def feed(rt, program, folder, part=0, parts=1):
    """Publishes one of so many parts of each stream's records. The last closes the stream."""
    for number, stage in enumerate(program):
        if stage.input == "stream":
            ids, stream = numbers(number, stage), rt.stream(str(folder / f"in{number}"))
            with suppress(NoSubscriber):
                for id in ids[len(ids) * part // parts : len(ids) * (part + 1) // parts]:
                    stream.publish(id, id % model.KEYS if is_keyed(stage) else None, PATIENCE)
                if part == parts - 1:
                    stream.close()


def run(rt, program, folder, deployment):
    """Gives the job once it has ended. Another job, with another `SALT`, runs beside it."""
    kill = None
    if deployment.victim is not None:
        kill = SimpleNamespace(
            **attrs.asdict(deployment), mark=str(folder / "killed"), folder=str(folder / "saved")
        )
    checkpoint = Checkpoint(folder / "saved", every=0.005) if deployment.checkpoint else None
    job = rt.submit(build(program, folder, kill=kill), checkpoint=checkpoint)
    try:
        tasks.SALT = "wrong"
        (folder / "other").mkdir()
        other = type(program[0])(input="rounds", records=0)
        with suppress(*[GranulesError] * bool(kill)):
            rt.submit(build([other], folder / "other")).result(PATIENCE)
        feed(rt, program, folder)
        with suppress(GranulesError):
            job.result(PATIENCE)
    finally:
        job.cancel()
    return job


def check(job, program, folder, deployment, expected, log):
    """Holds a job that has ended to the model. `log` has what has been logged."""
    outputs = {n: written(s.output, folder / f"out{n}") for n, s in enumerate(program) if s.output}
    if expected.failed is not None:
        check_failure(job, program, expected, outputs)
        return
    reports, taken, draws = Counter(), Counter(), []
    for number, value in job.result(0):
        if isinstance(value, str):
            reports[number, value] += 1
        elif isinstance(value, int):
            taken[number] += value
        else:
            draws.append(value)
    assert (job.state, job.partial) == ("done", False), "the job is not simply done"
    same("reports", reports, expected.reports)
    same("outputs", Counter((n, line) for n in outputs for line in outputs[n]), expected.written)
    counting = {n: count for n, count in expected.taken.items() if not program[n].keeps}
    same("records that the stages counted", taken, Counter(counting))
    assert len(set(draws)) == len(draws), "instances drew the same random number"
    for number in expected.warned:
        assert f"stage{number}" in log, f"what stage{number} dropped was not logged"
    assert deployment.victim is None or (folder / "killed").exists(), "no node was killed"


def check_failure(job, program, expected, outputs):
    assert job.state == "failed", f"the job is {job.state}, and must fail"
    try:
        job.result(0)
    except GranulesError as error:
        assert f"stage{expected.failed}" in str(error), f"the error names another place: {error}"
        raised = program[expected.failed].fatal == "raises"
        assert ("bad record" in str(error)) == raised, f"the error has another cause: {error}"
    for number, lines in outputs.items():
        assert program[number].mode != "replace" or lines == [OLD], "a failed job replaced a file"
        extra = Counter((number, line) for line in lines if line != OLD) - expected.written
        assert not extra, f"a failed job wrote too much: {extra}"


def same(what, found, wanted):
    lost, extra = list((wanted - found).items()), list((found - wanted).items())
    message = f"{what}: {len(lost)} lost, as {lost[:4]}, and {len(extra)} too many, as {extra[:4]}"
    assert not lost and not extra, message
