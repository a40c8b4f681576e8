"""Calls of an `async` function, on an event loop that lasts as long as the instance."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import Context
from time import monotonic
from typing import Any, Final

from granules.operators.map.calls import Calls, end_threads, start_thread

CLOSING: Final = 1.0  # seconds for cancelled calls to end, and for a client to close


class EventLoop:
    """A loop on a thread of its own. It runs inside `client`, if that is a context manager."""

    def __init__(self, client: object) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()  # that end before the client does
        self._client, self._closing = client, asyncio.Event()
        self._started: Future[asyncio.AbstractEventLoop] = Future()
        self._error: BaseException | None = None
        self._thread = start_thread(self._serve)
        self.loop = self._started.result()

    def run(self, call: Awaitable[Any], timeout: float | None) -> Any:
        """Waits for a call, on another thread."""
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(call, timeout), self.loop).result()

    def close(self) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._closing.set)
        end_threads([self._thread], CLOSING)
        if isinstance(self._error, Exception):
            raise self._error

    def _serve(self) -> None:
        try:
            with asyncio.Runner() as runner:
                main = runner.get_loop().create_task(self._main())
                while not main.done():
                    # asyncio lets these out of the loop, if a task that a call has made raises one.
                    with suppress(SystemExit, KeyboardInterrupt):
                        runner.get_loop().run_until_complete(main)
                main.result()
        except BaseException as error:
            self._error = error
            if not self._started.done():
                self._started.set_exception(error)

    async def _main(self) -> None:
        async with AsyncExitStack() as stack:
            if isinstance(self._client, AbstractAsyncContextManager):
                await stack.enter_async_context(self._client)
            self._started.set_result(asyncio.get_running_loop())
            await self._closing.wait()
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)


class Coroutines(Calls):
    """Each call is a task of its own, so that it has its own context variables."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        concurrency: int,
        timeout: float | None,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(fn, concurrency, timeout, wake)
        self._loop = EventLoop(getattr(fn, "__self__", fn))
        self._flying, self._telling = 0, False

    def start(self) -> None:
        self._loop.loop.call_soon_threadsafe(self._fill)

    def linger(self) -> None:
        """An async function is one that waits, so the round does not."""

    def close(self) -> None:
        self.closed = True
        self._loop.close()

    def _fill(self) -> None:
        loop, tasks = self._loop.loop, self._loop.tasks
        while self.todo and self._flying < self.concurrency and not self.closed:
            self._flying += 1
            task = loop.create_task(self._call(*self.todo.popleft()), context=Context())
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def _call(self, number: int, record: Any) -> None:
        limit = None if self.timeout is None else asyncio.timeout(self.timeout)
        try:
            call = self.fn(record)
            self.begun[number] = monotonic(), call
            if limit is None:
                self.results[number] = await call
            else:
                async with limit:
                    self.results[number] = await call
        except BaseException as error:
            failure = error
            if limit is not None and limit.expired():
                failure = self.timed_out()
            elif isinstance(error, asyncio.CancelledError):
                failure = RuntimeError("the call was cancelled")
            if failure is not error:
                failure.__cause__ = error
            self.failures.append((number, failure))
        self.begun.pop(number, None)
        self._flying -= 1
        self._fill()
        if not self._telling:  # after the next calls have begun, and once for all that end now
            self._telling = True
            self._loop.loop.call_soon(self._tell)

    def _tell(self) -> None:
        self._telling = False
        self.tell()
