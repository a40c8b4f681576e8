"""A client that is open for as long as it has users."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Shared(Generic[T]):
    def __init__(
        self, open: Callable[[], T], close: Callable[[T], None] = lambda one: None
    ) -> None:
        self._open, self._close, self._lock = open, close, Lock()
        self._held: list[T] = []  # once for each user

    def acquire(self) -> T:
        with self._lock:
            self._held.append(self._held[0] if self._held else self._open())
            return self._held[0]

    def release(self) -> None:
        with self._lock:
            one, was_last = self._held.pop(), not self._held
        if was_last:
            self._close(one)
