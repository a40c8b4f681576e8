"""Consuming JSON that waits in a session on mosquitto, with QoS 1. Both sides decode by msgspec."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from time import perf_counter, sleep

from benchmarks.common import warm
from benchmarks.common.usage import idle_cores
from benchmarks.contenders import main
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload
from benchmarks.inputs import folder

PROGRAM = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
HOST, TOPIC, READER = "127.0.0.1", "readings", "reader"
MOST = 60_000  # messages: a session has 65,535 packet ids


def workloads(size):
    if not (PROGRAM and find_spec("paho")):
        return
    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("paho-mqtt", __name__, "bare", most=1.25),
    ]
    rows = [
        Row(f"MQTT {protocol}", {"protocol": protocol}, group=EXTRA, rehearsal="mqtt")
        for protocol in ("5", "3.1.1")
    ]
    options = {"n": min(size.of(MOST), MOST)}
    yield Workload("mqtt", "Consuming MQTT, for each message", options, contenders, rows=rows)
    ours, title = [Contender("Granules", __name__, "idle")], "An idle subscription to MQTT"
    yield Workload("mqtt-idle", title, {"seconds": 20}, ours, "cores", 0.01, repeats=1)


@contextmanager
def _broker():
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    config = folder() / "mosquitto.conf"
    config.write_text(
        f"listener {port} {HOST}\nallow_anonymous true\nset_tcp_nodelay true\n"
        f"max_queued_messages {MOST}\nmax_inflight_messages 1000\n"
    )
    with subprocess.Popen([PROGRAM, "-c", config], stderr=subprocess.DEVNULL) as broker:
        try:
            while broker.poll() is None:
                with suppress(OSError), socket.create_connection((HOST, port)):
                    break
                sleep(0.01)
            yield port
        finally:
            broker.terminate()


def _client(port, name, protocol="3.1.1"):
    from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5

    if protocol == "5":
        client = Client(CallbackAPIVersion.VERSION2, name, protocol=MQTTv5)
        client.connect(HOST, port, clean_start=False)
    else:
        client = Client(CallbackAPIVersion.VERSION2, name, clean_session=False)
        client.connect(HOST, port)
    return client


def _fill(port, n):
    reader = _client(port, READER)
    reader.on_subscribe = lambda client, *_: client.disconnect()
    reader.subscribe(TOPIC, 1)
    reader.loop_forever()
    writer = _client(port, "writer")
    for at in range(n):
        sent = writer.publish(TOPIC, b'{"at": %d, "note": "%s"}' % (at, b"x" * 75), 1)
        while (at % 20 == 0 or at == n - 1) and not sent.is_published():
            assert writer.loop() == 0
    writer.disconnect()


def _submit(port, n, **options):
    from granules import Task, dataset

    class Total(Task):
        count = total = 0

        def run(self, ctx):
            readings = ctx.read("in")
            self.count += len(readings)
            self.total += sum(reading["at"] for reading in readings)
            if readings and self.count == n:
                ctx.report(self.total)

    source = dataset("mqtt", TOPIC, host=HOST, port=port, client_id=READER, **options)
    return warm.runtime().submit(Total(), datasets={"in": source})


def granules(n, protocol):
    warm.runtime()
    with _broker() as port:
        _fill(port, n)
        start = perf_counter()
        job = _submit(port, n, protocol=protocol)
        total = next(iter(job))
        taken = perf_counter() - start
        job.stop()
        job.result()
        return taken / n, total


def bare(n, protocol):
    from msgspec.json import decode

    count = total = 0

    def take(client, _, message):
        nonlocal count, total
        count, total = count + 1, total + decode(message.payload)["at"]
        if count == n:
            client.disconnect()

    with _broker() as port:
        _fill(port, n)
        start = perf_counter()
        client = _client(port, READER, protocol)
        client.on_message = take
        client.loop_forever()
        return (perf_counter() - start) / n, total


def idle(seconds):
    """Of the host, the nodes and the broker together."""
    with _broker() as port:
        job = _submit(port, 1)
        return idle_cores(job, seconds), None


if __name__ == "__main__":
    main(globals())
