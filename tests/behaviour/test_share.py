import gc

import numpy as np
import pytest

from granules import GranulesError, Schedule, TaskError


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


def test_an_array_of_objects_cannot_be_shared(rt):
    with pytest.raises(GranulesError, match="fixed-size"):
        rt.share(np.array([{}]))
