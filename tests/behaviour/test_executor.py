import os
import signal
import threading
from concurrent.futures import wait

import numpy as np
import pytest

from granules import GranulesError, NodeLost, Runtime, dataset


def hold(marks, name="go"):
    marks.set("held")
    marks.wait(name)
    return os.getpid()


def test_results_and_exceptions_come_back_as_from_any_executor(rt):
    class Odd(Exception):
        pass

    def fail():
        raise Odd("no")

    with rt.executor() as executor:
        assert list(executor.map(pow, range(500), [2] * 500)) == [n * n for n in range(500)]
        assert executor.submit(int, "11", base=2).result(60) == 3
        with pytest.raises(Odd, match="no") as caught:
            executor.submit(fail).result(60)
        assert "in fail" in "".join(caught.value.__notes__)
        for unsendable in executor.submit(id, threading.Lock()), executor.submit(threading.Lock):
            assert "cannot be pickled" in str(unsendable.exception(60))
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(int)


def test_a_call_that_waits_keeps_its_arguments_and_can_be_cancelled(transport, marks):
    with Runtime(nodes=1, threads=1, transport=transport) as rt, rt.executor() as executor:
        first, array = executor.submit(hold, marks), np.zeros(100_000)
        cancelled, kept = executor.submit(marks.set, "ran"), executor.submit(np.sum, array)
        array += 1
        assert (first.cancel(), cancelled.cancel()) == (False, True)
        marks.set("go")
    assert (kept.result(0), "ran" in marks) == (0, False)


def test_shutdown_can_cancel_what_has_not_started(transport, marks):
    with Runtime(nodes=1, threads=1, transport=transport) as rt:
        executor = rt.executor()
        futures = [executor.submit(hold, marks) for _ in range(4)]
        executor.shutdown(wait=False, cancel_futures=True)
        marks.set("go")
        executor.shutdown()
        assert [future.cancelled() for future in futures] == [False, True, True, True]
        assert futures[0].done()


def test_quick_calls_do_not_wait_behind_a_slow_one(transport, marks):
    with Runtime(nodes=2, threads=1, transport=transport) as rt, rt.executor() as executor:
        quick = [executor.submit(int) for _ in range(500)]
        slow = executor.submit(hold, marks)
        quick += [executor.submit(int) for _ in range(500)]
        waiting = wait(quick, 30).not_done
        assert (len(waiting), slow.done()) == (0, False)
        marks.set("go")


def test_a_lost_node_fails_its_call_and_its_replacement_takes_the_next(marks):
    with Runtime(nodes=2, threads=1) as rt, rt.executor() as executor:
        slow = executor.submit(hold, marks)
        fatal = executor.submit(signal.raise_signal, signal.SIGKILL)
        after = executor.submit(os.getpid)
        try:
            assert isinstance(fatal.exception(60), NodeLost)
            pid = after.result(30)
        finally:
            marks.set("go")
        assert slow.result(60) != pid


def test_closing_the_runtime_fails_the_calls_that_are_pending(marks):
    with Runtime(nodes=1, threads=1) as rt:
        executor = rt.executor()
        futures = [executor.submit(hold, marks) for _ in range(2000)]
    assert all(isinstance(future.exception(30), GranulesError) for future in futures)
    executor.shutdown()


def test_a_callback_that_would_wait_for_the_runtime_raises_instead(rt, marks):
    errors = []

    def callback(_):
        for wait_for_runtime in executor.shutdown, lambda: stream.publish(0):
            try:
                wait_for_runtime()
            except GranulesError as error:
                errors.append(str(error))

    rt.submit(lambda ctx: None, datasets={"in": dataset("stream", "t")})
    executor, stream = rt.executor(), rt.stream("t")
    stream.publish(bytes(2 << 20))
    executor.submit(hold, marks).add_done_callback(callback)
    marks.set("go")
    executor.shutdown()
    assert ["cannot wait" in error for error in errors] == [True, True]
