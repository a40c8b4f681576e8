import gc
from dataclasses import dataclass

import numpy as np
import pytest

from granules import GranulesError, Runtime, Schedule, TaskError


@pytest.mark.parametrize(
    "source",
    [np.arange(12.0).reshape(3, 4).T, np.zeros((0, 3)), np.array(7), np.ones(3, "i2,f8")],
    ids=["transposed", "empty", "scalar", "records"],
)
def test_a_shared_array_is_an_array_in_any_task(rt, source):
    shared = rt.share(source)
    for found in rt.bsp(lambda ctx: shared.copy(), size=2):
        assert found.dtype == source.dtype
        assert np.array_equal(found, source)


def test_a_shared_array_is_a_read_only_snapshot(rt):
    source = np.ones(10)
    shared = rt.share(source)
    source[:] = 2
    assert rt.bsp(lambda ctx, array: array.sum(), shared, size=2) == [10, 10]
    with pytest.raises(TaskError, match="read-only"):
        rt.bsp(lambda ctx: shared.fill(0), size=2)


def test_the_instances_of_a_node_use_one_copy(rt):
    shared = rt.share(np.ones(100_000))
    assert len(set(rt.bsp(lambda ctx: (ctx.node, shared.ctypes.data), size=6))) == 2


def test_a_job_keeps_an_array_that_the_host_has_dropped(rt):
    def summing(array):
        return lambda ctx: ctx.report(array.sum())

    job = rt.submit(summing(rt.share(np.ones(1000))), schedule=Schedule(every=0.02, count=3))
    gc.collect()
    assert job.result() == [1000] * 3


def address(array):
    return np.asarray(array).ctypes.data


def test_any_object_keeps_its_type_and_has_its_arrays_held_once(rt):
    @dataclass
    class Model:
        weights: dict
        labels: list

    masked = np.ma.array([1.0, 2.0], mask=[True, False])
    weights = {"w": np.asfortranarray(np.ones((300, 200))), "m": masked, "o": np.array([{}])}
    shared = rt.share(Model(weights, ["a"]))

    def look(ctx):
        shared.labels.append(ctx.index)
        w, m, o = shared.weights.values()
        kept = isinstance(shared, Model), w.flags.f_contiguous, m.tolist(), o.tolist()
        return (ctx.node, address(w), address(m)), shared.labels, kept

    places, labels, kept = zip(*rt.bsp(look, size=4), strict=True)
    assert len(set(places)) == 2
    assert labels == tuple(["a", index] for index in range(4))
    assert kept == ((True, True, [None, 2.0], [{}]),) * 4


@pytest.mark.parametrize("library", ["pandas", "pyarrow", "polars"])
def test_a_table_keeps_its_columns_and_has_them_held_once(library):
    module = pytest.importorskip(library)
    columns = {"id": [2**62 + 1, 2**62 + 2], "x": [0.5, 0.25], "name": ["a", "b"]}
    table = (module.table if library == "pyarrow" else module.DataFrame)(columns)
    with Runtime(nodes=1) as rt:
        shared = rt.share(table)
        found = rt.bsp(lambda ctx: (shared, address(shared["x"].to_numpy())), size=3)
    assert all(one.equals(table) for one in [shared, *(copy for copy, _ in found)])
    assert len({place for _, place in found}) == 1


def test_the_host_sees_what_tasks_and_calls_write(rt):
    shared = rt.share(np.zeros((4, 3)), writable=True)
    rt.bsp(lambda ctx: shared[ctx.index].fill(ctx.index), size=4)
    with rt.executor() as pool:
        pool.submit(lambda column: column.fill(9), shared[::-1, 1]).result()
    assert shared.tolist() == [[index, 9, index] for index in range(4)]
    shared[:] = 1
    assert rt.bsp(lambda ctx: shared.sum(), size=2) == [12, 12]


@pytest.mark.parametrize("source", [[1, 2], np.array([{}])])
def test_only_an_array_of_fixed_size_items_can_be_written_to(rt, source):
    with pytest.raises(GranulesError, match="fixed-size"):
        rt.share(source, writable=True)
