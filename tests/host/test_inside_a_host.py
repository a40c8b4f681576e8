import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from granules import Runtime
from granules_transports.inproc import InprocTransport


def test_prints_and_log_records_reach_the_host_before_the_result(rt, capsys, caplog):
    def talk(ctx):
        for n in range(200):
            print("é", n)
        print("to stderr", file=sys.stderr)
        log = logging.getLogger("plant.pump")
        log.debug("too fine")
        log.info("pressure %d", 7, extra={"unit": "bar"})
        try:
            raise KeyError("valve")
        except KeyError:
            log.exception("failed")
        print("no end", end="")

    caplog.set_level(logging.INFO, "plant")
    rt.submit(talk).result(60)
    assert capsys.readouterr() == (
        "".join(f"é {n}\n" for n in range(200)) + "no end",
        "to stderr\n",
    )
    info, error = caplog.records
    assert (info.name, info.message, info.unit) == ("plant.pump", "pressure 7", "bar")
    assert (error.funcName, "KeyError: 'valve'" in caplog.text) == ("talk", True)


def test_a_runtime_outlives_the_thread_that_started_it_and_any_may_close_it(transport):
    with ThreadPoolExecutor(1) as thread:
        rt = thread.submit(Runtime, nodes=2, transport=transport).result()
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda n: rt.bsp(lambda ctx: ctx.allreduce(n), size=2), range(8))
        assert list(sums) == [[2 * n] * 2 for n in range(8)]
        assert list(threads.map(lambda _: rt.close(), range(4))) == [None] * 4


def test_a_daemonic_process_can_be_a_host(output):
    assert output("""
        import multiprocessing
        from granules import Runtime

        def work():
            with Runtime(nodes=1) as rt:
                print(rt.bsp(lambda ctx: ctx.index, size=2))

        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=work, daemon=True)
            process.start()
            process.join()
    """) == ["[0, 1]"]


def test_ctrl_c_during_deployment_leaves_nothing_on_the_node(output):
    assert output("""
        import gc, os, signal, time
        from granules import Runtime, Task

        class Slow(Task):
            def __setstate__(self, state):
                os.kill(state["host"], signal.SIGINT)
                while not os.path.exists("go"):
                    time.sleep(0.002)

            def __del__(self):
                open("freed", "w").close()

            def run(self, ctx):
                pass

        signal.signal(signal.SIGINT, signal.default_int_handler)
        task = Slow()
        task.host = os.getpid()
        with Runtime(nodes=1) as rt, rt.executor() as executor:
            try:
                rt.submit(task)
            except KeyboardInterrupt:
                executor.submit(int).result()  # the node has now heard of it
                open("go", "w").close()
            deadline = time.monotonic() + 20
            while not os.path.exists("freed") and time.monotonic() < deadline:
                executor.submit(gc.collect).result()
            print(os.path.exists("freed"))
        del Slow.__del__
    """) == ["True"]


def test_a_finalizer_may_wake_the_inproc_transport_at_any_line():
    end, woken = InprocTransport(0), []

    def finalizer(frame, event, argument):
        end.wake()
        woken.append(event)
        return finalizer

    def work():
        sys.settrace(finalizer)
        end.wake()
        end.wait(0.001)
        end.wait(None)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(30)
    assert woken and not thread.is_alive()
    end.close()
