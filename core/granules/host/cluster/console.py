"""The nodes' prints, log records and events, passed on inside the host."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from granules.host.cluster.members import Cluster
from granules.wire.protocol.frames import CONSOLE, CREDIT, PRINTED, RECORD


def levels() -> dict[str, int]:
    """The host's log levels, so that a node makes just the records that would be handled."""
    loggers = list(logging.root.manager.loggerDict.items())
    found = {n: log.level for n, log in loggers if isinstance(log, logging.Logger) and log.level}
    return {**found, "root": logging.root.level}


def hear(cluster: Cluster, rank: int, entries: Sequence[tuple[Any, ...]], size: int) -> None:
    """The pump calls this in turn with other frames, so a job's prints come before its end."""
    peer = cluster.peers[rank]
    peer.heard += size
    if peer.heard - peer.thanked > 1 << 18:
        peer.thanked = peer.heard
        cluster.send(rank, (CREDIT, CONSOLE, peer.heard))
    cluster.lock.release()  # streams and handlers are the application's, and may be slow
    try:
        for kind, *rest in entries:
            with suppress(Exception):  # a closed stdout or a broken handler is not the job's fault
                if kind == PRINTED:
                    stream = sys.stdout if rest[0] == 1 else sys.stderr
                    stream.write(rest[1].decode(errors="replace"))
                elif kind == RECORD:
                    logger = logging.getLogger(rest[0]["name"])
                    if logger.isEnabledFor(rest[0]["levelno"]):
                        logger.handle(logging.makeLogRecord(rest[0]))
    finally:
        cluster.lock.acquire()
