import os
import random
import threading
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
import pytest

from granules import GranulesError, NodeLost, Runtime
from granules.wire.protocol.frames import KEEP, RUN


@pytest.fixture
def sent(rt, monkeypatch):
    """The frames that the host sends, with their ranks."""
    frames, send = [], rt._cluster.send

    def note(rank, frame, buffers=()):
        frames.append((rank, frame))
        send(rank, frame, buffers)

    monkeypatch.setattr(rt._cluster, "send", note)
    return frames


def in_script(source):
    """The globals of a script, whose functions cannot be imported."""
    exec(source, found := {"__name__": "__main__"})
    return found


def test_tiny_calls_travel_in_batches_and_a_chunksize_fixes_those(rt, sent):
    with rt.executor() as executor:
        assert list(executor.map(lambda n: -n, range(20_000))) == list(range(0, -20_000, -1))
        assert sum(frame[0] == RUN for _, frame in sent) < 2000
        sent.clear()
        assert list(executor.map(str, iter(range(25)), chunksize=10)) == list(map(str, range(25)))
        assert {frame[3] for _, frame in sent if frame[0] == RUN} == {10, 5}
        assert list(executor.map(abs, [])) == list(executor.map(abs)) == []
        with pytest.raises(ValueError, match="chunksize"):
            executor.map(abs, [1], chunksize=0)


def test_a_function_that_is_slow_to_load_still_gets_batches(rt, sent):
    known = frozenset(range(0, 400_000, 2))
    with rt.executor() as executor:
        assert list(executor.map(lambda n: n in known, range(1000))) == [True, False] * 500
    assert sum(frame[0] == RUN for _, frame in sent) < 100


def test_arguments_and_results_of_any_kind_keep_their_order_and_type(rt):
    @dataclass
    class Point:
        x: int

    values = [1, "a", None, (1, (2,)), {"k": [1]}, Point(3), b"x" * 99_999, "y" * 99_999] * 40
    with rt.executor() as executor:
        assert list(executor.map(lambda value: value, values)) == values
        found = executor.map(lambda n, value: (n, isinstance(value, Point)), range(999), values)
        assert list(found) == [(n, n % 8 == 5) for n in range(320)]
        arrays = executor.map(np.arange, [3, 50_000] * 20)
        assert [array[-1] for array in arrays] == [2, 49_999] * 20


@pytest.mark.parametrize("chunksize", [None, 64])
@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda n: 1 // n, 0, ZeroDivisionError),
        (lambda n: n or threading.Lock(), 0, GranulesError),
        (lambda n: n, threading.Lock(), GranulesError),
    ],
)
def test_the_results_before_an_error_come_first(rt, function, bad, error, chunksize):
    found = []
    with rt.executor() as executor, pytest.raises(error):
        found.extend(executor.map(function, [1] * 1000 + [bad] + [1] * 99, chunksize=chunksize))
    assert found == [1] * 1000


def test_calls_after_an_error_run_though_nobody_reads_the_results(rt, marks):
    with rt.executor() as executor:
        executor.map(lambda n: 1 // n if n < 2 else marks.set("last"), [1] * 500 + [0, 2])
    assert "last" in marks


def test_a_slow_call_holds_up_neither_earlier_results_nor_later_calls(transport, marks):
    def call(n):
        if n == 3000:
            marks.wait("read")
            marks.wait("next")
        elif n == 3001:
            marks.set("next")
        return n

    with Runtime(nodes=2, threads=1, transport=transport) as rt, rt.executor() as executor:
        for n in executor.map(call, range(4000), timeout=30):
            if n == 2999:
                marks.set("read")
        assert n == 3999


def test_a_timeout_or_a_shutdown_cancels_the_calls_that_have_not_started(marks):
    def call(name):
        marks.set(name)
        marks.wait("go")

    with Runtime(nodes=1, threads=1) as rt, rt.executor() as executor:
        with pytest.raises(TimeoutError):
            next(executor.map(call, "ab", timeout=0.2))
        marks.wait("a")
        results = executor.map(call, "cd")
        executor.shutdown(wait=False, cancel_futures=True)
        marks.set("go")
        with pytest.raises(CancelledError):
            next(results)
    assert [name for name in "abcd" if name in marks] == ["a"]


def test_a_lost_node_fails_the_map_and_not_the_executor():
    with Runtime(nodes=1) as rt, rt.executor() as executor:
        with pytest.raises(NodeLost):
            list(executor.map(lambda n: n == 500 and os.kill(os.getpid(), 9), range(999)))
        assert list(executor.map(np.sum, [np.ones(1 << 17)] * 2)) == [1 << 17] * 2


def test_each_call_in_a_batch_has_its_own_script_and_arguments(rt):
    script = in_script(
        "seen, total = [], 0\n"
        "def by_list(n): seen.append(n); return len(seen)\n"
        "def by_global(n): global total; total += 1; return total\n"
        "def by_attribute(n): by_attribute.count += 1; return by_attribute.count\n"
        "by_attribute.count = 0\n"
    )

    def grow(items, n=0):
        items.append(n)
        return len(items)

    draw, seeded = random.Random().random, random.Random(1).random
    with rt.executor() as executor:
        for function in script["by_list"], script["by_global"], script["by_attribute"]:
            assert set(executor.map(function, range(99), chunksize=50)) == {1}
        assert set(executor.map(partial(grow, []), range(99), chunksize=50)) == {1}
        assert set(executor.map(grow, [[]] * 99, chunksize=50)) == {1}
        assert len(set(executor.map(lambda _: draw(), range(20), chunksize=10))) == 20
        assert len(set(executor.map(lambda _: seeded(), range(20), chunksize=10))) == 1


def test_a_large_argument_that_repeats_goes_to_a_node_once_and_is_each_calls_own(rt, sent):
    def spoil(array, n):
        array += n
        return array[0], array[-1]

    with rt.executor() as executor:
        found = executor.map(spoil, repeat(np.ones(1 << 17)), range(30))
        assert list(found) == [(n + 1, n + 1) for n in range(30)]
    ranks = [rank for rank, frame in sent if frame[0] == KEEP]
    assert len(ranks) == len(set(ranks)) > 0


@pytest.mark.parametrize("size", [10, 10_000, 1 << 17])
def test_an_argument_arrives_as_it_was_when_it_was_drawn(rt, size):
    def refill(array):
        for n in range(80):
            array[1] = n
            yield array

    with rt.executor() as executor:
        assert list(executor.map(np.sum, refill(np.zeros(size)))) == list(range(80))


def test_an_argument_that_a_call_keeps_is_not_overwritten_by_later_ones():
    def keep(array):
        vars(os).setdefault("kept", []).append(array)
        return [one[-1] for one in os.kept]

    with Runtime(nodes=1) as rt, rt.executor() as executor:
        for n in range(8):
            assert executor.submit(keep, np.full(1 << 17, n)).result() == list(range(n + 1))


def test_an_initializer_that_opens_a_connection_runs_on_each_thread(marks):
    script = in_script(
        "import sqlite3\n"
        "def connect(): global db; db = sqlite3.connect(':memory:')\n"
        "def ask(marks, mine, other):\n"
        "    marks.set(mine), marks.wait(other)\n"
        "    return db.execute('select 1').fetchone()\n"
    )
    with Runtime(nodes=1, threads=2) as rt, rt.executor(script["connect"]) as executor:
        assert list(executor.map(script["ask"], [marks] * 2, "ab", "ba")) == [(1,), (1,)]


def test_what_an_initializer_sets_is_there_for_that_executors_calls_alone(transport):
    script = in_script(
        "model, table, rate = None, {}, 1\n"
        "class Box:\n"
        "    def get(self): return model\n"
        "def load(value):\n"
        "    global model, count\n"
        "    model, count, table['k'] = value.sum(), 0, rate\n"
        "def use(n): return Box().get(), table.get('k'), rate\n"
        "def bump(n): global count; count += 1; return count\n"
    )
    with Runtime(nodes=1, threads=1, transport=transport) as rt:
        with rt.executor(script["load"], [np.ones(1 << 17)]) as executor, rt.executor() as other:
            script["rate"] = 2
            assert set(executor.map(script["use"], range(50))) == {(1 << 17, 1, 2)}
            assert list(executor.map(script["bump"], range(50))) == list(range(1, 51))
            assert executor.submit(script["bump"], 0).result() == 51
            assert other.submit(script["use"], 0).result() == (None, None, 2)
        with rt.executor(initializer=lambda: 1 // 0) as broken:
            with pytest.raises(BrokenExecutor, match="initializer raised ZeroDivisionError"):
                list(broken.map(abs, range(9)))
            assert isinstance(broken.submit(int).exception(), BrokenExecutor)
