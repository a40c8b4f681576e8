import decimal
import gc
import os
import threading

import pytest

from granules import Runtime, Task

THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@pytest.mark.parametrize("inline", [False, True], ids=["script", "python -c"])
def test_a_script_needs_no_guard_and_runs_once(output, inline):
    source = """
        from granules import Runtime
        print("top")
        with Runtime(nodes=2) as rt:
            print(rt.bsp(lambda ctx: ctx.allreduce(1), size=2))
    """
    assert output(source, inline=inline) == ["top", "[2, 2]"]


def test_a_daemonic_process_can_be_a_host(output):
    assert output("""
        import multiprocessing
        from granules import Runtime

        def main():
            with Runtime(nodes=2) as rt:
                print(rt.bsp(lambda ctx: ctx.index, size=2))

        process = multiprocessing.get_context("fork").Process(target=main, daemon=True)
        process.start()
        process.join()
    """) == ["[0, 1]"]


def test_nodes_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(target=lambda: made.append(Runtime(nodes=1)))
    thread.start()
    thread.join()
    with made[0] as rt:
        assert len({rt.bsp(lambda ctx: os.getpid(), size=1)[0] for _ in range(3)}) == 1


def test_an_inherited_runtime_raises_in_the_child_and_the_parent_goes_on(output, transport):
    assert output(f"""
        import os, sys, warnings
        from granules import GranulesError, Runtime, Schedule

        warnings.simplefilter("ignore", DeprecationWarning)
        with Runtime(nodes=2, transport={transport!r}) as rt:
            before = rt.bsp(lambda ctx: os.getpid(), size=2)
            job = rt.submit(lambda ctx: None, schedule=Schedule(every=3600))
            if (child := os.fork()) == 0:
                for use in (lambda: rt.submit(print), job.result, job.cancel):
                    try:
                        use()
                    except GranulesError as error:
                        print("forked" in str(error))
                with Runtime(nodes=1, transport={transport!r}) as own:
                    print(own.bsp(lambda ctx: 5, size=1))
                sys.exit()
            os.waitpid(child, 0)
            print(rt.bsp(lambda ctx: os.getpid(), size=2) == before, job.state)
    """) == ["True", "True", "True", "[5]", "True running"]


def test_signals_logging_and_the_environment_are_untouched(output, transport):
    assert output(f"""
        import logging, os, signal, sys

        def state():
            loggers = [logging.root, logging.getLogger("granules")]
            return (
                [signal.getsignal(number) for number in signal.valid_signals()],
                signal.set_wakeup_fd(-1),
                [(logger.level, list(logger.handlers)) for logger in loggers],
                (dict(os.environ), list(sys.path), sys.getswitchinterval()),
                "asyncio" in sys.modules,
            )

        os.register_at_fork(before=lambda: print("forked"))
        before = state()
        from granules import Runtime
        with Runtime(nodes=2, transport={transport!r}) as rt:
            rt.bsp(lambda ctx: ctx.sync(), size=2)
            print(state() == before)
    """) == ["True"]


def test_classes_of_a_script_make_the_round_trip_unharmed(output, transport):
    assert output(f"""
        from granules import Runtime, TaskError

        SCALE = 2

        class Box:
            def size(self):
                return SCALE

        class Oops(Exception):
            pass

        def swap(ctx):
            ctx.send(1 - ctx.index, Box())
            (box,) = ctx.sync()
            assert type(box) is Box
            return box, box.size()

        def fail(ctx):
            raise Oops

        method = Box.size
        with Runtime(nodes=2, transport={transport!r}) as rt:
            box, size = rt.bsp(swap, size=2)[0]
            SCALE = 3
            print(size, type(box) is Box, Box.size is method, box.size())
            print(rt.bsp(swap, size=2)[0][1])
            try:
                rt.bsp(fail)
            except TaskError as error:
                print(type(error.__cause__) is Oops)
    """) == ["2 True True 3", "3", "True"]


def test_a_class_can_be_redefined_while_a_job_uses_the_old_one(output, transport):
    assert output(f"""
        from granules import Runtime, Task

        with Runtime(nodes=2, transport={transport!r}) as rt:
            jobs = []
            for number in range(3):
                class Box:
                    version = number

                class Make(Task):
                    kind = Box

                    def run(self, ctx):
                        ctx.report(self.kind())

                jobs.append(rt.submit(Make()))
                while not jobs[-1].done():
                    pass
            print([job.result()[0].version for job in jobs])
    """) == ["[0, 1, 2]"]


def test_nodes_import_what_the_host_can(output, tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "helper.py").write_text("def answer(ctx): return 42")
    assert output("""
        import sys
        from granules import Runtime

        with Runtime(nodes=1) as rt:
            sys.path.append("extra")
            import helper
            print(rt.bsp(helper.answer, size=1))
    """) == ["[42]"]


@pytest.mark.parametrize("chosen", [None, "3"])
def test_nodes_limit_numpys_threads_unless_the_user_has(monkeypatch, chosen):
    for name in THREAD_COUNTS:
        monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    with Runtime(nodes=1) as rt:
        (found,) = rt.bsp(lambda ctx: [os.getenv(name) for name in THREAD_COUNTS[:2]], size=1)
    assert found == (["3", None] if chosen else [str(rt.cores)] * 2)


@pytest.mark.parametrize("transport", ["shm", "inproc"])
def test_a_large_job_leaves_the_collector_as_it_was(transport):
    class Watch(Task):
        def __setstate__(self, state):
            self.while_built = gc.get_threshold()

        def __getstate__(self):
            return True

        def run(self, ctx):
            if ctx.index == 0:
                ctx.report((self.while_built, gc.get_threshold()))

    with Runtime(nodes=1, transport=transport) as rt:
        [(usual, _)] = rt.submit(Watch()).result()
        [(while_built, afterwards)] = rt.submit(Watch(), instances=3000).result()
    assert afterwards == usual
    assert transport == "shm" or while_built == usual


@pytest.mark.parametrize("transport", ["shm", "inproc"])
def test_no_thread_inherits_the_context_of_the_host_or_of_a_task(transport):
    """A new thread does by default on free-threaded Python."""

    def program(ctx):
        found = decimal.getcontext().prec
        with decimal.localcontext(prec=5):
            ctx.sync()  # which starts threads for other members
        return found

    with decimal.localcontext(prec=3), Runtime(nodes=1, transport=transport) as rt:
        assert rt.bsp(program, size=8) == [decimal.DefaultContext.prec] * 8
