import asyncio
import json
import sqlite3
import sys
import threading
import time
from contextlib import closing

import cloudpickle
import pytest

from granules import Graph, GraphError, Runtime, Schedule, TaskError, dataset
from granules.operators import Map, Retry, Tumbling, Windows
from granules.testing import VirtualRuntime

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def fed(operator, records, **options):
    graph = Graph()
    source = graph.add(lambda ctx: ctx.emit_many(records), name="source")
    graph.connect(source, graph.add(operator, name="it", **options))
    return graph


@pytest.fixture(params=["plain", "async", "lambda"])
def slowed(request):
    """Makes a function of each kind that waits `pause(record)` and then gives `fn(record)`."""

    def make(fn, pause=lambda record: 0):
        def plain(record):
            time.sleep(pause(record))
            return fn(record)

        async def waiting(record):
            await asyncio.sleep(pause(record))
            return fn(record)

        return {"plain": plain, "async": waiting, "lambda": lambda r: waiting(r)}[request.param]

    return make


def fails_on_odd(record):
    if record % 2:
        raise ValueError(f"{record} is odd")
    return record


def test_results_keep_their_order_and_keys(slowed, script, play):
    operator = Map(slowed(lambda n: n * n, lambda n: (20 - n) / 1000), concurrency=8)
    graph = script(operator, [[(f"k{n % 3}", n) for n in range(20)]])
    last = graph.add(lambda ctx: [ctx.report((m.key, m.value)) for m in ctx.messages()])
    graph.connect(graph.stages[1], last, route="key")
    assert play(graph) == [(f"k{n % 3}", n * n) for n in range(20)]


def test_more_records_than_it_holds_pass_through(play):
    assert play(fed(Map(abs), range(0, -20_000, -1))) == list(range(20_000))


def test_calls_overlap_up_to_the_concurrency(play):
    flying = []

    async def call(record):
        flying.append(record)
        await asyncio.sleep(0.01)
        seen = len(flying)
        flying.remove(record)
        return seen

    assert max(play(fed(Map(call, concurrency=7), range(40)))) == 7


@pytest.mark.parametrize("concurrency", [1, 4])
def test_other_calls_go_on_while_a_record_pauses(slowed, concurrency):
    seen = []

    def call(record):
        seen.append(record)
        if record == 0 and seen.count(0) < 4:
            raise OSError
        return len(seen)

    with VirtualRuntime() as rt:
        operator = Map(slowed(call), Retry(3, backoff=10, on=OSError), concurrency=concurrency)
        assert rt.submit(fed(operator, range(50))).result()[0] == 53
        assert rt.now == 10 + 20 + 40


def test_dead_letters_go_along_their_edge_alone(slowed, play):
    def call(row):
        row["tried"] = row.get("tried", 0) + 1
        return fails_on_odd(row["n"])

    graph = fed(Map(slowed(call), Retry(2), "failed"), [{"n": 1}, {"n": 2}])
    last = graph.add(lambda ctx: [ctx.report(letter) for letter in ctx.receive()])
    graph.connect(graph.stages[1], last, name="failed")
    letter = {"record": {"n": 1}, "key": None, "error": "ValueError: 1 is odd", "attempts": 3}
    assert sorted(play(graph), key=str) == [2, letter]


def test_a_table_stores_dead_letters_and_other_errors_are_not_retried(tmp_path, play):
    failed = dataset("sqlite", tmp_path / "failed.db", table="failed")
    operator = Map(lambda row: fails_on_odd(row["n"][0]), Retry(5, on=OSError), "failed")
    assert play(fed(operator, [{"n": [n]} for n in range(4)], datasets={"failed": failed})) == [
        0,
        2,
    ]
    with closing(sqlite3.connect(tmp_path / "failed.db")) as db:
        rows = db.execute("select record, attempts from failed").fetchall()
    assert [(json.loads(text), n) for text, n in rows] == [({"n": [1]}, 1), ({"n": [3]}, 1)]


def test_a_failed_record_fails_the_job(slowed, play):
    with pytest.raises(TaskError, match="1 is odd"):
        play(fed(Map(slowed(fails_on_odd), concurrency=3), range(9)))


def test_under_continue_a_failed_record_costs_only_itself(slowed, play, caplog):
    graph = fed(Map(slowed(fails_on_odd), concurrency=3), range(9), on_error="continue")
    assert play(graph) == [0, 2, 4, 6, 8]
    assert sum("it[0] failed" in record.message for record in caplog.records) == 4


def test_a_call_that_outlasts_the_timeout_fails_and_frees_its_place(slowed, tmp_path, play):
    operator = Map(slowed(str, lambda n: 0.3 * (n == 1)), dead_letter="failed", timeout=0.15)
    failed = dataset("jsonl", tmp_path / "failed.jsonl")
    assert play(fed(operator, range(3), datasets={"failed": failed})) == ["0", "2"]
    letter = json.loads((tmp_path / "failed.jsonl").read_text())
    assert letter["error"] == "TimeoutError: the call took more than 0.15 s"


def test_a_stop_cuts_a_long_pause_short():
    seen = []

    def call(record):
        seen.append(record)
        return 1 / (len(seen) - 1)

    with VirtualRuntime() as rt:
        job = rt.submit(fed(Map(call, Retry(5, backoff=3600)), [0]))
        rt.advance(1)
        job.stop()
        assert job.result() == [1]
        assert rt.now == 1


def test_a_full_map_holds_its_sender_back_for_as_long_as_it_takes():
    def source(ctx):
        ctx.emit(bytes(1000))
        if ctx.round % 100 == 0:
            ctx.report(ctx.round, now=True)

    class Probe(Map):
        def calls(self):
            return len(seen)

    seen = []

    def call(record):
        seen.append(1)
        return 1 / (len(seen) - 1) and None

    graph = Graph()
    operator = graph.add(Probe(call, Retry(1, backoff=50), buffer=10))
    graph.connect(graph.add(source, schedule=Schedule(count=300)), operator, capacity=10_000)
    with VirtualRuntime() as rt:
        job = rt.submit(graph)
        rt.advance(49)
        assert job.call(operator, "calls", index=0).result() == 10
        assert job.stats().stages["source"].rounds < 100
        assert job.result().count(None) == 300


def test_the_watermark_waits_for_a_held_record(script, play):
    seen = set()

    def call(at):
        if at % 10 == 1 and at not in seen:
            seen.add(at)
            raise OSError
        return at

    rounds = [[("k", at), ("k", at + 1), at + 10] for at in range(0, 80, 10)]
    graph = script(Map(call, Retry(1, backoff=2.5)), rounds)
    windows = graph.add(Windows(Tumbling(10), time=float, start=int, fold=lambda n, _: n + 1))
    graph.connect(graph.stages[1], windows, route="key")
    with VirtualRuntime() as rt:
        job = rt.submit(graph)
        first = next(iter(job))
        assert rt.now < 8
        found = [(w.start, w.value, w.late) for w in [first, *job]]
    assert found == [(at, 2, False) for at in range(0, 80, 10)]


def test_it_reads_a_dataset_and_takes_keys_from_a_column(tmp_path, play):
    (tmp_path / "in.csv").write_text("name,n\na,1\nb,2\n")
    graph = Graph()
    rows = dataset("csv", tmp_path / "in.csv", batch="arrow")
    first = graph.add(Map(lambda row: row["n"], key="name"), datasets={"in": rows})
    last = graph.add(lambda ctx: [ctx.report((m.key, int(m.value))) for m in ctx.messages()], 2)
    graph.connect(first, last, route="key")
    assert sorted(play(graph)) == [("a", 1), ("b", 2)]


def test_a_client_lives_on_one_loop_and_its_prints_arrive(tmp_path, capfd):
    class Client:
        async def __aenter__(self):
            self.loop, self.lock = asyncio.get_running_loop(), threading.Lock()

        async def __aexit__(self, *_):
            print("closed")

        async def __call__(self, record):
            print("called", record)
            return asyncio.get_running_loop() is self.loop

    with Runtime(nodes=1) as rt:
        job = rt.submit(fed(Map(Client()), range(2)), checkpoint=tmp_path / "saved")
        assert job.result() == [True, True]
    assert capfd.readouterr().out == "called 0\ncalled 1\nclosed\n"


def test_a_cancel_ends_a_call_that_never_returns():
    def call(record):
        while record:
            time.sleep(0.01)

    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(fed(Map(call), [0, 1]))
        assert next(iter(job)) is None
        job.cancel()
    assert "granules-map" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Map(3), "a function"),
        (lambda: Map(abs, concurrency=0), "concurrency="),
        (lambda: Map(abs, timeout=0), "above 0"),
        (lambda: Map(abs, dead_letter=dataset("jsonl", "x")), "the name of an edge"),
        (lambda: Retry(-1), "whole number"),
        (lambda: Retry(1, backoff="1s"), "backoff="),
        (lambda: Retry(1, on="OSError"), "exception class"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(GraphError, match=message):
        make()


def test_an_unknown_dead_letter_fails_before_any_record_does(play):
    with pytest.raises(TaskError, match="dead_letter='lost' is no edge"):
        play(fed(Map(abs, dead_letter="lost"), [1]))


def test_a_record_with_no_usable_key_is_a_dead_letter(tmp_path):
    failed = {"failed": dataset("jsonl", tmp_path / "failed.jsonl")}
    records = [{"car": 1}, {}, {"car": None}, {"car": [1]}, {"car": 2}]
    graph = fed(Map(dict, key="car", dead_letter="failed"), records, datasets=failed)
    with VirtualRuntime() as rt:
        assert rt.submit(graph).result() == [{"car": 1}, {"car": 2}]
    letters = map(json.loads, (tmp_path / "failed.jsonl").read_text().splitlines())
    assert [json.loads(letter["record"]) for letter in letters] == records[1:4]


@pytest.mark.parametrize("mode", [None, "append", "replace"])
def test_an_output_dataset_that_nothing_would_write_is_refused(mode, tmp_path):
    out = dataset("jsonl", tmp_path / "out.jsonl", mode=mode)
    refusal = pytest.raises(TaskError, match="Map does not write its results to the dataset 'out'")
    with Runtime(nodes=1, transport="inproc") as rt, refusal:
        rt.submit(fed(Map(str), [1], datasets={"out": out})).result()


def test_datasets_for_malformed_records_and_those_that_a_subclass_writes_are_allowed(tmp_path):
    class Noting(Map):
        def teardown(self, ctx):
            super().teardown(ctx)
            ctx.write("out", [{"ended": True}])

    (tmp_path / "in.jsonl").write_text('{"n": 1}\n{\n')
    bad, out = (dataset("jsonl", tmp_path / name, mode="append") for name in ("bad", "out"))
    with Runtime(nodes=1, transport="inproc") as rt:
        for target, more in (bad, {}), ("bad", {"bad": bad}):
            rows = dataset("jsonl", tmp_path / "in.jsonl", on_malformed=target)
            assert rt.submit(Map(len), datasets={"in": rows} | more).result() == [1]
        rt.submit(fed(Noting(str), [1], datasets={"out": out})).result()
    assert [len((tmp_path / name).read_text().splitlines()) for name in ("bad", "out")] == [2, 1]
