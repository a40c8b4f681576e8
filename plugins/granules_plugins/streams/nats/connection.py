"""A process's connection to NATS, and the thread whose event loop serves it.

nats-py's own reconnecting is off, as it would send what it had buffered at any later time. Here
each step is tried again as a whole, on whichever of the listed servers answers.
"""

import asyncio
import json
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from time import monotonic
from typing import Any, Final, TypeVar

from nats import errors
from nats.aio.client import Client

from granules import DatasetError
from granules_plugins.streams.nats.errors import NO_STREAM, Refusal, Transient
from granules_plugins.streams.nats.options import Options

T = TypeVar("T")

ANSWER: Final = 2
"""Seconds that a server has to answer, before the step is tried again."""


_NOT_YET: Final = {
    *(10004, 10005, 10008, 10009, 10023, 10040, 10118, 10194, 10202),  # a cluster is regrouping
    10158,  # an earlier try of this message is still being replicated
    10167,  # too many requests
}


TRANSIENT: Final = (Transient, errors.Error, OSError)


class Connection:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.name = f"NATS at {', '.join(options.servers)}"
        self.stream_name = f"the stream {options.stream} on {self.name}"
        self.on_lost: set[Callable[[], None]] = set()
        self._client: Client | None = None
        self._complaint = ""
        self._servers = random.sample(options.servers, len(options.servers))
        self._connecting = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock, self._closed = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._closing = self._loop.create_future()
        self._thread = threading.Thread(target=self._serve, name="granules-nats", daemon=True)
        self._thread.start()

    def soon(self, call: Callable[[], object]) -> bool:
        """Calls it in the loop, unless that has been closed. Any thread may ask."""
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(call)
            return not self._closed

    def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """As `run_coroutine_threadsafe`, but a close is an error that names itself."""
        future: Future[T] = Future()
        closed = DatasetError(
            f"the Runtime has been closed, and with it the connection to {self.name}",
            outage=True,
        )

        def finish(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            error = closed if task.cancelled() else task.exception()
            with suppress(InvalidStateError):  # it was cancelled
                future.set_exception(error) if error else future.set_result(task.result())

        def start() -> None:
            self._tasks.add(task := self._loop.create_task(work()))
            task.add_done_callback(finish)
            future.add_done_callback(lambda _: future.cancelled() and self.soon(task.cancel))

        if not self.soon(start):
            raise closed
        return future

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()

    async def retry(self, doing: str, step: Callable[[], Awaitable[T]]) -> T:
        """Tries a step until it works, or the timeout has passed."""
        pause, cause, timeout = 0.02, "no answer", self.options.timeout
        deadline = monotonic() + timeout
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while monotonic() < deadline:  # nats-py swallows a cancel here and there
                    try:
                        return await step()
                    except TRANSIENT as error:
                        cause = self._complaint or _cause(error)
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise asyncio.CancelledError
                    await asyncio.sleep(pause := min(2 * pause, 0.5))
        raise DatasetError(f"{doing} failed for {timeout:g} s on {self.name}: {cause}", outage=True)

    async def client(self) -> Client:
        """The connection. If there is none, each server is tried once."""
        async with self._connecting:
            if self._client is None or not self._client.is_connected:
                await _hang_up(self._client)
                self._client = await self._connect()
            return self._client

    async def request(self, subject: str, data: bytes, headers: Any = None) -> dict[str, Any]:
        reply = await (await self.client()).request(subject, data, ANSWER, headers=headers)
        self._complaint = ""
        try:
            answer = dict(json.loads(reply.data))
        except (TypeError, ValueError):
            raise Transient(f"something other than JetStream answers on {subject}") from None
        if (error := answer.get("error")) is None:
            return answer
        if error.get("err_code") in _NOT_YET:
            raise Transient(error["description"])
        refusal = Refusal(f"{self.name} refused {subject}: {error.get('description')}", outage=True)
        refusal.code = error.get("err_code", 0)
        raise refusal

    async def api(self, verb: str, **body: Any) -> dict[str, Any]:
        """A request about the stream."""
        subject = f"$JS.API.{verb}.{self.options.stream}"
        return await self.request(subject, json.dumps(body).encode() if body else b"")

    async def info(self, **body: Any) -> dict[str, Any]:
        try:
            info = await self.api("STREAM.INFO", **body)
        except Refusal as refusal:
            if refusal.code == NO_STREAM:  # as a server that is starting may say too
                raise Transient(f"there is no stream {self.options.stream}") from None
            raise
        if "cluster" in info and not info["cluster"].get("leader"):
            raise Transient("the stream has no leader")  # so this is one replica's view
        return info

    async def _connect(self) -> Client:
        credentials, causes, refused = self.options.credentials(), [], False
        for _ in self._servers:
            self._servers.append(server := self._servers.pop(0))
            client, self._complaint = Client(), ""
            try:
                await client.connect(
                    server,
                    name="granules",
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=ANSWER,
                    ping_interval=3,
                    error_cb=self._on_error,
                    closed_cb=self._on_closed,
                    **credentials,
                )
                if client.is_connected:
                    return client
                raise Transient("it hung up")
            except BaseException as error:
                causes.append(self._complaint or _cause(error))
                refused |= "authorization violation" in causes[-1].lower()
                await _hang_up(client)
                if not isinstance(error, (*TRANSIENT, ValueError)):
                    raise
        self._complaint = ""
        if refused:
            raise DatasetError(f"{self.name} refused the credentials, or needs some", outage=True)
        raise Transient("; ".join(dict.fromkeys(causes)))

    async def _on_error(self, error: Exception) -> None:
        self._complaint = _cause(error)

    async def _on_closed(self) -> None:
        for listener in self.on_lost:
            listener()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._live())

    async def _live(self) -> None:
        await self._closing
        for task in self._tasks:
            if not task.cancelling():  # or else it is tidying up
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=ANSWER)
        await _hang_up(self._client)


async def _hang_up(client: Client | None) -> None:
    if client is not None:
        with suppress(Exception):
            await asyncio.wait_for(client.close(), ANSWER)


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.NoRespondersError):
        return "JetStream is not on there, or the stream is missing or has no leader"
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return str(error).removeprefix("nats: ") or type(error).__name__
