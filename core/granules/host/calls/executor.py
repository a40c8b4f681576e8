"""A `concurrent.futures.Executor` on the nodes.

Calls wait in the host, so that a free node takes the next. A round trip costs far more than a quick
call, so a node whose calls have been quick is sent several ahead. Those are still pending: they are
called back if one is to be cancelled, or if one turns out slow and another node falls idle.
The batches of a `map` wait in the same queue, and are called back in the same way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Final, NamedTuple, ParamSpec, TypeVar

from granules.host.calls.blocks import Blocks, Lease, dumps
from granules.host.calls.lanes import Call, Lane
from granules.host.calls.maps import Batch, Map
from granules.host.cluster.answers import original, settle
from granules.host.cluster.members import Cluster
from granules.host.cluster.modules import Modules
from granules.host.cluster.shared import Shares
from granules.model.errors import GranulesError
from granules.wire.bundle import BATCH_SECONDS, Packer
from granules.wire.protocol.frames import RECALL, RUN

P = ParamSpec("P")
T = TypeVar("T")

QUICK: Final = 0.002
QUICK_BATCH: Final = 4 * BATCH_SECONDS
MOST_AHEAD: Final = 64
PATIENCE: Final = 1.0
"""Seconds that a cancel waits to hear whether a call has started. Then it counts as running."""


class Parts(NamedTuple):
    """What a runtime's executors have in common."""

    cluster: Cluster
    shares: Shares
    modules: Modules
    blocks: Blocks
    busy: dict[NodeExecutor, int]  # with its calls and batches that are not settled
    batches: dict[int, tuple[NodeExecutor, Batch]]  # those that are out, by ticket


class NodeExecutor(Executor):
    def __init__(
        self,
        parts: Parts,
        initializer: Callable[..., object] | None,
        initargs: Sequence[Any],
    ) -> None:
        self._parts, self._cluster, self._busy = parts, parts.cluster, parts.busy
        self._queue: deque[Call | Batch] = deque()
        self._lanes: dict[int, Lane] = {}
        self._shut = self._cancelling = self._recalling = False
        self._recalls = 0  # that a cancel waits for
        self._modules: dict[int, str] | None = None if initializer is None else {}
        self._setup: Lease | None = None
        if initializer is not None:
            packer = self._initial = self._packer()
            packed = packer.pack((initializer, initargs))
            self._setup = parts.blocks.keep_apart((packer.definitions, packed))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        cluster = self._cluster
        cluster.check()
        self._check_open()
        call = Call(cluster, self._call_back)
        packer = self._packer()
        packer.stateless = False  # a lone call has no use for knowing
        try:
            packed = packer.pack((fn, [args, kwargs] if kwargs else args))
        except GranulesError as error:
            call.set_exception(error)
            return call
        call.load = *dumps((self._setup, packer.definitions, packed)), packer
        self._enqueue(call)
        return call

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        **options: Any,
    ) -> Iterator[T]:
        """Without a `chunksize`, calls travel in batches that take a few milliseconds."""
        if chunksize is not None and chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if options:  # Python 3.14's `buffersize`, which draws an argument for each result
            return super().map(fn, *iterables, timeout=timeout, **options)
        deadline = inf if timeout is None else monotonic() + timeout
        self._cluster.check()
        self._check_open()
        calls = Map(self._packer(), self._setup, chunksize)
        cancel = partial(self._cancel_map, calls)
        try:
            calls.feed(fn, iterables, self._enqueue)
        except BaseException:  # nobody will have the results, so nobody else could cancel them
            cancel()
            raise
        return calls.read(self._cluster, deadline, cancel)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        cluster = self._cluster
        cluster.check()
        with cluster.lock:
            self._shut, self._setup = True, None
        if cancel_futures:
            cluster.shield.run(self._cancel_all)
        if wait:
            cluster.check_may_wait()
            with cluster.lock:
                cluster.lock.wait_for(lambda: self not in self._busy)
            cluster.join_callbacks()

    def unanswered(self) -> int:
        out = (call for lane in self._lanes.values() for call in lane.out.values())
        return sum(
            not one.unwanted
            if isinstance(one, Call)
            else (len(one.rows) - one.answered) * (not one.map.unwanted)
            for one in (*self._queue, *out)
        )

    def take_back(self, batch: Batch, count: int) -> None:
        """A node has given back the last calls of a batch, as one before them is slow."""
        batch.map.size = 1
        self._busy[self] += 1
        self._queue.appendleft(batch.split_off(count))
        self._dispatch()

    def _packer(self) -> Packer:
        parts = self._parts
        parts.modules.keep_up()
        return Packer(parts.shares.regions, parts.blocks.keep, self._modules)

    def _enqueue(self, work: Call | Batch) -> None:
        with self._cluster.lock:
            self._check_open()
            if isinstance(work, Batch) and work.queued:
                return
            if not self._queue:  # else it waits behind those, for the room that an answer makes
                self._cluster.soon(self._dispatch)
            self._busy[self] = self._busy.get(self, 0) + 1  # no interrupt comes between these
            work.queued = True
            self._queue.append(work)

    def _cancel_map(self, calls: Map) -> None:
        """A finalizer may call it."""

        def recall() -> None:
            with self._cluster.lock:
                calls.results.clear()
                self._recall_batches()
                self._dispatch()

        calls.unwanted = True
        self._cluster.later(recall)

    def _recall_batches(self) -> None:
        """Asks for those that are ahead and no longer wanted."""
        for rank, lane in self._lanes.items():
            ahead = ((n, one) for n, one in lane.ahead.items() if isinstance(one, Batch))
            if tickets := [n for n, one in ahead if one.map.unwanted or self._cancelling]:
                self._cluster.send(rank, (RECALL, tickets, None))

    def _check_open(self) -> None:
        if self._shut or self._cluster.closed:
            raise RuntimeError("cannot submit to an executor that has been shut down")

    def _cancel_all(self) -> None:
        def begin() -> list[Call]:
            self._cancelling = True
            ahead = [call for lane in self._lanes.values() for call in lane.ahead.values()]
            self._recall_batches()
            return [call for call in (*ahead, *self._queue) if isinstance(call, Call)]

        for call in self._cluster.do(begin):
            call.cancel()
        self._cluster.do(self._dispatch)

    def _call_back(self, call: Call) -> None:
        """Brings a call that is ahead back to the host, or finds that it has started."""
        cluster = self._cluster

        def recall() -> None:
            if (lane := call.lane) is None or call.claimed:
                return
            asked, heard = dict(lane.ahead), list[object]()

            def answered(*_: object) -> None:
                heard.append(True)
                for ticket in asked.keys() & lane.ahead.keys():
                    lane.started(ticket)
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
            head = queue[0]
            if self._is_unwanted(head):
                self._refuse(queue.popleft(), None)
            elif cluster.closed or all(isinstance(node, GranulesError) for node in cluster.nodes):
                error = GranulesError("the Runtime was closed, or has no node left")
                self._refuse(queue.popleft(), error)
            elif self._recalls or (lane := self._freest()) is None:
                cluster.waiters.add(self._dispatch)  # a node may be replaced
                return
            elif isinstance(head, Batch):
                self._send_batch(lane, head)
            elif head.send(lane):
                queue.popleft()
                self._send(lane, next(cluster.tickets), head, *head.load[:2])
        cluster.waiters.discard(self._dispatch)

    def _is_unwanted(self, work: Call | Batch) -> bool:
        if isinstance(work, Batch):
            return work.map.unwanted or self._cancelling
        return work.unwanted or (self._cancelling and not work.claimed)

    def _refuse(self, work: Call | Batch, error: GranulesError | None) -> None:
        """Ends what will not be sent. With no error, it is cancelled."""
        if isinstance(work, Batch):
            work.queued = False
            work.split(len(work.rows)).give([], error or CancelledError())
            self._count_off()
        elif error is None:
            self._cluster.later(partial(self._drop, work))
        else:
            self._cluster.later(partial(self._settle, work, None, error))

    def _send_batch(self, lane: Lane, head: Batch) -> None:
        """Sends the first calls of the batch at the head of the queue."""
        batch = head.split(head.map.next_size())
        head.queued = False  # first, as `Map.feed` adds rows without the lock
        if head.rows:
            head.queued = True
            self._busy[self] += 1
        else:
            self._queue.popleft()
        if not batch.rows:  # they were taken before `Map.feed` could queue them
            self._count_off()
            return
        ticket = next(self._cluster.tickets)
        self._parts.batches[ticket] = self, batch
        self._send(lane, ticket, batch, *batch.map.dumps(batch))

    def _send(
        self, lane: Lane, ticket: int, work: Call | Batch, data: bytes, blocks: list[Lease]
    ) -> None:
        cluster = self._cluster
        if not lane.out:
            lane.moved = monotonic()
        cluster.expect(lane.rank, partial(self._answered, lane, ticket), ticket)
        lane.out[ticket] = lane.ahead[ticket] = work
        if len(lane.out) <= lane.slots:
            lane.started(ticket)
        self._parts.blocks.send(lane.rank, blocks)
        size = len(work.rows) if isinstance(work, Batch) else None
        cluster.send(lane.rank, (RUN, ticket, data, size))

    def _freest(self) -> Lane | None:
        best, least = None, MOST_AHEAD + 2.0
        for rank, peer in self._cluster.peers.items():
            if peer.address and not peer.dying:
                if (lane := self._lanes.get(rank)) is None:
                    lane = self._lanes[rank] = Lane(rank, peer.settings.threads)
                if len(lane.out) < lane.depth and (load := len(lane.out) / lane.slots) < least:
                    best, least = lane, load
        return best

    def _answered(self, lane: Lane, ticket: int, result: Any, error: Any) -> None:
        call, now = lane.out.pop(ticket), monotonic()
        lane.ahead.pop(ticket, None)
        self._parts.batches.pop(ticket, None)
        if result is NotImplemented:  # called back
            if isinstance(call, Call):
                call.lane = None
            self._queue.appendleft(call)
            lane.depth = lane.slots
        else:
            if isinstance(call, Batch):
                self._end_batch(call, error)
                quick = error is None and result < QUICK_BATCH
                lane.depth = 2 * lane.slots if quick else lane.slots
            else:
                call.claim()
                self._cluster.later(partial(self._settle, call, result, error))
                quick = now - lane.moved < QUICK
                lane.depth = min(lane.depth + 1, MOST_AHEAD + lane.slots) if quick else lane.slots
            lane.moved = now
            if lane.ahead and len(lane.out) - len(lane.ahead) < lane.slots:
                lane.started(next(iter(lane.ahead)))
        self._dispatch()
        if len(lane.out) < lane.slots and not self._recalling and not self._cluster.closed:
            self._recalling = True
            self._cluster.at(now + QUICK, self._recall)

    def _end_batch(self, batch: Batch, error: GranulesError | None) -> None:
        """The calls after one that raised wait their turn again."""
        if error is not None:
            batch.give([], error)
        elif left := len(batch.rows) - batch.answered:
            self._queue.appendleft(batch.split_off(left))
            return
        self._count_off()

    def _recall(self) -> None:
        self._recalling = False
        if all(len(lane.out) >= lane.slots for lane in self._lanes.values()):
            return
        for rank, lane in self._lanes.items():
            if lane.ahead:
                self._cluster.send(rank, (RECALL, list(lane.ahead), None))

    def _drop(self, call: Call) -> None:
        call.cancel_here()
        self._settle(call, None, GranulesError("the call was cancelled"))

    def _settle(self, call: Call, result: Any, error: Any) -> None:
        if call.claim():
            settle(call, result, error, original)
        call.load = None
        with self._cluster.lock:
            self._count_off()

    def _count_off(self) -> None:
        self._busy[self] -= 1
        if not self._busy[self]:
            del self._busy[self]
            self._cluster.lock.notify_all()
