"""Consuming a JetStream stream that is already full, from subscribing to the last JSON value."""

import asyncio
import json
import subprocess
from contextlib import contextmanager
from time import perf_counter, sleep

import nats
import psutil
from nats.js.api import AckPolicy, ConsumerConfig

from benchmarks.contenders import main
from benchmarks.inputs import folder
from benchmarks.workloads.nats import PROGRAM
from granules import Runtime, Task, dataset

READINGS = {"in": dataset("stream", "readings")}


@contextmanager
def _server():
    here = folder()
    command = [PROGRAM, "-a", "127.0.0.1", "-p", "-1", "-js", "-sd", here, "--ports_file_dir", here]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while not (text := "".join(path.read_text() for path in here.glob("*.ports"))):
                assert server.poll() is None, "nats-server ended"
                sleep(0.01)
            yield json.loads(text)["nats"][0]
        finally:
            server.terminate()


async def _fill(url, n):
    async with await nats.connect(url) as client:
        js = client.jetstream()
        if not await js.streams_info():
            await js.add_stream(name="GRANULES", subjects=["granules.>"])
        for at in range(n):
            send = client.publish if at % 1000 and at < n - 1 else js.publish
            await send("granules.readings", json.dumps({"at": at, "note": "x" * 75}).encode())


class Total(Task):
    total = 0

    def run(self, ctx):
        self.total += sum(reading["at"] for reading in ctx.read("in"))
        if ctx.inputs_ended:
            ctx.report(self.total)


def into_task(n):
    """The job is suspended while the stream fills, so the time includes resuming it."""
    options = {"datasets": READINGS, "checkpoint": folder() / "saved"}
    with _server() as url, Runtime(nodes=1, streams={"broker": "nats", "servers": url}) as rt:
        rt.submit(Total(), **options).suspend()
        asyncio.run(_fill(url, n))
        rt.stream("readings").close()
        start = perf_counter()
        (total,) = rt.submit(Total(), **options).result()
        return (perf_counter() - start) / n, total


def bare_pull(n):
    """With `fetch`, in large batches, and acknowledging nothing."""

    async def consume(url):
        total, left, config = 0, n, ConsumerConfig(ack_policy=AckPolicy.NONE)
        async with await nats.connect(url) as client:
            start = perf_counter()
            pull = await client.jetstream().pull_subscribe("granules.readings", config=config)
            while left:
                messages = await pull.fetch(min(left, 4096))
                total += sum(json.loads(message.data)["at"] for message in messages)
                left -= len(messages)
            return (perf_counter() - start) / n, total

    with _server() as url:
        asyncio.run(_fill(url, n))
        return asyncio.run(consume(url))


def idle(instances, seconds):
    """Of the host, the node and the server together."""

    def used():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    with _server() as url, Runtime(nodes=1, streams={"broker": "nats", "servers": url}) as rt:
        rt.submit(Total(), instances=instances, datasets=READINGS)
        sleep(1)
        before = used()
        sleep(seconds)
        return (used() - before) / seconds, None


if __name__ == "__main__":
    main(globals())
