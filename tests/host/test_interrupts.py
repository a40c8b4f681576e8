"""Ctrl-C at every point of each public call, one point after another."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from granules import Checkpoint, Runtime, Schedule, Task, dataset
from granules.host.jobs import reports

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(act, point):
    """Calls `act`, and raises at its nth entry to a function or return from C, as a signal can."""
    points, raised = count(), []

    def profile(frame, event, function):
        real = event == "call" or (event == "c_return" and function.__name__ != "__enter__")
        if real and frame.f_globals is not globals() and next(points) == point:
            raised.append(True)
            raise KeyboardInterrupt

    gc.disable()
    try:
        sys.setprofile(profile)
        act()
    except KeyboardInterrupt:
        assert raised
    finally:
        sys.setprofile(None)
        gc.enable()
    return bool(raised)


def everywhere(act, after=lambda: None, step=1):
    """Interrupts `act` ever later, until it has got to its end."""
    for point in count(0, step):
        was = interrupted(act, point)
        after()
        if not was:
            assert point > 0
            return


class Service(Task):
    schedule = Schedule(on_data=True)

    def echo(self, value):
        return value

    def run(self, ctx):
        for value in ctx.read("in"):
            ctx.report(value[0])


@pytest.fixture(params=["shm", "tcp"])
def rt(request):
    with Runtime(nodes=1, transport=request.param) as runtime:
        yield runtime


@pytest.fixture
def elsewhere():
    """Calls a function in another thread, which would wait for any lock that this one has kept."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda act: pool.submit(act).result(30)


@pytest.fixture(params=["plain", "checkpointed"])
def options(request, tmp_path):
    saved = Checkpoint(tmp_path / "saved", every=0.05)
    return {"checkpoint": saved} if request.param == "checkpointed" else {}


def serve(rt, **options):
    return rt.submit(Service(), datasets={"in": dataset("stream", "t")}, **options)


@pytest.mark.parametrize("in_memory", [0, 1 << 20])
def test_no_report_is_lost_or_repeated(rt, options, elsewhere, monkeypatch, in_memory):
    monkeypatch.setattr(reports, "IN_MEMORY", in_memory)
    schedule = Schedule(count=400)
    job, got = rt.submit(lambda ctx: ctx.report([ctx.round]), schedule=schedule, **options), []

    def take_two():
        for value in job:
            got.append(value)
            if len(got) % 2 == 0:
                break

    everywhere(take_two, lambda: elsewhere(job.stats))
    everywhere(job.result)
    assert got + elsewhere(job.result) == [[n] for n in range(400)]


@pytest.mark.parametrize("size", [1, 400_000])
def test_a_value_is_published_to_all_subscribers_or_none(rt, options, size):
    jobs, stream, numbers, sure = [serve(rt), serve(rt, **options)], rt.stream("t"), count(), []

    def publish():
        for _ in range(2):
            stream.publish((n := next(numbers), np.zeros(size, "u1")))
            sure.append(n)

    publish()
    everywhere(publish, step=1 if size == 1 else 3)
    everywhere(stream.close)
    first, second = (job.result(60) for job in jobs)
    assert first == second == sorted({*first, *sure})


def test_a_publish_that_waits_for_room_is_withdrawn(rt):
    job, stream = serve(rt, schedule=Schedule(every=3600)), rt.stream("t")
    stream.publish(("fills", bytes(2 << 20)))

    def publish():
        with pytest.raises(TimeoutError):
            stream.publish(("waits",), timeout=0.005)

    everywhere(publish)
    job.wake()
    stream.close()
    assert next(iter(job)) == "fills"
    job.wake()
    job.stop()
    assert job.result(60) == []


def test_the_calls_on_a_job_leave_it_working(rt, options, elsewhere):
    job = serve(rt, **options)

    def echo():
        return job.call(job.stage, "echo", 7).result()

    def check():  # with checkpoints, each answer would wait for one
        assert elsewhere(lambda: job.stats().state == "running" if options else echo() == 7)

    def wait():
        with pytest.raises(TimeoutError):
            job.result(0.001)

    job.stats()
    for act in job.wake, wait, lambda: job.call(job.stage, "echo", 1).result():
        everywhere(act, check)
    everywhere(lambda: job.call(job.stage, "echo", np.zeros(50_000)).result(), check, step=3)
    everywhere(job.stats, check, step=3)
    shared = []  # kept, or the interrupt would come in a finalizer, which Python ignores
    everywhere(lambda: shared.append(rt.share(np.zeros(3))), check)
    assert elsewhere(echo) == 7
    everywhere(job.stop)
    assert elsewhere(job.result) == []


def test_a_submit_leaves_no_job_running_and_its_folder_free(options, eventually):
    with Runtime(nodes=1) as rt:
        jobs = []

        def end():
            while jobs:
                jobs.pop().cancel()
            eventually(lambda: not rt._engine.runs.by_id)
            eventually(
                lambda: "granules-checkpoints" not in [t.name for t in threading.enumerate()]
            )

        jobs.append(serve(rt, **options))
        end()
        everywhere(lambda: jobs.append(serve(rt, **options)), end, step=3)
        assert rt.submit(lambda ctx: ctx.report(1)).result(60) == [1]


def test_the_executor_settles_every_future_that_it_gave(rt, elsewhere):
    executor, futures = rt.executor(), []

    def use():
        futures.extend(executor.submit(abs, -1) for _ in range(3))
        futures[-1].cancel()
        futures[-2].result()

    everywhere(use)
    everywhere(lambda: executor.shutdown(cancel_futures=True))
    elsewhere(executor.shutdown)
    assert {1 if future.cancelled() else future.result(0) for future in futures} == {1}


def test_real_signals_at_random_times_leave_the_runtime_working(host):
    """Where a signal is taken differs between Pythons, and a profiler cannot show that."""
    process = host("""
        import random, signal
        from itertools import count
        from granules import Runtime, dataset

        def echo(ctx):
            for value in ctx.read("in"):
                ctx.report(value)

        def publish():
            stream.publish(n := next(numbers))
            sure.append(n)

        def poll():
            try:
                job.result(0)
            except TimeoutError:
                pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with Runtime(nodes=1) as rt, rt.executor() as executor:
            job = rt.submit(echo, datasets={"in": dataset("stream", "t")})
            stream, numbers, sure, rng = rt.stream("t"), count(), [], random.Random(0)
            for act in [publish, poll, job.wake, lambda: executor.submit(int).result()] * 150:
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.001), 0.5)
                    while True:
                        act()
                except KeyboardInterrupt:  # the timer repeats, as one in a finalizer is ignored
                    signal.setitimer(signal.ITIMER_REAL, 0)
            stream.close()
            got = job.result(60)
            print(got == sorted({*got, *sure}), executor.submit(abs, -1).result(60))
    """)
    assert process.communicate(timeout=100)[0] == "True 1\n"


def test_real_signals_at_random_times_leave_no_lock_held(host):
    process = host("""
        import random, signal
        from concurrent.futures import ThreadPoolExecutor
        from granules.plugin.system import MainLock

        def use():
            with lock:
                pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock, rng = MainLock(), random.Random(0)
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.0003), 0.5)
                while True:
                    use()
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
        print(ThreadPoolExecutor().submit(lock.acquire, False).result())
    """)
    assert process.communicate(timeout=100)[0] == "True\n"


def test_a_close_can_be_repeated_and_leaves_nothing():
    for point in count(0, 2):
        rt = Runtime(nodes=1, transport="inproc")
        job = serve(rt)
        was = interrupted(rt.close, point)
        rt.close()
        assert job.state == "cancelled"
        if not was:
            break


def test_a_signals_handler_may_use_the_runtime_at_any_point_of_a_call():
    def handle(frame, event, function):
        if frame.f_code.co_name == "_hand_over" and event == "c_return":
            job.stop()

    with Runtime(nodes=1, transport="inproc") as rt:
        job = rt.submit(lambda ctx: ctx.read("in"), datasets={"in": dataset("stream", "t")})
        try:
            sys.setprofile(handle)
            job.wake()
        finally:
            sys.setprofile(None)
        assert job.result(30) == []
        assert job.partial
