"""A `concurrent.futures.Executor` on the nodes.

Calls wait in the host, so that a free node takes the next. A round trip costs far more than a quick
call, so a node whose calls have been quick is sent several ahead. Those are still pending: they are
called back if one is to be cancelled, or if one turns out slow and another node falls idle.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from time import monotonic
from typing import Any, Final, ParamSpec, TypeVar

from granules.host.cluster.answers import Answer, settle
from granules.host.cluster.members import Cluster
from granules.model.errors import GranulesError, TaskError
from granules.wire.codec import Encoded, copy
from granules.wire.frames import RECALL, RUN

P = ParamSpec("P")
T = TypeVar("T")

QUICK: Final = 0.002
MOST_AHEAD: Final = 64
PATIENCE: Final = 1.0
"""Seconds that a cancel waits to hear whether a call has started. Then it counts as running."""


class _Call(Answer[Any]):
    def __init__(self, cluster: Cluster, call_back: Callable[[_Call], None]) -> None:
        super().__init__(cluster)
        self.call_back = call_back
        self.load: Any = None  # encoded, its buffers, and the shared arrays that it needs
        self.lane: _Lane | None = None  # while it is out
        self.claimed = self.unwanted = False

    def cancel(self) -> bool:
        while not self.claimed and not self.done():
            self.call_back(self)
            self.cancel_here()
        return self.cancelled()

    def cancel_here(self) -> None:
        with self.lock:
            if self.lane is not None:
                return
            self.unwanted = not self.claimed  # so it is not sent, though its state is yet to change
        super().cancel()

    def send(self, lane: _Lane) -> bool:
        """Says whether it is still wanted."""
        with self.lock:
            if not self.unwanted:
                self.lane = lane
            return not self.unwanted

    def claim(self) -> bool:
        """Makes it too late to cancel, unless it has been."""
        if self.claimed:
            return not self.cancelled()
        with self.lock:
            self.claimed = True
            return self.set_running_or_notify_cancel()


class _Lane:
    """What is out on one node. The first calls have its `slots`, and the others are ahead."""

    def __init__(self, rank: int, slots: int) -> None:
        self.rank = rank
        self.slots = self.depth = slots
        self.out: dict[int, _Call] = {}
        self.ahead: dict[int, _Call] = {}
        self.moved = monotonic()


class Executors:
    """Makes a runtime's executors, and knows those that have calls to finish."""

    def __init__(self, cluster: Cluster, capture: Callable[[Any], tuple[Encoded, object]]) -> None:
        self.cluster, self.capture = cluster, capture
        self.busy: dict[NodeExecutor, int] = {}  # with its futures that are not settled

    def make(self) -> Executor:
        return NodeExecutor(self)

    def wait(self) -> None:
        """Returns when no call is left, nor a callback that could submit one."""
        while True:
            with self.cluster.lock:
                self.cluster.lock.wait_for(lambda: not self.busy)
            self.cluster.join_callbacks()
            if not self.busy:
                return

    def warn_of_unfinished(self) -> None:
        with self.cluster.lock:
            count = sum(executor.unanswered() for executor in self.busy)
        if count:
            message = "the Runtime was closed before %d of its executors' calls had finished"
            logging.getLogger("granules").warning(message, count)


class NodeExecutor(Executor):
    def __init__(self, executors: Executors) -> None:
        self._cluster, self._capture = executors.cluster, executors.capture
        self._busy = executors.busy
        self._queue: deque[_Call] = deque()
        self._lanes: dict[int, _Lane] = {}
        self._shut = self._cancelling = self._recalling = False
        self._recalls = 0  # that a cancel waits for

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        cluster = self._cluster
        cluster.check()
        self._check_open()
        call = _Call(cluster, self._call_back)
        try:
            (encoded, _, buffers), used = self._capture((fn, [args, kwargs] if kwargs else args))
        except GranulesError as error:
            call.set_exception(error)
            return call
        call.load = encoded, [copy(buffer) for buffer in buffers], used  # as it is now
        with cluster.lock:
            self._check_open()
            if not self._queue:  # else it waits behind those, for the room that an answer makes
                cluster.soon(self._dispatch)
            self._busy[self] = self._busy.get(self, 0) + 1  # no interrupt comes between these two
            self._queue.append(call)
        return call

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        cluster = self._cluster
        cluster.check()
        with cluster.lock:
            self._shut = True
        if cancel_futures:
            cluster.shield.run(self._cancel_all)
        if wait:
            cluster.check_may_wait()
            with cluster.lock:
                cluster.lock.wait_for(lambda: self not in self._busy)
            cluster.join_callbacks()

    def unanswered(self) -> int:
        waiting = sum(not call.unwanted for call in self._queue)
        return waiting + sum(len(lane.out) for lane in self._lanes.values())

    def _check_open(self) -> None:
        if self._shut or self._cluster.closed:
            raise RuntimeError("cannot submit to an executor that has been shut down")

    def _cancel_all(self) -> None:
        def begin() -> list[_Call]:
            self._cancelling = True
            ahead = [call for lane in self._lanes.values() for call in lane.ahead.values()]
            return [*ahead, *self._queue]

        for call in self._cluster.do(begin):
            call.cancel()
        self._cluster.do(self._dispatch)

    def _call_back(self, call: _Call) -> None:
        """Brings a call that is ahead back to the host, or finds that it has started."""
        cluster = self._cluster

        def recall() -> None:
            if (lane := call.lane) is None or call.claimed:
                return
            asked, heard = dict(lane.ahead), list[object]()

            def answered(*_: object) -> None:
                heard.append(True)
                for ticket in asked.keys() & lane.ahead.keys():
                    lane.ahead.pop(ticket).claim()
                cluster.lock.notify_all()

            # Its neighbours come too, as they are most often cancelled next.
            cluster.expect(lane.rank, answered, receipt := next(cluster.tickets))
            cluster.send(lane.rank, (RECALL, list(asked), receipt))
            self._recalls += 1
            if not cluster.is_current():
                cluster.lock.wait_for(lambda: heard, PATIENCE)
            cluster.answer(receipt, None, None)
            self._recalls -= 1
            call.unwanted = not call.claimed
            self._dispatch()

        if call.lane is not None or cluster.acts:
            cluster.do(recall)

    def _dispatch(self) -> None:
        cluster, queue = self._cluster, self._queue
        while queue:
            if queue[0].unwanted or (self._cancelling and not queue[0].claimed):
                cluster.later(partial(self._drop, queue.popleft()))
            elif cluster.closed or all(isinstance(node, GranulesError) for node in cluster.nodes):
                error = GranulesError("the Runtime was closed, or has no node left")
                cluster.later(partial(self._settle, queue.popleft(), None, error))
            elif self._recalls or (lane := self._freest()) is None:
                cluster.waiters.add(self._dispatch)  # a node may be replaced
                return
            elif queue[0].send(lane):
                self._send(lane, queue.popleft())
        cluster.waiters.discard(self._dispatch)

    def _send(self, lane: _Lane, call: _Call) -> None:
        cluster = self._cluster
        if not lane.out:
            lane.moved = monotonic()
        ticket = next(cluster.tickets)
        cluster.expect(lane.rank, partial(self._answered, lane, ticket), ticket)
        if len(lane.out) < lane.slots:
            call.claim()
        else:
            lane.ahead[ticket] = call
        lane.out[ticket] = call
        cluster.send(lane.rank, (RUN, ticket, call.load[0]), call.load[1])

    def _freest(self) -> _Lane | None:
        best, least = None, MOST_AHEAD + 2.0
        for rank, peer in self._cluster.peers.items():
            if peer.address and not peer.dying:
                if (lane := self._lanes.get(rank)) is None:
                    lane = self._lanes[rank] = _Lane(rank, peer.settings.threads)
                if len(lane.out) < lane.depth and (load := len(lane.out) / lane.slots) < least:
                    best, least = lane, load
        return best

    def _answered(self, lane: _Lane, ticket: int, result: Any, error: Any) -> None:
        call, now = lane.out.pop(ticket), monotonic()
        lane.ahead.pop(ticket, None)
        if result is NotImplemented:  # called back
            call.lane = None
            self._queue.appendleft(call)
            lane.depth = lane.slots
        else:
            call.claim()
            self._cluster.later(partial(self._settle, call, result, error))
            quick = now - lane.moved < QUICK
            lane.depth = min(lane.depth + 1, MOST_AHEAD + lane.slots) if quick else lane.slots
            lane.moved = now
            if lane.ahead and len(lane.out) - len(lane.ahead) < lane.slots:
                lane.ahead.pop(next(iter(lane.ahead))).claim()
        self._dispatch()
        if len(lane.out) < lane.slots and not self._recalling and not self._cluster.closed:
            self._recalling = True
            self._cluster.at(now + QUICK, self._recall)

    def _recall(self) -> None:
        self._recalling = False
        if all(len(lane.out) >= lane.slots for lane in self._lanes.values()):
            return
        for rank, lane in self._lanes.items():
            if lane.ahead:
                self._cluster.send(rank, (RECALL, list(lane.ahead), None))

    def _drop(self, call: _Call) -> None:
        call.cancel_here()
        self._settle(call, None, GranulesError("the call was cancelled"))

    def _settle(self, call: _Call, result: Any, error: Any) -> None:
        if call.claim():
            settle(call, result, error, _original)
        call.load = None
        with self._cluster.lock:
            self._busy[self] -= 1
            if not self._busy[self]:
                del self._busy[self]
                self._cluster.lock.notify_all()


def _original(error: TaskError) -> BaseException:
    """The function's own exception, as other executors give it, with the node's traceback."""
    if (cause := error.__cause__) is None:
        return error
    for note in error.__notes__:
        cause.add_note(note)
    return cause
