"""Sending many values, or a table, in one call."""

import re
import signal
import sys
import time
from collections import Counter
from datetime import date
from importlib import import_module
from operator import add, itemgetter
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest

from granules import Graph, GraphError, TaskError, dataset

KEYS = ["a", "é", 3, -1, 2**70, ("a", 1), 2.5, b"x", np.int64(9), date(2020, 1, 2), "k" * 999]
NESTED = pa.array([["a"]] * 9, pa.list_(pa.string_view()))


def hear(ctx):
    for m in ctx.messages():
        ctx.report((ctx.index, m.sequence, m.key, m.value))


def by_receiver(job):
    return sorted(job.result(), key=itemgetter(0, 1))


@pytest.mark.parametrize("capacity", [None, 1])
@pytest.mark.parametrize("route", ["key", "broadcast", lambda key, size: len(str(key)) % size])
def test_emit_many_is_as_one_emit_for_each_value(rt, pair, route, capacity):
    shapes = [lambda k, n: (k, n), lambda k, n: [k, n], lambda k, n: {0: k, 1: b"x" * 999 * n}]
    values = [shapes[n % 3](KEYS[n % len(KEYS)], n) for n in range(99)]

    def singly(ctx):
        for value in values:
            ctx.emit(value, key=value[0])

    def together(ctx):
        ctx.emit_many(values[:50], key=itemgetter(0))
        ctx.emit_many(iter(values[50:]), key=itemgetter(0))

    one, other = (
        by_receiver(rt.submit(pair(source, hear, 1, 3, route=route, capacity=capacity)))
        for source in (singly, together)
    )
    assert one == other
    assert len(one) == 99 * (3 if route == "broadcast" else 1)
    assert all(key == value[0] and type(key) is type(value[0]) for _, _, key, value in one)


@pytest.mark.parametrize("route", ["key", "broadcast"])
def test_a_dict_is_as_it_was_when_sent_and_each_receivers_own(rt, pair, route):
    def again_and_again():
        row = {}
        for row["n"] in range(2000):
            yield row

    def target(ctx):
        for row in ctx.receive():
            ctx.report(row.pop("n"))

    source = lambda ctx: ctx.emit_many(again_and_again(), key=lambda row: row["n"])  # noqa: E731
    found = Counter(rt.submit(pair(source, target, 1, 4, route=route)).result())
    assert found == dict.fromkeys(range(2000), 4 if route == "broadcast" else 1)


def test_keys_stay_with_their_values_when_few_are_taken_at_a_time(rt, pair):
    def source(ctx):
        for n in range(300):
            ctx.emit((n, "x"), key=n, final=n % 50 == 0)

    def target(ctx):
        ctx.report([(m.sequence, m.key, m.value[0], m.final) for m in ctx.messages(limit=7)])

    parts = rt.submit(pair(source, target, route="key")).result()
    assert max(map(len, parts)) <= 7
    assert [m for part in parts for m in part] == [(n, n, n, n % 50 == 0) for n in range(300)]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda ctx: ctx.emit_many({"a": 1}, key=str), "a list of values, not a dict"),
        (lambda ctx: ctx.emit_many([1], key="a"), "a function of the value"),
        (lambda ctx: ctx.emit_many([1]), "routes by key"),
        (lambda ctx: ctx.emit_table(pa.table({"k": [1]})), "pass by="),
        (lambda ctx: ctx.emit_table(pa.table({"key": [1]}), by="kez"), "'kez'.*'key'"),
        (lambda ctx: ctx.emit_table(pa.table({"k": [1, None]}), by="k"), "'k' is null"),
        (lambda ctx: ctx.emit_table(pa.table({"k": [float("nan")]}), by="k"), "NaN"),
        (lambda ctx: ctx.emit_table(pa.table({"k": [[1]]}), by="k"), "cannot hold keys"),
        (lambda ctx: ctx.emit_table(7, by="k"), "this int cannot"),
        (lambda ctx: ctx.emit_table({"k": range(9), "v": NESTED}, by="k"), "cannot split"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(rt, pair, call, message):
    with pytest.raises(TaskError) as raised:
        rt.submit(pair(call, hear, 1, 2, route="key")).result()
    assert re.search(message, str(raised.value))  # `match` would find it in the traceback's source


def columns():
    n = np.arange(200) % 23
    return {
        "row": np.arange(200),
        "text": [f"é{k}" for k in n],
        "small": n.astype("i1") - 11,
        "wide": n.astype("u8") << 59,
        "real": n / 2,
        "day": pa.array([date(2020, 1, 1 + k) for k in n]),
        "kind": pa.array(n.astype(str)).dictionary_encode(),
        "view": pa.array(n.astype(str).tolist(), pa.string_view()),
    }


@pytest.mark.parametrize("route", ["key", lambda key, size: len(str(key)) % size])
def test_a_tables_rows_go_where_their_keys_would_singly(rt, pair, route):
    whole = pa.table(columns())
    table = pa.concat_tables([whole.slice(0, 90), whole.slice(90)])
    choices = [*table.column_names, ("text", "small")]

    def source(ctx):
        for by in choices:
            ctx.emit_table(table.append_column("by", [[str(by)] * 200]), by=by)
            ctx.emit_table(table.slice(0, 0), by=by)
            key = itemgetter(*by) if isinstance(by, tuple) else itemgetter(by)
            ctx.emit_many([row | {"by": str(by)} for row in table.to_pylist()], key=key)

    def target(ctx):
        for value in ctx.receive():
            rows = [value] if isinstance(value, dict) else value.to_pylist()
            ctx.report((isinstance(value, dict), ctx.index, rows))

    found = {(form, index): [] for form in (False, True) for index in range(3)}
    for form, index, rows in rt.submit(pair(source, target, 1, 3, route=route)).result():
        assert rows
        found[form, index] += rows
    assert all(found[False, index] == found[True, index] for index in range(3))
    assert sum(len(found[False, index]) for index in range(3)) == 200 * len(choices)


def test_pandas_and_polars_tables_arrive_as_arrows(rt):
    def source(ctx):
        import pandas
        import polars

        for make in (pandas.DataFrame, polars.DataFrame):
            ctx.emit_table(make({"k": ["a", "b", "a"], "v": [1, 2, 3]}), by="k", to="split")
        ctx.emit_table({"k": ["c"], "v": [4]}, to="whole")

    def target(ctx):
        for table in ctx.receive():
            for row in table.to_pylist():
                ctx.report((row["k"], row["v"]))

    graph = Graph()
    a, b = graph.add(source), graph.add(target, 2)
    graph.connect(a, b, route="key", name="split")
    graph.connect(a, b, route="broadcast", name="whole")
    found = Counter(rt.submit(graph).result())
    assert found == {("a", 1): 2, ("b", 2): 2, ("a", 3): 2, ("c", 4): 2}


def test_publish_many_is_as_one_publish_for_each_value(rt):
    def listen(ctx):
        for value in ctx.read("in"):
            ctx.report((ctx.index, value.pop("n") if type(value) is dict else value[1].pop("n")))

    values = [{"n": n, "pad": "x" * (40_000 if n % 1000 == 0 else 300)} for n in range(9000)]
    found = []
    for many in (False, True):
        specs = dataset("stream", "many"), dataset("stream", "many", topics=True)
        jobs = [rt.submit(listen, instances=2, datasets={"in": spec}) for spec in specs]
        with rt.stream("many") as stream:
            if many:
                stream.publish_many(values, key=lambda value: value["n"] % 7)
            for value in () if many else values:
                stream.publish(value, key=value["n"] % 7)
            with pytest.raises(GraphError, match="not a str"):
                stream.publish_many("text")
        found += [sorted(job.result(), key=itemgetter(0)) for job in jobs]
    assert found == found[:1] * 4
    assert sorted(n for _, n in found[0]) == list(range(9000))


@pytest.mark.parametrize("shape", [lambda counts: counts, lambda counts: list(counts.items())])
def test_a_batched_mapper_takes_whole_batches(rt, shape):
    def mapper(batch):
        assert len(batch) > 1
        return shape(Counter(batch))

    numbers = [n % 22_000 for n in range(50_000)]
    assert rt.map_reduce(mapper, add, numbers, maps=2, batched=True) == Counter(numbers)


def test_a_table_keeps_its_types_when_it_is_split(rt, pair):
    table = pa.table(columns())

    def target(ctx):
        for part in ctx.receive():
            ctx.report(part.schema)

    job = rt.submit(pair(lambda ctx: ctx.emit_table(table, by="row"), target, 1, 3, route="key"))
    assert job.result() == [table.schema] * 3


def test_a_signals_handler_that_uses_the_runtime_loses_no_publish(rt):
    def listen(ctx):
        for value in ctx.read("in"):
            ctx.report(value)

    def interrupt(frame, event, arg):
        """Python may run a handler after any call into C."""
        if event == "c_return" and frame.f_code.co_name == "offer":
            signal.raise_signal(signal.SIGTERM)

    job = rt.submit(listen, datasets={"in": dataset("stream", "signalled")})
    handled = []
    before = signal.signal(signal.SIGTERM, lambda *_: handled.append(job.wake()))
    with rt.stream("signalled") as stream:
        sys.setprofile(interrupt)
        try:
            for n in range(20):
                stream.publish(n)
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGTERM, before)
    assert handled
    assert job.result() == list(range(20))


def test_idle_receivers_take_turns_at_large_values(rt, pair):
    def source(ctx):
        for _ in range(6):
            ctx.emit(bytes(99_000))
            while any(one.returned < one.emitted for one in ctx.exits()[-1].outlets):
                time.sleep(0.001)

    def target(ctx):
        for _ in ctx.receive():
            ctx.report(ctx.index)

    assert Counter(rt.submit(pair(source, target, 1, 2)).result(30)) == {0: 3, 1: 3}


@pytest.mark.parametrize("form", ["arrow", "pandas", "polars", "views"])
def test_uuids_and_categories_of_views_are_keys_as_they_are_singly(rt, pair, form):
    keys = [str(n % 7) if form == "views" else UUID(int=n % 7) for n in range(30)]

    def source(ctx):
        if form == "arrow":
            table = pa.table({"k": pa.array([key.bytes for key in keys], pa.uuid())})
        elif form == "views":
            table = pa.table({"k": pa.array(keys, pa.string_view()).dictionary_encode()})
        else:
            table = import_module(form).DataFrame({"k": keys})
        ctx.emit_table(table, by="k")
        ctx.emit_many(keys, key=lambda key: key)

    split, singly = Counter(), Counter()
    for index, _, _, value in rt.submit(pair(source, hear, 1, 3, route="key")).result():
        if isinstance(value, pa.Table):
            split.update((index, key) for key in value["k"].to_pylist())
        else:
            singly[index, value] += 1
    assert split == singly
    assert split.total() == 30


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars"])
def test_map_reduce_takes_no_tables_columns_for_records_or_pairs(rt, library):
    make = pa.table if library == "pyarrow" else import_module(library).DataFrame
    table = make({"k": [1, 2], "v": [3, 4]})
    with pytest.raises(GraphError, match="a list of its rows"):
        rt.map_reduce(lambda record: [(str(record), 1)], add, table)
    with pytest.raises(TaskError) as raised:
        rt.map_reduce(lambda batch: table, add, [1], batched=True)
    assert "not a table" in str(raised.value)
