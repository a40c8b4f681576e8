"""Streams on NATS. They need nats-py and the program nats-server."""

import shutil
from importlib.util import find_spec

from benchmarks.harness.workload import Contender, Workload

PROGRAM = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")


def workloads(quick):
    if not (PROGRAM and find_spec("nats")):
        return []
    return [
        Workload(
            "nats",
            "Consuming a JetStream stream, per 100 B message",
            {"n": 50_000 if quick else 200_000},
            [
                Contender("Granules", "nats", "into_task"),
                Contender("nats-py pull consumer", "nats", "bare_pull", most=1 / 0.7),
            ],
        ),
        Workload(
            "nats-idle",
            "An idle node with 16 instances subscribed on NATS",
            {"instances": 16, "seconds": 6 if quick else 12},
            [Contender("Granules", "nats", "idle")],
            unit="cores",
            most=0.02,
            repeats=1,
        ),
    ]
