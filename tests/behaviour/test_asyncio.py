"""Wherever a test waits here, only the event loop itself can bring what it waits for."""

import asyncio
import threading

import pytest

from granules import Runtime, Task, TaskError, dataset


def echo(ctx):
    for value in ctx.read("in"):
        ctx.report(value)


STREAM = {"in": dataset("stream", "t")}


def soon(call, *args):
    asyncio.get_running_loop().call_later(0.02, call, *args)


def test_the_loop_runs_while_a_job_is_deployed_awaited_iterated_and_closed(transport, marks):
    class Slow(Task):
        def __init__(self, name):
            self.name = name

        def __setstate__(self, state):
            marks.wait("loaded")
            vars(self).update(state)

        def run(self, ctx):
            marks.wait(self.name)
            ctx.report(self.name)

    class Lingering(Task):
        def run(self, ctx):
            marks.set("running")

        def teardown(self, ctx):
            marks.wait("closing")
            marks.set("torn down")

    async def main():
        async with Runtime(nodes=1, transport=transport) as rt:
            soon(marks.set, "loaded")
            job = await rt.asubmit(Slow("a"))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(job, 0.02)
            soon(marks.set, "a")
            assert await job == ["a"]
            job = await rt.asubmit(Slow("b"))
            soon(marks.set, "b")
            assert [value async for value in job] == ["b"]
            with pytest.raises(TaskError):
                await (await rt.asubmit(lambda ctx: 1 / 0))
            await rt.asubmit(Lingering())
            await asyncio.to_thread(marks.wait, "running")
            soon(marks.set, "closing")
        assert "torn down" in marks

    asyncio.run(main())


def test_apublish_waits_for_room_with_the_value_as_it_was(rt, marks):
    def slow(ctx):
        marks.wait("go")
        echo(ctx)

    async def main():
        job = await rt.asubmit(slow, datasets=STREAM)
        with rt.stream("t") as stream:
            value = bytearray(2 << 20)
            await stream.apublish(value)
            with pytest.raises(TimeoutError, match="no room"):
                await stream.apublish("lost", timeout=0.02)
            soon(value.clear)
            soon(marks.set, "go")
            await stream.apublish(value)
        return [len(value) for value in await job]

    assert asyncio.run(main()) == [2 << 20] * 2


def test_a_publisher_that_always_has_room_still_lets_the_loop_run(rt):
    async def main():
        await rt.asubmit(echo, datasets=STREAM)
        stream, turns = rt.stream("t"), []
        asyncio.get_running_loop().call_soon(turns.append, "other")
        for n in range(5000):
            await stream.apublish(n)
        return list(turns)

    assert asyncio.run(main()) == ["other"]


def test_a_cancelled_asubmit_leaves_no_job_running(rt, marks):
    class Slow(Task):
        def __setstate__(self, state):
            marks.wait("loaded")

        def run(self, ctx):
            pass

    ended = threading.Event()

    def observer(event):
        if event.kind == "ended":
            ended.set()

    async def main():
        task = Slow()
        task.state = 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rt.asubmit(task, datasets=STREAM, observer=observer), 0.02)
        marks.set("loaded")
        return await asyncio.to_thread(ended.wait, 30)

    assert asyncio.run(main())
