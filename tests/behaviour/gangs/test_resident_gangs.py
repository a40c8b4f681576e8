import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from granules import GranulesError, GraphError, TaskError


class Model:
    def __init__(self, marks=None):
        self.marks, self.count = marks, 0

    def setup(self, ctx):
        self.pair = ctx.split(ctx.index // 2)

    def add(self, ctx, amount=1):
        self.count += amount
        return ctx.allreduce(self.count), self.pair.allreduce(ctx.index), ctx.sync()

    def do(self, ctx, act, *args):
        return act(ctx, *args)

    def fail(self, ctx, who, wait):
        ctx.send(0, "dropped")
        ctx.send(0, np.ones(40_000))
        if ctx.index == who:
            raise KeyError("mine")
        wait(self, ctx)

    def teardown(self, ctx):
        if self.marks is not None:
            self.marks.set(f"closed by {ctx.allreduce(1)}")


def added(count):
    return [(3 * count, pair, []) for pair in (1, 1, 2)]


def test_state_stays_between_calls_and_teardown_runs_once(rt, marks):
    with rt.gang(Model(marks), size=3) as gang:
        assert gang.size == 3
        assert [gang.call("add"), gang.call("add", amount=2)] == [added(1), added(3)]
    gang.close()
    assert (marks.count("closed by 3"), gang.job.state) == (3, "done")
    with pytest.raises(GranulesError, match="has ended"):
        gang.call("add")


def test_an_exception_frees_the_others_and_leaves_the_gang_its_groups_and_its_state(rt, marks):
    waits = [
        lambda self, ctx: ctx.sync(),
        lambda self, ctx: ctx.allreduce(np.ones(100_000)),
        lambda self, ctx: [self.pair.sync(), ctx.scan(1)],
        lambda self, ctx: ctx.exchange(dict.fromkeys(range(3))),
        lambda self, ctx: [ctx.split(0), ctx.shared(4)],
        lambda self, ctx: None,
    ]
    with rt.gang(Model(marks), size=3) as gang:
        for count, (wait, who) in enumerate([(wait, who) for wait in waits for who in range(3)]):
            assert gang.call("add") == added(count + 1)
            with pytest.raises(TaskError, match="KeyError: 'mine'"):
                gang.call("fail", who, wait)
    assert marks.count("closed by 3") == 3


def test_a_disagreement_or_a_missing_method_fails_only_that_call(rt):
    with rt.gang(Model(), size=3) as gang:
        with pytest.raises(TaskError, match=r"disagree: .*member 1 returned from do"):
            gang.call("do", lambda ctx: ctx.index == 1 or ctx.sync())
        assert gang.call("add") == added(1)
        with pytest.raises(TaskError, match=r"member 0 called sync.* but .* called allgather"):
            gang.call("do", lambda ctx: ctx.allgather(1) if ctx.index else ctx.sync())
        with pytest.raises(TaskError, match="absent"):
            gang.call("absent")
        with pytest.raises(TaskError, match="stay in their instance"):
            gang.call("do", lambda ctx: ctx.split(0))
        assert gang.call("add") == added(2)


def test_a_gang_without_a_setup_that_is_closed_at_once_is_torn_down(rt, marks):
    class Brief:
        def teardown(self, ctx):
            marks.set("closed")

    for _ in range(10):
        rt.gang(Brief(), size=2).close()
    assert marks.count("closed") == 20


def test_members_that_disagree_in_teardown_fail_the_close(rt):
    class Uneven:
        def teardown(self, ctx):
            return ctx.index or ctx.sync()

    with pytest.raises(TaskError, match=r"called sync.* but member 1 returned from teardown"):
        rt.gang(Uneven(), size=2).close()


@pytest.mark.posix("/dev/fd")
def test_failed_calls_leave_no_memory_behind(rt):
    def held(ctx):
        ctx.sync()
        return len(os.listdir("/dev/fd"))

    with rt.gang(Model(), size=2, placement=[0, 1]) as gang:
        before = gang.call("do", held)
        for who in [0, 1] * 15:
            with pytest.raises(TaskError, match="ZeroDivision"):
                gang.call("do", lambda ctx, who: 1 / (ctx.index - who) and ctx.sync(), who)
        assert max(np.subtract(gang.call("do", held), before)) < 10


def test_calls_from_several_threads_take_turns(rt):
    with rt.gang(Model(), size=3) as gang, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(gang.call, "absent" if n % 5 == 0 else "add") for n in range(50)]
        assert all(isinstance(call.exception(), TaskError) for call in calls[::5])
        results = [call.result() for n, call in enumerate(calls) if n % 5]
    assert sorted(results) == [added(count + 1) for count in range(40)]


def test_close_waits_for_the_call_that_runs(rt, marks):
    def slow(ctx):
        marks.set("began")
        marks.wait("go")
        return ctx.allreduce(1)

    gang = rt.gang(Model(marks), size=2)
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(gang.call, "do", slow)
        marks.wait("began", 2)
        closing = pool.submit(gang.close)
        marks.set("go")
        assert (call.result(60), closing.result(60)) == ([2, 2], None)
    assert marks.count("closed by 2") == 2


def test_each_member_has_its_own_copy_of_a_large_argument(rt):
    def change(ctx, array):
        array += ctx.index
        ctx.sync()
        return array

    given = np.arange(1_000_000)
    with rt.gang(Model(), size=4) as gang:
        results = gang.call("do", change, given)
    assert [bool((x == given + n).all()) for n, x in enumerate(results)] == [True] * 4
    assert given[0] == 0


def test_a_gang_that_cannot_start_says_why_and_is_not_torn_down(rt, marks):
    class Broken:
        def setup(self, ctx):
            raise KeyError("no data")

        def teardown(self, ctx):
            marks.set("closed")

    with pytest.raises(TaskError, match="no data"):
        rt.gang(Broken(), size=2)
    with pytest.raises(GraphError, match="not the class"):
        rt.gang(Model)
    with pytest.raises(GraphError, match="takes no checkpoint"):
        rt.gang(Model(), checkpoint="saved")
    assert "closed" not in marks
