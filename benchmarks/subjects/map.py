"""`Map`: calls that wait 50 ms, 200 at a time, and quick calls one after another.

The result is the sum of what the calls give.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import warm
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

WAIT, CONCURRENCY = 0.05, 200


def workloads(size):
    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("asyncio", __name__, "plain_asyncio", most=1.2),
        Contender("ThreadPoolExecutor", __name__, "threads"),
        Contender("a loop in a task", __name__, "loop"),
    ]
    kinds = [
        ("async calls that wait", "async", 2000, "asyncio"),
        ("plain calls that wait", "plain", 2000, "ThreadPoolExecutor"),
        ("quick calls", "quick", 1_000_000, "a loop in a task"),
    ]
    rows = [
        Row(name, {"kind": kind, "n": size.of(n)}, peers=(peer,), group=EXTRA, rehearsal=kind)
        for name, kind, n, peer in kinds
    ]
    yield Workload("map", "Map, for all the records", {}, contenders, rows=rows)


async def _waits(record):
    await asyncio.sleep(WAIT)
    return 2 * record


def _blocks(record):
    time.sleep(WAIT)
    return 2 * record


def _quick(record):
    return 2 * record


def _through(task, n):
    from granules import Graph, Task

    class Sum(Task):
        total = 0

        def run(self, ctx):
            self.total += sum(ctx.receive())
            if ctx.inputs_ended:
                ctx.report(self.total)

    rt, graph = warm.runtime(), Graph()
    source = graph.add(lambda ctx: ctx.emit_many(range(n)), name="source")
    graph.connect(source, stage := graph.add(task))
    graph.connect(stage, graph.add(Sum()))
    return timed(lambda: rt.submit(graph).result())


def granules(kind, n):
    from granules.operators import Map

    fn = {"async": _waits, "plain": _blocks, "quick": _quick}[kind]
    return _through(Map(fn, concurrency=1 if kind == "quick" else CONCURRENCY), n)


def loop(kind, n):
    def each(ctx):
        for message in ctx.messages():
            ctx.emit(_quick(message.value), message.key)

    return _through(each, n)


def plain_asyncio(kind, n):
    async def call_all():
        room = asyncio.Semaphore(CONCURRENCY)

        async def call(record):
            async with room:
                return await _waits(record)

        return [sum(await asyncio.gather(*map(call, range(n))))]

    return timed(lambda: asyncio.run(call_all()))


def threads(kind, n):
    def call_all():
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            return [sum(pool.map(_blocks, range(n)))]

    return timed(call_all)


if __name__ == "__main__":
    main(globals())
