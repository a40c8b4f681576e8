"""The life of a node, from its order to its exit."""

import pickle
import resource
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from granules.node.node import Node
from granules.wire.frames import HOST
from granules.wire.plan import Settings


def serve(order: bytes, options: Mapping[str, Any]) -> None:
    settings: Settings = pickle.loads(order)
    if not settings.in_host:
        _prepare_process()
    transport = settings.transport(settings.rank, **options)
    node = Node(settings, transport)
    with node.lock:
        try:
            if not settings.remote:
                transport.connect(HOST, settings.host)
                node.control.say_hello()
            node.pool.stand_by()
        finally:
            node.pool.close()
            node.silence()
            transport.close()
        idle = [worker.thread for worker in node.pool.workers if worker.item is None]
    if node.streams.outside is not None:
        node.streams.outside.close()
    for thread in idle:
        if thread is not None:
            thread.join()


def _prepare_process() -> None:
    with suppress(ValueError, OSError):  # a link takes a few descriptors
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
