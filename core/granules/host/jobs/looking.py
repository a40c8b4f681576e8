"""Asking a job's nodes what they are doing, with no long wait for one that cannot answer.

A node answers between two lines of Python, so it is silent while C code holds the GIL. Its launcher
may still get its threads' stacks. They name no instance, so that is told from the tasks' code.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Final

from granules.host.cluster.members import Cluster, Peer
from granules.model.errors import GranulesError
from granules.wire.codec import by_value, encode
from granules.wire.protocol.failure import Failure
from granules.wire.protocol.frames import ASK
from granules.wire.protocol.plan import JobPlan
from granules.wire.protocol.stacks import Place, Running, overdue, trimmed

SILENCE: Final = 1.5
"""Seconds without any frame after which a node's answer is no longer waited for."""

IN_C: Final = "work"  # as nothing says which round it is
_FRAME: Final = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def inquire(
    cluster: Cluster, ranks: Sequence[int], order: object, patience: float = SILENCE
) -> tuple[dict[int, Any], list[Peer]]:
    """The answers by rank, and the silent nodes. It is called without the lock."""
    cluster.check_may_wait()
    encoded, asked = encode(order, by_value)[0], dict[Peer, Future[Any] | None]()

    def put(rank: int) -> None:
        if (peer := cluster.peers.get(rank)) and peer.silence() > patience:
            asked[peer] = None  # questions must not pile up
        elif peer:
            ticket, asked[peer] = cluster.question(rank)
            peer.silent_since = min(peer.silent_since, monotonic())
            cluster.send(rank, (ASK, ticket, encoded))

    with suppress(GranulesError):  # the runtime has closed
        for rank in ranks:
            cluster.do(partial(put, rank))
    answers, silent = {}, []
    for peer, future in asked.items():
        while future and not future.done() and peer.silence() <= patience:
            with suppress(TimeoutError):
                future.exception(0.05)
        if future is None or not future.done():
            silent.append(peer)
        elif future.exception() is None and future.result() is not None:
            answers[peer.rank] = future.result()
    return answers, silent


def silent_rounds(peer: Peer, plan: JobPlan, code: Mapping[str, set[Place]]) -> list[Running]:
    """`code` has each stage's entry points. The age is the node's silence, so it may be more."""
    here = {
        number: [index for index, rank in enumerate(stage.ranks) if rank == peer.rank]
        for number, stage in enumerate(plan.stages)
        if peer.rank in stage.ranks
    }
    rows, age = list[Running](), peer.silence()
    for places in _threads(peer.handle.stacks() or ""):
        stack = trimmed(places)
        stages = [n for n in here if _enters(stack[0], code.get(plan.stages[n].name, set()))]
        if len(stages) == 1:
            index = here[stages[0]][0] if len(here[stages[0]]) == 1 else None
            rows.append((stages[0], index, peer.number, IN_C, age, None, stack))
        elif stages or any("granules" not in place[0] for place in stack[0]):
            rows.append((None, None, peer.number, IN_C, age, None, stack))
    named = [row for row in rows if row[0] is not None]
    return named or rows or [(None, None, peer.number, IN_C, age, None, ([], None))]


def overdue_round(peer: Peer, plan: JobPlan, code: Mapping[str, set[Place]]) -> Failure | None:
    """A silent node cannot end a round that outlasts its timeout, so the host does."""
    for row in silent_rounds(peer, plan, code):
        number, _, _, _, age, _, _ = row
        timeout = None if number is None else plan.stages[number].timeout
        if timeout is not None and age > timeout:
            return overdue(row, [stage.name for stage in plan.stages], None, timeout)
    return None


def entry_points(task: object) -> set[Place]:
    """The functions by which the engine enters a task."""
    names = "run", "setup", "teardown", "__wrapped__", "func", "__call__"
    bodies = task, *(getattr(task, name, None) for name in names)
    codes = filter(None, (getattr(body, "__code__", None) for body in bodies))
    return {(code.co_filename, code.co_firstlineno, code.co_name) for code in codes}


def _enters(places: Sequence[Place], entries: set[Place]) -> bool:
    return any(
        (file, name) == (place[0], place[2]) and first <= place[1]
        for place in places
        for file, first, name in entries
    )


def _threads(dump: str) -> Iterator[list[Place]]:
    """Each stack in the text of `faulthandler`, outermost first. That escapes all but ASCII."""
    for thread in dump.split("\n\n"):
        places = [(_text(f), int(line), _text(name)) for f, line, name in _FRAME.findall(thread)]
        if any(name == "_bootstrap" for _, _, name in places) or len(places) >= 100:
            yield places[::-1]


def _text(escaped: str) -> str:
    return re.sub(r"\\(x\w\w|u\w{4}|U\w{8})", lambda found: chr(int(found[1][1:], 16)), escaped)
