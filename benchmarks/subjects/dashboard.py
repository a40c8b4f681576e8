"""What the dashboard costs while it is watched. Each tab is a thread that asks as the page does."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from time import perf_counter, sleep
from urllib.parse import urlsplit

import psutil

from benchmarks.contenders import main
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload


def workloads(size):
    contenders = [
        Contender("Granules", __name__, "busy"),
        Contender("no dashboard", __name__, "busy", {"watched": False}, most=1.02),
    ]
    rows = [
        Row(f"{kind}, {tabs} watching", {"kind": kind, "tabs": tabs}, group=EXTRA)
        for kind, tabs in (("rounds", 1), ("rounds", 50), ("supersteps", 1))
    ]
    title = "A round or a superstep of a watched job"
    yield Workload("dashboard", title, {"seconds": 5 * size.scale}, contenders, rows=rows)
    rows = [
        Row(f"{n:,} instances, {tabs} watching", {"instances": n, "tabs": tabs}, group=EXTRA)
        for n, tabs in ((2, 1), (2, 50), (10_000, 1))
    ]
    ours, options = [Contender("Granules", __name__, "idle")], {"seconds": 60 * size.scale}
    title = "Watching an idle job"
    yield Workload("dashboard-idle", title, options, ours, "cores", 0.02, repeats=1, rows=rows)


@contextmanager
def _watching(rt, tabs):
    leave = threading.Event()

    def tab(url):
        pause = 0
        while not leave.wait(pause):
            with closing(HTTPConnection(url.netloc)) as connection:
                connection.request("GET", f"{url.path}status.json")
                (answer := connection.getresponse()).read()
            pause = float(answer.headers["Granules-Pause"])

    threads = [threading.Thread(target=tab, args=[urlsplit(rt.dashboard())]) for _ in range(tabs)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        leave.set()
        for thread in threads:
            thread.join()


def busy(kind, tabs, seconds, watched=True):
    from granules import Runtime, Schedule

    def exchange(ctx):
        while True:
            ctx.allreduce(1)

    def progress():
        (stage,) = job.stats().stages.values()
        return perf_counter(), stage.gang.count if stage.gang else stage.rounds

    with Runtime(nodes=2) as rt:
        if kind == "rounds":
            job = rt.submit(lambda ctx: None, instances=2, schedule=Schedule(count=10**12))
        else:
            job = rt.start_bsp(exchange, size=2)
        with _watching(rt, tabs * watched):
            sleep(seconds / 5)
            start, first = progress()
            sleep(seconds)
            end, last = progress()
    return (end - start) / max(last - first, 1), None


def idle(instances, tabs, seconds):
    """The tabs' own threads are counted too."""
    from granules import Runtime, Schedule

    with Runtime(nodes=2) as rt:
        rt.submit(lambda ctx: None, instances=instances, schedule=Schedule(every=3600))
        with _watching(rt, tabs):
            sleep(seconds / 5)  # past the first two counts, which come at once whatever they cost
            start, before = perf_counter(), _cpu()
            sleep(seconds)
            return (_cpu() - before) / (perf_counter() - start), None


def _cpu():
    """It includes threads that have ended, as those that answer the page do."""
    family = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(sum(process.cpu_times()[:2]) for process in family)


if __name__ == "__main__":
    main(globals())
