"""Reading and following datasets, and the bare loop that reading is held against."""

import random
import sqlite3
from contextlib import closing
from time import monotonic, perf_counter, sleep

from benchmarks.common.usage import idle_cores
from benchmarks.contenders import main
from benchmarks.inputs import folder
from granules import Runtime, Task, dataset


def _table(count):
    path = folder() / "plant.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE readings (sensor TEXT, at INTEGER, value REAL)")
        rows = ((f"sensor-{n % 100}", n, n / 8) for n in range(count))
        db.executemany("INSERT INTO readings VALUES (?, ?, ?)", rows)
    return path


class Total(Task):
    total = 0

    def run(self, ctx):
        total = self.total
        for row in ctx.read("rows"):
            total += row["at"]
        self.total = total
        if ctx.inputs_ended:
            ctx.report(total)


def rows_into_task(count):
    rows = dataset("sqlite", _table(count), table="readings")
    with Runtime(nodes=1) as rt:
        rt.submit(lambda ctx: None).result()
        start = perf_counter()
        (total,) = rt.submit(Total(), datasets={"rows": rows}).result()
        return perf_counter() - start, total


def rows_in_loop(count):
    path, total = _table(count), 0
    start = perf_counter()
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT * FROM readings")
        names = [column[0] for column in rows.description]
        for values in rows:
            row = dict(zip(names, values))  # noqa: B905 (a keyword slows the call)
            total += row["at"]
    return perf_counter() - start, total


def latency(kind, n):
    """The table and the log already hold 100,000 records. Writes come at random moments."""
    old, rng = 100_000, random.Random(0)
    path, log = _table(old), folder() / "app.log"
    log.write_text("an old line\n" * old)
    source = {
        "sqlite": dataset("sqlite", path, table="readings", follow=True),
        "text": dataset("text", log, follow=True),
    }[kind]

    def see(ctx):
        if records := ctx.read("source"):
            ctx.report((len(records), monotonic()))

    with (
        Runtime(nodes=1) as rt,
        closing(sqlite3.connect(path, isolation_level=None)) as db,
        log.open("ab", buffering=0) as file,
    ):
        job = rt.submit(see, datasets={"source": source})
        reports, delays = iter(job), []
        while old:
            old -= next(reports)[0]
        for _ in range(n):
            sleep(rng.random() * 0.03)
            if kind == "sqlite":
                db.execute("INSERT INTO readings VALUES ('new', 0, 0)")
            else:
                file.write(b"a new line\n")
            written = monotonic()
            delays.append(next(reports)[1] - written)
        job.stop()
        job.result()
    return sorted(delays)[n * 99 // 100], n


def idle(instances, seconds):
    (inbox := folder() / "inbox").mkdir()
    for number in range(100):
        (inbox / str(number)).write_text("x")
    (log := folder() / "app.log").write_text("a line\n")
    datasets = {
        "table": dataset("sqlite", _table(1000), table="readings", follow=True),
        "log": dataset("text", log, follow=True),
        "inbox": dataset("files", inbox, follow=True),
    }

    def drain(ctx):
        for name in "table", "log", "inbox":
            ctx.read(name)

    with Runtime(nodes=1) as rt:
        job = rt.submit(drain, instances=instances, datasets=datasets)
        return idle_cores(job, seconds), None


if __name__ == "__main__":
    main(globals())
