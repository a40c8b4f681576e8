"""A `concurrent.futures.Executor` on the nodes.

Calls wait in the host, so that a free node takes the next. A round trip costs far more than a quick
call, so a node whose calls have been quick is sent several ahead. If one of them turns out slow and
another node falls idle, the rest are called back.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from time import monotonic
from typing import Any, Final, ParamSpec, TypeVar

from granules.host.cluster.members import Cluster, settle
from granules.model.errors import GranulesError, TaskError
from granules.wire.codec import Encoded, copy
from granules.wire.frames import RECALL, RUN

P = ParamSpec("P")
T = TypeVar("T")
Call = tuple[Any, list[bytearray], object]  # encoded, its buffers, the shared arrays that it needs

QUICK: Final = 0.002
MOST_AHEAD: Final = 64


class _Lane:
    """What is out on one node."""

    def __init__(self, slots: int) -> None:
        self.slots = self.depth = slots
        self.out: dict[int, tuple[Future[Any], Call]] = {}
        self.moved = monotonic()


class NodeExecutor(Executor):
    def __init__(self, cluster: Cluster, capture: Callable[[Any], tuple[Encoded, object]]) -> None:
        self._cluster, self._capture = cluster, capture
        self._queue: deque[tuple[Future[Any], Call]] = deque()
        self._lanes: dict[int, _Lane] = {}
        self._open = 0  # futures that are not settled
        self._drained = threading.Condition(cluster.lock)
        self._shut = self._recalling = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        cluster = self._cluster
        cluster.check()
        future: Future[T] = Future()
        try:
            (encoded, _, buffers), used = self._capture((fn, [args, kwargs] if kwargs else args))
        except GranulesError as error:
            future.set_exception(error)
            return future
        call = encoded, [copy(buffer) for buffer in buffers], used  # it may wait here, as it is now
        with cluster.lock:
            if self._shut or cluster.closed:
                raise RuntimeError("cannot submit to an executor that has been shut down")
            self._open += 1
            self._queue.append((future, call))
            self._dispatch()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._cluster.lock:
            self._shut = True
            queued = [future for future, _ in self._queue] if cancel_futures else []
        for future in queued:
            future.cancel()
        if wait:
            self._cluster.check_may_wait()
            with self._drained:
                self._drained.wait_for(lambda: not self._open)

    def _dispatch(self) -> None:
        cluster, queue = self._cluster, self._queue
        while queue:
            if cluster.closed or all(isinstance(node, GranulesError) for node in cluster.nodes):
                future, _ = queue.popleft()
                error = GranulesError("the Runtime was closed, or has no node left")
                if future.running() or future.set_running_or_notify_cancel():
                    cluster.later(partial(self._settle, future, None, error))
                else:
                    self._count_out()
                continue
            rank = self._freest()
            if rank is None:
                if sum(bool(peer.address) for peer in cluster.peers.values()) < len(cluster.nodes):
                    cluster.waiters.add(self._dispatch)  # a node is being replaced
                return
            future, call = queue.popleft()
            if not future.running() and not future.set_running_or_notify_cancel():
                self._count_out()
                continue
            lane = self._lanes[rank]
            if not lane.out:
                lane.moved = monotonic()
            ticket = next(cluster.tickets)
            cluster.expect(rank, partial(self._answered, lane, ticket), ticket)
            lane.out[ticket] = future, call
            cluster.send(rank, (RUN, ticket, call[0]), call[1])

    def _freest(self) -> int | None:
        best, least = None, MOST_AHEAD + 1.0
        for rank, peer in self._cluster.peers.items():
            if peer.address:
                if (lane := self._lanes.get(rank)) is None:
                    lane = self._lanes[rank] = _Lane(self._cluster.settings[peer.number].threads)
                if len(lane.out) < lane.depth and (load := len(lane.out) / lane.slots) < least:
                    best, least = rank, load
        return best

    def _answered(self, lane: _Lane, ticket: int, result: Any, error: Any) -> None:
        future, call = lane.out.pop(ticket)
        now = monotonic()
        if result is NotImplemented:  # called back
            self._queue.appendleft((future, call))
            lane.depth = lane.slots
        else:
            self._cluster.later(partial(self._settle, future, result, error))
            quick = now - lane.moved < QUICK
            lane.depth = min(lane.depth + 1, MOST_AHEAD + lane.slots) if quick else lane.slots
            lane.moved = now
        self._dispatch()
        if len(lane.out) < lane.slots and not self._recalling and not self._cluster.closed:
            self._recalling = True
            self._cluster.at(now + QUICK, self._recall)

    def _recall(self) -> None:
        self._recalling = False
        if all(len(lane.out) >= lane.slots for lane in self._lanes.values()):
            return
        for rank, lane in self._lanes.items():
            if len(lane.out) > lane.slots:
                self._cluster.send(rank, (RECALL, list(lane.out)[lane.slots :]))

    def _settle(self, future: Future[Any], result: Any, error: Any) -> None:
        settle(future, result, error, _original)
        with self._cluster.lock:
            self._count_out()

    def _count_out(self) -> None:
        self._open -= 1
        if not self._open:
            self._drained.notify_all()


def _original(error: TaskError) -> BaseException:
    """The function's own exception, as other executors give it, with the node's traceback."""
    if (cause := error.__cause__) is None:
        return error
    for note in error.__notes__:
        cause.add_note(note)
    return cause
