"""`Map`: its arguments and its life cycle."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import Any, Final

from granules import Context, GraphError, Task
from granules.operators.map.calls import Calls
from granules.operators.map.flow import Flow
from granules.operators.map.letters import DeadLetters
from granules.operators.map.retry import Retry, span, whole
from granules.operators.map.threads import Threads
from granules.operators.outputs import check_outputs
from granules.operators.records import Field, check_field

BUFFER: Final = 4096  # records, or if that is more,
BUFFER_PER_CALL: Final = 16


class Map(Task):
    """A task that calls a function on each record, and gives the results in the records' order.

    Args:
        fn: A plain or `async` function. It gets a copy of the record, and returns the result. A
            table counts as its rows.
        retry: A `Retry`, or just its `times`. By default a call is made once.
        dead_letter: The name of an edge from the stage, or of an output dataset of it, for records
            that still fail. Without it, their error is raised.
        timeout: The time after which one call fails with `TimeoutError`.
        concurrency: The calls that each instance has in flight: tasks on one event loop, or threads
            for a plain function. To use more cores, add instances.
        key: A column or a function of the record, which gives the result's key. By default it is
            the message's.
        buffer: The most records that an instance holds, with their results. The default is 4,096,
            or 16 for each call in flight if that is more. Lower it for large records.
    """

    # Calls may be changing `fn` and the globals during a checkpoint, and are made again after one.
    transient: Sequence[str] = ("_flow", "fn", "<globals>")

    def __init_subclass__(cls) -> None:
        own = [cls.transient] if isinstance(cls.transient, str) else cls.transient
        cls.transient = tuple(dict.fromkeys([*Map.transient, *own]))

    def __init__(
        self,
        fn: Callable[[Any], Any],
        retry: Retry | int | None = None,
        dead_letter: str | None = None,
        timeout: float | timedelta | None = None,
        concurrency: int = 1,
        *,
        key: Field | None = None,
        buffer: int | None = None,
    ) -> None:
        if not callable(fn):
            raise GraphError(f"Map takes a function of the record, not {fn!r}")
        if not isinstance(dead_letter, str | None):
            raise GraphError(
                "dead_letter= is the name of an edge or of one of the stage's datasets, as in "
                "graph.add(Map(fn, dead_letter='failed'), datasets={'failed': dataset(...)})"
            )
        if key is not None:
            check_field("key", key)
        self.fn, self.dead_letter, self.key = fn, dead_letter, key
        self.retry = retry if isinstance(retry, Retry) else Retry(0 if retry is None else retry)
        self.timeout = None if timeout is None else span("timeout=", timeout)
        if self.timeout == 0:
            raise GraphError("timeout= must be above 0: leave it out for calls without a limit")
        self.concurrency = whole("concurrency=", concurrency, 1)
        self.buffer = max(BUFFER, BUFFER_PER_CALL * self.concurrency)
        if buffer is not None:
            self.buffer = whole("buffer=", buffer, self.concurrency)

    def setup(self, ctx: Context) -> None:
        letters = None if self.dead_letter is None else DeadLetters(ctx, self.dead_letter)
        check_outputs(self, Map, ctx, self.dead_letter)
        kind: Callable[..., Calls] = Threads
        if iscoroutinefunction(self.fn) or iscoroutinefunction(type(self.fn).__call__):
            from granules.operators.map.loop import Coroutines  # asyncio is slow to import

            kind = Coroutines
        calls = kind(self.fn, self.concurrency, self.timeout, ctx.wake)
        self._flow = Flow(ctx, calls, self.retry, letters, self.key, self.buffer)

    def restored(self, ctx: Context) -> None:
        self._flow.restore()

    def run(self, ctx: Context) -> None:
        self._flow.run()

    def teardown(self, ctx: Context) -> None:
        self._flow.calls.close()
        if (left := len(self._flow.held)) and not ctx.cancelled:
            log = logging.getLogger("granules")
            log.warning("a Map was told to end, and left %d records without a result", left)
