"""Assertions for the conformance suites. Each has a message, as pytest rewrites only tests."""

import gc
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Generic, NoReturn, TypeVar

from granules.plugin import system

T = TypeVar("T")


def require(holds: object, complaint: str) -> None:
    __tracebackhide__ = True
    if not holds:
        raise AssertionError(complaint)


def skip(reason: str) -> NoReturn:
    import pytest

    pytest.skip(reason)


def held() -> set[str]:
    """The threads and descriptors of this process."""
    gc.collect()
    return {f"thread {one.name}" for one in threading.enumerate()} | system.open_descriptors()


def require_freed(before: set[str], patience: float) -> None:
    __tracebackhide__ = True
    deadline = monotonic() + patience
    while left := held() - before:
        require(monotonic() < deadline, f"close left these behind: {sorted(left)}")
        sleep(0.01)


class Background(Generic[T]):
    """A call on a thread of its own, so that one which never returns fails its test."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self.thread.start()

    def result(self, patience: float, complaint: str) -> T:
        __tracebackhide__ = True
        self.thread.join(patience)
        require(not self.thread.is_alive(), f"{complaint} (waited {patience:g} s)")
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._value = call()
        except BaseException as error:
            self._error = error
