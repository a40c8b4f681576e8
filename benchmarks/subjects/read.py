"""Reading a file to count its records, and to sum a column or the lines' lengths.

pyarrow and polars parse every column, into columns. The pools make a dict of each row, as Granules
does unless it is asked for tables.
"""

import csv
import json
from functools import cache, partial

import numpy as np

from benchmarks import inputs
from benchmarks.common import warm
from benchmarks.common.spans import spans, text_of
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

STDLIB, ORJSON, COLUMNAR = "Pool, stdlib", "Pool, orjson", ("pyarrow", "polars")


def workloads(size):
    def file(kind, count):
        return {"kind": kind.split(".")[-1], "path": partial(inputs.table, kind, count, size)}

    def extra(name, options, targets, peers):
        return Row(name, options, targets, peers, EXTRA, rehearsal=name)

    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender(STDLIB, __name__, "pool"),
        Contender(ORJSON, __name__, "pool", {"fast": True}),
        *(Contender(name, __name__, name) for name in COLUMNAR),
    ]
    files = {
        "csv 1e6 rows": file("csv", 1_000_000),
        "quoted csv 5e5 rows": file("quoted.csv", 500_000),
        "jsonl 5e5 rows": file("jsonl", 500_000),
    }
    usual, parquet = (STDLIB, *COLUMNAR), file("parquet", 1_000_000)
    rows = [
        Row(name, options, {STDLIB: 1.1}, None if options["kind"] == "jsonl" else usual)
        for name, options in files.items()
    ]
    text = {"kind": "text", "path": partial(inputs.words, "long", size)}
    rows.append(Row("text 82MB", text, peers=usual))
    rows += [
        extra(f"{name} as tables", options | {"tables": True}, {"pyarrow": 1.25}, COLUMNAR)
        for name, options in (files | {"parquet 1e6 rows": parquet}).items()
    ]
    rows.append(extra("parquet 1e6 rows as dicts", parquet, {}, COLUMNAR))
    yield Workload("read", "Reading a file", {}, contenders, rows=rows)


def _tally(records, kind):
    numbers = list(map(len, records)) if kind == "text" else [int(r["value"]) for r in records]
    return len(numbers), sum(numbers)


def _tally_column(column):
    import pyarrow.compute as pc

    return len(column), pc.sum(column).as_py()


def read(rt, kind, path, tables=False):
    from granules import dataset

    def records(ctx):
        ctx.report(_tally(ctx.read("in"), kind))

    def columns(ctx):
        if len(table := ctx.read("in")):
            ctx.report(_tally_column(table["value"]))

    options = {"batch": "arrow"} if tables else {}
    if tables and kind != "parquet":
        options["types"] = inputs.COLUMNS
    source = {"in": dataset(kind, path, **options)}
    job = rt.submit(columns if tables else records, instances=2, datasets=source)
    return np.sum(job.result(), 0).tolist()


@cache
def _runtime():
    for kind, text in ("csv", "a,value\nx,1\n"), ("jsonl", '{"value": 1}\n'):
        (path := inputs.folder() / f"first.{kind}").write_text(text)
        read(warm.runtime(), kind, path)
    return warm.runtime()


def granules(kind, path, tables=False):
    return timed(read, _runtime(), kind, path, tables)


def _read_span(kind, loads, span):
    records = text_of(span).splitlines()
    if kind == "csv":
        names = list(inputs.COLUMNS)
        # A keyword would slow the call.
        records = (dict(zip(names, cells)) for cells in csv.reader(records))  # noqa: B905
    return _tally(map(loads, records) if kind == "jsonl" else records, kind)


def pool(kind, path, fast=False):
    from orjson import loads

    workers, work = warm.pool(), partial(_read_span, kind, loads if fast else json.loads)
    return timed(lambda: np.sum(workers.map(work, spans(path, 64, kind == "csv")), 0).tolist())


def pyarrow(kind, path, tables=False):
    """Beside tables it is told the columns' types, as Granules is."""
    pa = warm.pyarrow()
    from pyarrow import compute, csv, json, parquet

    types = {int: pa.int64(), str: pa.string(), float: pa.float64()}
    schema = pa.schema({name: types[of] for name, of in inputs.COLUMNS.items()}) if tables else None

    def lengths():
        plain = csv.ParseOptions(delimiter="\t", quote_char=False)
        lines = csv.read_csv(path, csv.ReadOptions(column_names=["line"]), plain)
        return {"value": compute.utf8_length(lines["line"])}

    load = {
        "text": lengths,
        "csv": lambda: csv.read_csv(path, convert_options=csv.ConvertOptions(column_types=schema)),
        "jsonl": lambda: json.read_json(path, None, json.ParseOptions(explicit_schema=schema)),
        "parquet": lambda: parquet.ParquetFile(path).read(),
    }[kind]
    return timed(lambda: _tally_column(load()["value"]))


def polars(kind, path, tables=False):
    import polars as pl

    def load():
        if kind == "text":
            lines = pl.read_csv(path, has_header=False, separator="\t", quote_char=None)
            column = lines.to_series().str.len_chars()
        else:
            readers = {"csv": pl.read_csv, "jsonl": pl.read_ndjson, "parquet": pl.read_parquet}
            column = readers[kind](path)["value"]
        return len(column), column.sum()

    return timed(load)


if __name__ == "__main__":
    main(globals())
