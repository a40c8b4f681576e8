"""What the nodes send for the application: decoding it, and the futures that it settles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from granules.host.cluster.interrupts import Monitor
from granules.host.cluster.pump import Pump
from granules.model.errors import GranulesError, TaskError
from granules.wire.codec import copy, decode
from granules.wire.protocol.failure import Failure, revive

T = TypeVar("T")


class Answer(Future[T]):
    """A future that the pump settles. Neither an interrupt nor a callback can hold the pump up."""

    def __init__(self, pump: Pump, own: bool = False) -> None:
        """The callbacks of the runtime's `own` futures run in the pump, in turn with its frames."""
        super().__init__()
        self._pump, self._own = pump, own
        self.lock = Monitor()
        self._condition = self.lock  # type: ignore[assignment]

    def result(self, timeout: float | None = None) -> T:
        self._check_may_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_may_wait()
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(fn if self._own else partial(self._pump.call_back, fn))

    def _check_may_wait(self) -> None:
        if self._pump.is_current() and not self.done():
            self._pump.check_may_wait()


def own(buffers: Sequence[Any]) -> list[bytearray]:
    """Copies what a transport has lent: that could change under a fork of the application."""
    return [buffer if type(buffer) is bytearray else copy(buffer) for buffer in buffers]


def unpack_value(encoded: Any) -> Any:
    """Decodes what a node has sent for the application."""
    try:
        return decode(encoded)
    except Exception as error:
        raise GranulesError(
            f"a value from a node cannot be unpickled in the host: {type(error).__name__}: {error}"
        ) from error


def settle(
    future: Future[Any],
    result: Any,
    error: GranulesError | Failure | None,
    convert: Callable[[TaskError], BaseException] = lambda error: error,
) -> None:
    """Gives a future its answer. That runs the user's code, so the lock must not be held."""
    if error is not None:
        future.set_exception(error if isinstance(error, GranulesError) else convert(revive(error)))
        return
    try:
        value = unpack_value(result)
    except Exception as cause:
        future.set_exception(cause)
    else:
        future.set_result(value)


def original(error: TaskError) -> BaseException:
    """The function's own exception, as other executors give it, with the node's traceback."""
    if (cause := error.__cause__) is None:
        return error
    for note in error.__notes__:
        cause.add_note(note)
    return cause
