"""Waiting in an event loop for what the pump does in its own thread."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any


async def until(
    condition: Callable[[], object],
    lock: AbstractContextManager[Any],
    listeners: set[Callable[[], None]],
) -> None:
    """Returns once `condition` holds. The pump calls the `listeners` when it may have come to."""
    import asyncio

    loop, news = asyncio.get_running_loop(), asyncio.Event()

    def tell() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(news.set)

    try:
        while True:
            with lock:
                if condition():
                    return
                news.clear()
                listeners.add(tell)
            await news.wait()
    finally:
        listeners.discard(tell)
