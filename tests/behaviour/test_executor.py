import logging
import os
import sys
import threading
from concurrent.futures import wait

import numpy as np
import pytest

from granules import GranulesError, NodeLost, Runtime, Schedule, Task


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
    for argument in 1, threading.Lock():
        with pytest.raises(RuntimeError, match="shut down"):
            executor.submit(id, argument)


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
        fatal = executor.submit(lambda: os.kill(os.getpid(), 9))
        after = executor.submit(os.getpid)
        try:
            assert isinstance(fatal.exception(60), NodeLost)
            pid = after.result(30)
        finally:
            marks.set("go")
        assert slow.result(60) != pid


def test_closing_the_runtime_fails_the_calls_that_are_pending(marks, caplog):
    with Runtime(nodes=1, threads=1) as rt:
        executor = rt.executor()
        futures = [executor.submit(hold, marks) for _ in range(2000)]
    assert all(isinstance(future.exception(30), GranulesError) for future in futures)
    assert "closed before 2000 of its executors' calls" in caplog.text
    executor.shutdown()


def test_a_callback_may_wait_for_the_runtime(rt, marks):
    class Echo(Task):
        schedule = Schedule(on_data=True)

        def echo(self, value):
            return value

        def run(self, ctx):
            pass

    def callback(_):
        found.append(service.call(service.stage, "echo", 1).result())
        found.append(wait([other.submit(abs, -2)]).done.pop().result())
        found.extend(rt.submit(lambda ctx: ctx.report(3)).result())
        executor.shutdown()
        found.append(4)

    found, service = [], rt.submit(Echo())
    executor, other = rt.executor(), rt.executor()
    future = executor.submit(hold, marks)
    future.add_done_callback(lambda _: sys.exit())
    future.add_done_callback(callback)
    marks.set("go")
    executor.shutdown()
    assert found == [1, 2, 3, 4]


def test_a_log_handler_that_would_wait_for_the_runtime_raises_instead(marks):
    class Waits(logging.Handler):
        def emit(self, record):
            for wait_for_runtime in executor.submit(int).result, executor.shutdown, rt.close:
                with pytest.raises(GranulesError, match="cannot wait") as caught:
                    wait_for_runtime()
                errors.append(caught.value)

    errors, logger = [], logging.getLogger("waits")
    logger.addHandler(handler := Waits())
    with Runtime(nodes=1) as rt:
        executor = rt.executor()
        rt.submit(lambda ctx: logging.getLogger("waits").error("now")).result(60)
        executor.shutdown()
    logger.removeHandler(handler)
    assert len(errors) == 3


@pytest.fixture
def ahead(transport, marks):
    """A call that holds the only thread, and twenty that have been sent ahead, behind it."""
    with Runtime(nodes=1, threads=1, transport=transport) as rt, rt.executor() as executor:
        for _ in range(100):
            wait([executor.submit(abs, n) for n in range(200)])
            if executor._lanes[1].depth > 40:
                break
        first = executor.submit(hold, marks)
        behind = [executor.submit(marks.set, f"ran-{n}") for n in range(20)]
        marks.wait("held")
        yield executor, first, behind
        marks.set("go")


def test_a_call_that_was_sent_ahead_is_pending_and_can_be_cancelled(ahead, marks):
    _, first, behind = ahead
    assert [future.running() for future in [first, *behind]] == [True] + [False] * 20
    assert [future.cancel() for future in [first, *behind[::2]]] == [False] + [True] * 10
    marks.set("go")
    assert not wait(behind, 60).not_done
    assert [n for n in range(20) if f"ran-{n}" in marks] == list(range(1, 20, 2))


def test_shutdown_cancels_the_calls_that_were_sent_ahead(ahead, marks):
    executor, first, behind = ahead
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in behind)
    assert not wait(behind, 60).not_done
    marks.set("go")
    executor.shutdown()
    assert (first.exception(0), list(marks.folder.glob("ran-*"))) == (None, [])


@pytest.mark.parametrize("last", ["executor.shutdown(wait=False)", "del executor", "sys.exit()"])
def test_a_program_does_not_exit_before_its_calls_and_their_callbacks(output, last):
    lines = output(f"""
        import sys, time
        from granules import Runtime

        executor = Runtime(nodes=1, threads=1).executor()
        for n in range(3):
            future = executor.submit(lambda n: time.sleep(0.05) or n, n)
            future.add_done_callback(lambda future: time.sleep(0.05) or print(future.result()))
        {last}
    """)
    assert lines == ["0", "1", "2"]
