"""Writing one file from rows that are in memory already. Granules has two writers.

The result is what polars or sqlite3 reads back from the file.
"""

import csv
import json
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from time import perf_counter

from benchmarks import inputs
from benchmarks.common import warm
from benchmarks.common.records import sensors
from benchmarks.contenders import BATCH, main
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

TABLE_ROWS = 125_000
COLUMNAR = "pyarrow", "polars"


def workloads(size):
    def dicts(kind):
        return {"kind": kind, "n": size.of(200_000)}

    def extra(name, options, targets):
        return Row(name, options, targets, COLUMNAR, EXTRA, rehearsal=name)

    contenders = [
        Contender("Granules", __name__, "granules"),
        *(Contender(name, __name__, name) for name in ("stdlib", "orjson", *COLUMNAR)),
    ]
    peers = {"csv": ["polars"], "jsonl": ["orjson", "polars"], "sqlite": []}
    rows = [Row(kind, dicts(kind), {"stdlib": 1.1}, ("stdlib", *peers[kind])) for kind in peers]
    tables = {"n": size.of(1_000_000), "tables": True}
    rows += [
        extra(f"{kind} from tables", tables | {"kind": kind}, {"pyarrow": 1.25})
        for kind in ("csv", "jsonl", "parquet")
    ]
    rows.append(extra("parquet from dicts", dicts("parquet"), {}))
    title = "Writing a file, for each row"
    yield Workload("write", title, {"seed": size.seed}, contenders, rows=rows)


def _dicts(n, seed, index=0, size=1):
    cities = sensors(seed)
    return [
        {
            "id": i,
            "city": cities[i % 1000],
            "user": f"user{i}",
            "value": i % 1000,
            "price": i % 977 / 8,
        }
        for i in range(index, n, size)
    ]


def arrow_table(numbers, seed):
    """The same rows, for an array of their ids."""
    import pyarrow as pa
    import pyarrow.compute as pc

    users = pc.binary_join_element_wise("user", pa.array(numbers).cast(pa.string()), "")
    cities = pa.array(sensors(seed)).take(numbers % 1000)
    columns = [numbers, cities, users, numbers % 1000, numbers % 977 / 8]
    return pa.table(columns, list(inputs.COLUMNS))


def _rows(n, seed, tables, index=0, size=1):
    import numpy as np

    return arrow_table(np.arange(index, n, size), seed) if tables else _dicts(n, seed, index, size)


def _slices(rows, length):
    return (rows[at : at + length] for at in range(0, len(rows), length))


def _checked(write, kind, n):
    """`write(path)` may return when it began, if some of its work was only to make the rows."""
    import polars as pl

    with tempfile.TemporaryDirectory() as folder:
        path, start = str(Path(folder, f"out.{kind}")), perf_counter()
        start = write(path) or start
        seconds = (perf_counter() - start) / n
        if kind == "sqlite":
            with closing(sqlite3.connect(path)) as db:
                return seconds, db.execute("SELECT count(*), sum(id), sum(price) FROM t").fetchone()
        back = {"csv": pl.read_csv, "jsonl": pl.read_ndjson, "parquet": pl.read_parquet}[kind](path)
        return seconds, (len(back), back["id"].sum(), back["price"].sum())


def granules(kind, n, seed, tables=False):
    from granules import dataset

    def writer(ctx):
        mine = _rows(n, seed, tables, ctx.index, ctx.size)
        ctx.sync()
        ctx.report(perf_counter())
        for part in _slices(mine, TABLE_ROWS if tables else BATCH):
            ctx.write("out", part)
        ctx.finish()

    def write(path):
        out = dataset(kind, path, **{"table": "t"} if kind == "sqlite" else {})
        return min(
            warm.runtime().submit(writer, instances=2, gang=True, datasets={"out": out}).result()
        )

    return _checked(write, kind, n)


def stdlib(kind, n, seed):
    rows, cells = _dicts(n, seed), itemgetter(*inputs.COLUMNS)

    def to_csv(path):
        with open(path, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(inputs.COLUMNS)
            writer.writerows(map(cells, rows))

    def to_jsonl(path):
        with open(path, "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def to_sqlite(path):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(f"CREATE TABLE t ({', '.join(inputs.COLUMNS)})")
            db.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", map(cells, rows))

    return _checked({"csv": to_csv, "jsonl": to_jsonl, "sqlite": to_sqlite}[kind], kind, n)


def orjson(kind, n, seed):
    from orjson import dumps

    rows = _dicts(n, seed)

    def write(path):
        Path(path).write_bytes(b"\n".join(map(dumps, rows)) + b"\n")

    return _checked(write, kind, n)


def pyarrow(kind, n, seed, tables=False):
    """Two threads format CSV. A Parquet file has one writer, and JSON has none, so orjson helps."""
    pa = warm.pyarrow()
    from orjson import dumps
    from pyarrow import csv, parquet

    rows = _rows(n, seed, tables)

    def as_csv(numbered):
        at, part = numbered
        csv.write_csv(part, out := pa.BufferOutputStream(), csv.WriteOptions(include_header=not at))
        return out.getvalue()

    def as_jsonl(part):
        return b"\n".join(map(dumps, part.to_pylist())) + b"\n"

    def write(path):
        if kind == "parquet":
            table = rows if tables else pa.Table.from_pylist(rows)
            return parquet.write_table(table, path, row_group_size=TABLE_ROWS)
        with open(path, "wb") as file, ThreadPoolExecutor(2) as threads:
            if kind == "csv":
                file.writelines(threads.map(as_csv, enumerate(_slices(rows, TABLE_ROWS // 4))))
            else:
                file.writelines(map(as_jsonl, _slices(rows, BATCH)))

    return _checked(write, kind, n)


def polars(kind, n, seed, tables=False):
    import polars as pl

    rows = pl.from_arrow(_rows(n, seed, tables)) if tables else _dicts(n, seed)

    def write(path):
        frame = rows if tables else pl.from_dicts(rows)
        if kind == "parquet":
            frame.write_parquet(path, compression="snappy", row_group_size=TABLE_ROWS)
        else:
            (frame.write_csv if kind == "csv" else frame.write_ndjson)(path)

    return _checked(write, kind, n)


if __name__ == "__main__":
    main(globals())
