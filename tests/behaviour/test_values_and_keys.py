import enum
import threading
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from granules import Graph, TaskError

Pair = namedtuple("Pair", "a b")


@dataclass
class Point:
    x: int


class Colour(enum.Enum):
    RED = 1


@pytest.fixture(params=[0, 1], ids=["one node", "two nodes"])
def across(request, rt):
    """Runs a sender and a receiver, and returns the reports."""

    def run(source, target, receivers=1, **edge):
        graph = Graph()
        a = graph.add(source, placement=0)
        graph.connect(a, graph.add(target, receivers, placement=request.param), **edge)
        return rt.submit(graph).result()

    return run


def forward(ctx):
    for value in ctx.receive():
        ctx.report(value)


def arrays():
    for n in (0, 6, 6000, 300_000):
        base = np.arange(n, dtype=float)
        frozen = base.copy()
        frozen.flags.writeable = False
        yield from (base, base[::2], base[::-1], base.reshape(-1, 3).T, frozen)
        yield from (base.astype(t) for t in (">i4", "M8[s]", "?", "U3", "i2,f4", object))
        yield np.ma.masked_less(base, 3)
    yield np.array(5)


def test_values_keep_their_type_and_content(across):
    values = [None, True, 2**80, -0.5, 1j, "é\ud800", "x" * 99_999, b"", b"y" * 999_999, ()]
    values += [(0, "a"), (6, 1, 2, 3, 4), ((1,), [2]), bytearray(b"z" * 50_000), {1: {2}}]
    values += [Pair(1, 2), Point(3), Colour.RED, np.float32(1.5), (np.int8(1), np.True_)]
    found = across(lambda ctx: [ctx.emit(value) for value in values], forward)
    assert found == values
    assert list(map(type, found)) == list(map(type, values))


def test_arrays_of_every_layout_arrive_equal_and_writable(across):
    def source(ctx):
        for array in arrays():
            ctx.emit(array)
            ctx.emit({"inside": array})

    class Check:
        expected = None

        def __call__(self, ctx):
            self.expected = self.expected or (a for a in arrays() for _ in range(2))
            for got in ctx.receive():
                got, want = got["inside"] if type(got) is dict else got, next(self.expected)
                assert (type(got), got.shape) == (type(want), want.shape)
                assert got.dtype.newbyteorder("=") == want.dtype.newbyteorder("=")
                assert np.array_equal(got, want)
                ctx.report(got.flags.writeable)

    assert across(source, Check()) == [True] * 98


@pytest.mark.parametrize("size", [4, 10_000, 400_000])
def test_a_value_is_as_it_was_when_sent_for_as_long_as_it_is_kept(across, size):
    def source(ctx):
        array, box = np.zeros(size), []
        for n in range(20):
            array[:], box[:] = n, [n]
            ctx.emit((array, box) if n % 2 else array)

    class Hoard:
        kept = ()

        def __call__(self, ctx):
            self.kept += tuple(ctx.receive())
            if ctx.inputs_ended:
                whole = [v[0] if type(v) is tuple else v for v in self.kept]
                ctx.report([(a.min(), a.max()) for a in whole])
                ctx.report([v[1] for v in self.kept[1::2]])

    assert across(source, Hoard()) == [[(n, n) for n in range(20)], [[n] for n in range(1, 20, 2)]]


@pytest.mark.parametrize("size", [4, 400_000])
def test_each_receiver_of_a_broadcast_has_its_own_copy(across, size):
    def bump(ctx):
        for array in ctx.receive():
            array += 1
            ctx.report(array.max())

    assert across(lambda ctx: ctx.emit(np.zeros(size)), bump, 3, route="broadcast") == [1, 1, 1]


def test_reported_arrays_outlive_the_runtime(rt):
    found = rt.submit(lambda ctx: [ctx.report(np.full(300_000, n)) for n in range(12)]).result()
    rt.close()
    for n, array in enumerate(found):
        array += 1
        assert (array == n + 1).all()


def test_each_senders_messages_arrive_once_and_in_order_whatever_their_size(rt, pair):
    def source(ctx):
        for n in range(3000):
            ctx.emit(n if n % 100 else (n, bytes(200_000)))

    def target(ctx):
        for m in ctx.messages():
            ctx.report((m.sender, m.sequence, m.value if type(m.value) is int else m.value[0]))

    found = rt.submit(pair(source, target, senders=3, capacity=10_000)).result()
    for sender in range(3):
        assert [rest for s, *rest in found if s == sender] == [[n, n] for n in range(3000)]


def test_equal_keys_meet_at_one_instance_from_every_process(rt, pair):
    def source(ctx):
        for n in range(-20, 20):
            for key in (n, float(n), np.int64(n), np.float32(n), Decimal(n), Fraction(n)):
                ctx.emit(("number", n), key=key)
                ctx.emit(("tuple", n), key=("a", key))
            for key in (str(n), np.str_(n)):
                ctx.emit(("text", n), key=key)

    def target(ctx):
        for value in ctx.receive():
            ctx.report((value, ctx.index))

    found = set(rt.submit(pair(source, target, 2, 5, route="key")).result())
    assert len(found) == 120
    assert {index for _, index in found} == set(range(5))


@pytest.mark.parametrize("key", [object(), [1], float("nan"), (1, Point(1))])
def test_a_key_that_could_go_astray_is_refused(rt, pair, key):
    with pytest.raises(TaskError, match="cannot be a key"):
        rt.submit(pair(lambda ctx: ctx.emit(1, key=key), forward, route="key")).result()


def test_a_value_that_cannot_be_pickled_fails_its_sender(across):
    with pytest.raises(TaskError, match="cannot be pickled"):
        across(lambda ctx: ctx.emit([threading.Lock()]), forward)


def test_writes_to_a_memory_map_of_the_hosts_reach_its_file(rt, tmp_path):
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "i8", (3, 2), fortran_order=True)
    rt.bsp(lambda ctx: out[ctx.index].fill(ctx.index + 1) or out.flush(), size=3)
    with rt.executor() as pool:
        pool.submit(lambda part: part.fill(9), np.asarray(out)[1:, 1]).result()
    assert np.load(tmp_path / "out.npy").tolist() == [[1, 1], [2, 9], [3, 9]]


@pytest.mark.parametrize("mode", ["r", "c"])
def test_any_other_memory_map_arrives_as_a_copy(rt, tmp_path, mode):
    np.save(tmp_path / "in.npy", np.ones(3))
    mapped = np.load(tmp_path / "in.npy", mmap_mode=mode)
    (got,) = rt.bsp(lambda ctx: mapped.__iadd__(1), size=1)
    assert (type(got), got.tolist()) == (np.memmap, [2, 2, 2])
    assert np.load(tmp_path / "in.npy").tolist() == [1, 1, 1]
