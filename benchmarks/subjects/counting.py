"""Totals by key: `map_reduce`, and the word count app. Every contender ends with a Python dict."""

import csv
import zlib
from collections import Counter
from functools import cache, partial
from operator import add

from benchmarks import inputs
from benchmarks.common import warm
from benchmarks.common.records import sensors
from benchmarks.common.spans import spans, text_of
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

POOL = "Pool and Counter"
GROUPS = {"100 keys": "city", "1e6 keys": "user"}


def workloads(size):
    def contender(label, function):
        return Contender(label, __name__, function)

    def words(kind):
        return {"path": partial(inputs.words, kind, size)}

    peers = [contender(POOL, "pool"), contender("DuckDB", "duckdb"), contender("polars", "polars")]
    on_files = tuple(peer.label for peer in peers)
    table = {"path": partial(inputs.table, "csv", 1_000_000, size)}
    listed = {"pairs": size.of(1_000_000), "seed": size.seed}
    rows = [
        Row("word count 26MB", words("plain"), {POOL: 1}, on_files),
        *(
            Row(f"csv group-by, {keys}", table | {"by": by}, {POOL: 1}, on_files)
            for keys, by in GROUPS.items()
        ),
        Row("list of 1e6, 1000 keys", listed, peers=("a plain loop",)),
        *(
            Row(
                f"batched group-by, {keys}",
                table | {"by": by, "batched": True},
                {"DuckDB": 1},
                ("DuckDB", "polars"),
                EXTRA,
                rehearsal="batched",
            )
            for keys, by in GROUPS.items()
        ),
    ]
    everyone = [contender("Granules", "granules"), *peers, contender("a plain loop", "plain_loop")]
    yield Workload("mapreduce", "map_reduce", {}, everyone, rows=rows)

    texts = {
        "long words 82MB": words("long"),
        "Cyrillic 64MB": words("cyrillic"),
        "430k distinct ids": {"path": partial(inputs.ids, size)},
    }
    rows = [Row(name, options, {"DuckDB": 1.25}) for name, options in texts.items()]
    everyone = [contender("Granules", "granules_app"), *peers]
    yield Workload("wordcount", "The word count app, on a warm runtime", {}, everyone, rows=rows)


def _checked(count, *args):
    """The seconds, and a digest of the totals that does not depend on their order."""
    seconds, totals = timed(count, *args)
    digest = sum(zlib.crc32(key.encode()) * int(total) for key, total in totals.items())
    return seconds, [len(totals), digest]


def _pairs(count, seed):
    keys = sensors(seed)
    return [(keys[i % 1000], i) for i in range(count)]


def granules(path=None, by=None, batched=False, pairs=None, seed=0):
    from granules import dataset

    def subtotals(table):
        sums = table.group_by(by, use_threads=False).aggregate([("value", "sum")])
        return dict(zip(sums[by].to_pylist(), sums["value_sum"].to_pylist(), strict=True))

    reduce = warm.runtime().map_reduce
    if pairs:
        return _checked(reduce, lambda pair: [pair], add, _pairs(pairs, seed))
    if batched:
        tables = dataset("csv", path, batch="arrow", types={"value": int}, columns=[by, "value"])
        return _checked(partial(reduce, batched=True), subtotals, add, tables)
    if by:
        rows = dataset("csv", path)
        return _checked(reduce, lambda row: [(row[by], int(row["value"]))], add, rows)
    lines = dataset("text", path)
    return _checked(reduce, lambda line: [(word, 1) for word in line.split()], add, lines)


@cache
def _app():
    from granules_apps.wordcount import wordcount

    wordcount([__file__], warm.runtime())
    return wordcount


def granules_app(path):
    return _checked(_app(), [path], warm.runtime())


def _count_words(span):
    return Counter(text_of(span).split())


def _sum_rows(by, span):
    totals, key, value = {}, *map(list(inputs.COLUMNS).index, (by, "value"))
    for cells in csv.reader(text_of(span).splitlines()):
        totals[cells[key]] = totals.get(cells[key], 0) + int(cells[value])
    return totals


def pool(path, by=None):
    """Few spans, since the host has to merge their totals."""

    def count(workers):
        totals, work = Counter(), partial(_sum_rows, by) if by else _count_words
        for part in workers.imap_unordered(work, spans(path, 2 if by else 4, header=bool(by))):
            totals.update(part)
        return totals

    return _checked(count, warm.pool())


def duckdb(path, by=None, batched=False):
    file = "'{}'".format(path.replace("'", "''"))
    plain = "columns = {'line': 'VARCHAR'}, delim = '\t', quote = '', header = false"
    lines = f"read_csv({file}, {plain}, auto_detect = false)"
    words = f"SELECT unnest(string_split(line, ' ')) AS word FROM {lines}"
    query = f"SELECT word, count(*) FROM ({words}) GROUP BY word"
    if by:
        query = f'SELECT "{by}", sum(value)::BIGINT FROM {file} GROUP BY 1'
    return _checked(lambda db: dict(db.sql(query).fetchall()), warm.duckdb())


def polars(path, by=None, batched=False):
    import polars as pl

    def count():
        if by:
            totals = pl.scan_csv(path).group_by(by).agg(pl.sum("value")).collect()
        else:
            plain = {"has_header": False, "separator": "\t", "quote_char": None}
            lines = pl.scan_csv(path, schema={"text": pl.String}, **plain)
            words = lines.select(pl.col("text").str.split(" ")).explode("text")
            totals = words.group_by("text").len().collect(engine="streaming")
        keys, values = (column.to_list() for column in totals.get_columns())
        return dict(zip(keys, values, strict=True))

    return _checked(count)


def plain_loop(pairs, seed):
    """For a list in memory, this is what a user would otherwise write."""

    def count(listed):
        totals = {}
        for key, value in listed:
            totals[key] = totals.get(key, 0) + value
        return totals

    return _checked(count, _pairs(pairs, seed))


if __name__ == "__main__":
    main(globals())
