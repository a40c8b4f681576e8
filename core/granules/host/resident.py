"""`rt.gang`: a gang that stays in memory, and runs one method on all its members at a time."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, Self

from granules.host.cluster.answers import unpack_value
from granules.host.cluster.interrupts import Monitor, await_gate
from granules.host.cluster.shared import Shares
from granules.host.job import Job
from granules.host.jobs.runs import Runs
from granules.model.errors import GranulesError, GraphError, TaskError
from granules.wire.protocol.failure import revive
from granules.wire.protocol.frames import ABORT, GANG, REQUEST


class _Call:
    """It is used with the cluster's lock held. The first error is the cause of any others."""

    def __init__(self, size: int) -> None:
        self.results: list[Any] = [None] * size
        self.left, self.aborted = size, False
        self.error: Any = None
        self.over = threading.Lock()
        self.over.acquire()


class Gang:
    """A gang that stays in memory, and runs one method on all its members at a time.

    `Runtime.gang` returns it. Any thread may call it, and calls take turns. Leaving its `with`
    block closes it.

    Attributes:
        job: The job that the members run in.
    """

    def __init__(self, job: Job, runs: Runs, shares: Shares) -> None:
        self.job = job
        (run,) = [run for run in list(runs.by_id.values()) if run.job_id == job.id]
        self._run, self._cluster, self._shares = run, run.cluster, shares
        self._stage = run.plan.stages[0]
        self._turn = Monitor()
        self._current: _Call | None = None
        self._unfinished = False  # a call has been made, and its caller has not seen its end
        self._epoch = 0
        run.on_disagreement = self._disagreed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self.job.cancel()

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._stage.ranks)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Runs `method(ctx, *args, **kwargs)` on every member, and returns their values in order.

        An exception in any fails this call with `TaskError`. The gang and its state stay.
        """
        self._cluster.check_may_wait()
        if not isinstance(method, str):
            raise GraphError(f"a method is given by its name, not as {method!r}")
        arguments = [args, kwargs] if kwargs else args
        (encoded, _, buffers), used = self._shares.capture(arguments, self._run.bundle.classes)
        call = _Call(self.size)
        with self._turn:
            self._end_interrupted_call()
            with self._cluster.lock:
                self._cluster.check_open()
                self._unfinished = True
                self._cluster.soon(partial(self._start, call, method, encoded, buffers, used))
            await_gate(call.over)
            self._unfinished = False
        if call.error is None:
            return [unpack_value(result) for result in call.results]
        if isinstance(call.error, GranulesError) and self._run.error is not None:
            self.job.result()
        raise call.error if isinstance(call.error, GranulesError) else revive(call.error)

    def close(self) -> None:
        """Waits for the call that runs, and for the members' `teardown`."""
        if self._unfinished and not self._turn.is_mine():
            with self._turn:
                self._end_interrupted_call()
        if not self.job.done():
            self.job.stop()
            self.job.result()

    def _end_interrupted_call(self) -> None:
        if self._unfinished:
            self._cluster.do(partial(self._fail, GranulesError("the call was interrupted")))
            with self._cluster.lock:
                self._cluster.lock.wait_for(lambda: self._current is None)

    def _start(self, call: _Call, method: str, encoded: Any, buffers: Any, used: object) -> None:
        cluster, run = self._cluster, self._run
        if cluster.closed or run.finished or run.stopped or run.error is not None:
            call.error = run.refusal("the gang has ended, so it takes no calls")
            call.over.release()
            return
        self._current, tickets = call, dict[int, list[tuple[int, int]]]()
        for index, rank in enumerate(self._stage.ranks):
            ticket = next(cluster.tickets)
            tickets.setdefault(rank, []).append((index, ticket))
            run.calls[ticket] = used
            cluster.expect(rank, partial(self._answered, call, index, ticket), ticket)
        for rank, own in tickets.items():
            body = self._epoch, own, method, encoded
            cluster.send(rank, (GANG, self._stage.first, REQUEST, body), buffers)

    def _answered(self, call: _Call, index: int, ticket: int, result: Any, error: Any) -> None:
        self._run.calls.pop(ticket, None)
        call.results[index] = result
        call.left -= 1
        if error is not None:
            self._fail(error)
        if not call.left:
            self._current = None
            call.over.release()
            if call.aborted:  # a request for no member opens the epoch, which `teardown` may need
                self._tell(REQUEST, (self._epoch, [], "", None))
                self._cluster.lock.notify_all()

    def _disagreed(self, error: TaskError) -> None:
        if self._current is None and self._run.stopped:  # in `teardown`
            self._run.fail(error)
        else:
            self._fail(error)

    def _fail(self, error: TaskError | Any) -> None:
        """Has the other members leave their collectives. What follows is a new epoch."""
        if (call := self._current) is not None and not call.aborted:
            call.error, call.aborted = error, True
            self._epoch += 1
            self._tell(ABORT, None)

    def _tell(self, kind: int, body: Any) -> None:
        for rank in set(self._stage.ranks):
            self._cluster.send(rank, (GANG, self._stage.first, kind, body))
