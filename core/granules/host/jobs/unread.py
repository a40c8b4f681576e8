"""Handing a job's reports to the application: each once, whatever thread asks or is interrupted.

Nothing here takes a lock for a value. A value leaves the queue and reaches a variable, or leaves
that and reaches the application, with no call in between, which an interrupt could follow.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, Final

from granules.host.cluster.answers import unpack_value
from granules.host.cluster.interrupts import Monitor
from granules.host.jobs.run import Run
from granules.model.errors import GranulesError
from granules.wire.codec import ATTACHED, DECODED, is_tagged
from granules.wire.recipes import Reported

_NOTHING: Final = object()


class Unread:
    """A program's members also report what they return, which is set aside in `returns`."""

    def __init__(self, run: Run, program: bool) -> None:
        self.run, self.lock = run, Monitor()
        self.batch: deque[Any] = deque()  # encoded
        self.returns: dict[int, Any] | None = {} if program else None
        self._kept: list[Any] = []  # decoded by `all`

    def has_news(self) -> bool:
        return self.run.finished or bool(self.run.reports) or bool(self.batch)

    def may_bring_more(self) -> bool:
        """Fills `batch`, if values have come. False means that none will."""
        with self.run.news:
            if not self.batch and self.run.reports:
                self.run.reports.move(self.batch)
            if self.batch or not self.run.finished:
                return True
        self.run.took_all()
        return False

    def arrived(self, large: bool = True) -> Generator[Any, None, None]:
        """The values of `batch`. Unless `large`, it stops at one that takes long to decode."""
        simple, hand = self.returns is None and not self.run.plan.checkpointed, _NOTHING
        try:
            for hand in self._taking():
                if simple and type(hand) is not list:
                    value, hand = hand, _NOTHING
                    yield value
                    continue
                if not large and is_tagged(hand, ATTACHED):
                    return
                try:
                    reports = self._sort([unpack_value(hand)])
                except GranulesError:  # the next loop over the job goes on behind it
                    hand = _NOTHING
                    self.run.took(1)
                    raise
                try:
                    hand = _NOTHING
                    if reports:
                        yield reports[0]
                finally:  # it is taken once the application is done with it, or leaves the loop
                    self.run.took(1)
        except IndexError:
            pass
        finally:
            if hand is not _NOTHING:
                self.batch.appendleft(hand)

    async def decode_large(self) -> None:
        """Decodes the next value in another thread, if that would hold an event loop up."""
        import asyncio

        with suppress(IndexError):
            if is_tagged(first := self.batch[0], ATTACHED):
                try:
                    first[:] = DECODED, await asyncio.to_thread(unpack_value, first)
                except GranulesError:  # the next loop over the job goes on behind it
                    if self.batch and self.batch[0] is first:
                        del self.batch[0]
                        self.run.took(1)
                    raise

    def all(self) -> list[Any]:
        """Once the job has ended: the values that `arrived` has not given."""
        with self.lock:
            return self._all()

    def _all(self) -> list[Any]:
        while self.may_bring_more():
            hand: list[Any] = []
            try:
                with suppress(IndexError):
                    hand += self._taking()
                count = len(hand)
                values = [unpack_value(one) if type(one) is list else one for one in hand]
                self._kept += self._sort(values)
                del hand[:]
            finally:
                self.batch.extendleft(hand[::-1])
            self.run.took(count if self.run.suspended or self.run.goes_on else 0)
        return list(self._kept)

    def _taking(self) -> Iterator[Any]:
        """Empties `batch`, and ends with an `IndexError`."""
        return iter(self.batch.popleft, _NOTHING)

    def _sort(self, values: list[Any]) -> list[Any]:
        """Sets a program's returned values aside, and gives its reports."""
        if self.returns is None:
            return values
        self.returns.update(value for value in values if type(value) is not Reported)
        return [value.value for value in values if type(value) is Reported]
