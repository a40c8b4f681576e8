"""One instance's rounds: they pass results on, take more records, and start and repeat calls.

The calls run between rounds too, so no round is long, and a checkpoint can come at any time.
"""

from heapq import heappop, heappush
from math import inf
from typing import Final

from granules import Context
from granules.operators.map.calls import Calls
from granules.operators.map.held import Held, copies
from granules.operators.map.letters import DeadLetters
from granules.operators.map.retry import Retry
from granules.operators.records import Errors, Field, Intake, Outlet

STOPPING_PAUSE: Final = 1.0
"""After a stop, a record that would pause for more seconds than this has its last call at once."""


class Flow:
    def __init__(
        self,
        ctx: Context,
        calls: Calls,
        retry: Retry,
        letters: DeadLetters | None,
        key: Field | None,
        buffer: int,
    ) -> None:
        self.ctx, self.calls, self.retry, self.letters = ctx, calls, retry, letters
        self.held, self.buffer, self.errors = Held(ctx), buffer, Errors()
        self.intake = Intake(ctx, self.errors, None, key)
        if letters is not None:
            self.intake.set_aside = lambda record, error: letters.give(record, None, error, 0)
        edges = [edge for edge in ctx.output_edges if letters is None or edge != letters.name]
        self.outlet = Outlet(ctx, self.errors, edges)
        self.inputs: list[str | None] = [*ctx.input_names, *[None] * bool(ctx.input_edges)]
        self.failures: dict[int, int] = {}  # by record, its calls that have failed
        self.pausing: list[tuple[float, int]] = []  # a heap of records, by their next call's time
        self.hurried: set[int] = set()  # whose last call has begun, because of a stop
        self.failed: dict[int, tuple[BaseException, int]] = {}  # for good, after so many calls

    def restore(self) -> None:
        """The calls begin in a round, as an upgrade may yet be refused."""
        self.held.restore()
        if self.held:
            self.calls.todo.extend(enumerate(copies(self.held.records)))
            self.ctx.hold(self.held.watermark)
            self.ctx.wake()

    def run(self) -> None:
        calls, looked = self.calls, False
        calls.listening = False
        try:
            self._pass_on()
            if self.held.first in self.failed:
                self._raise_failure()
            looked = self._has_room()
            took = looked and self._take()
            if calls.todo:
                calls.start()
            if took:
                calls.linger()
            calls.listening = True
            self._pass_on()
        except BaseException:
            self.ctx.wake()  # under on_error="continue", for the rest of this round's work
            raise
        finally:
            self._hold()
        if self.held.first in self.failed or (not looked and self._has_room()):
            self.ctx.wake()
        self.errors.raise_first()

    def _has_room(self) -> bool:
        """It takes no more than keeps the calls going, so that the rest holds the senders back."""
        return len(self.held) < self.buffer and len(self.calls.todo) <= self.calls.concurrency

    def _take(self) -> bool:
        held, before = self.held, len(self.held)
        for name in self.inputs:
            if (room := self.buffer - len(held)) <= 0:
                break
            intake = self.intake
            batch = (
                intake.from_edge(None, room) if name is None else intake.from_dataset(name, room)
            )
            if batch.records:
                first = held.add(batch.keys, batch.records, self.ctx.watermark)
                self.calls.todo.extend(list(enumerate(copies(batch.records), first)))
        self.inputs = self.inputs[1:] + self.inputs[:1]  # or a busy one would starve the others
        return len(held) > before

    def _pass_on(self) -> None:
        """Gives the outcomes whose turn has come, up to a failure that must be raised."""
        self._retry()
        held, results = self.held, self.calls.results
        while True:
            end = first = held.first
            while end in results:
                end += 1
            if end > first:
                if self.failures:
                    self.failures = {n: f for n, f in self.failures.items() if n >= end}
                ready = list(map(results.pop, range(first, end)))
                self.outlet.give_all(ready, held.remove(end - first))
            if self.letters is None or end not in self.failed:
                return
            if not isinstance(self.failed[end][0], Exception):
                return
            record = held.records[0]
            self.letters.give(record, held.remove(1)[0], *self.failed.pop(end))

    def _raise_failure(self) -> None:
        """In a round that takes nothing, so that each is counted and costs no other record."""
        error, attempts = self.failed.pop(self.held.first)
        self.held.remove(1)
        if attempts > 1:
            error.add_note(f"The record was tried {attempts} times.")
        raise error

    def _retry(self) -> None:
        calls, pausing, held = self.calls, self.pausing, self.held
        if calls.fault is not None:
            vars(calls.fault)["outage"] = True  # so on_error="continue" does not pass over it
            raise calls.fault
        if not calls.failures and not pausing:
            return
        now = self.ctx.now
        while calls.failures:
            self._judge(*calls.failures.popleft(), now)
        due = []
        while pausing and pausing[0][0] <= now:
            due.append(heappop(pausing)[1])
        if self.ctx.stopping:
            late = [number for time, number in pausing if time > now + STOPPING_PAUSE]
            pausing[:] = sorted(one for one in pausing if one[0] <= now + STOPPING_PAUSE)
            self.hurried.update(late)
            due += late
        if due:
            due.sort(reverse=True)  # they go to the front, the oldest first
            records = copies([held.records[number - held.first] for number in due])
            calls.todo.extendleft(list(zip(due, records, strict=True)))
            calls.start()

    def _judge(self, number: int, error: BaseException, now: float) -> None:
        attempts = self.failures.pop(number, 0) + 1
        try:
            pause = None if number in self.hurried else self.retry.pause(attempts, error)
        except Exception as fault:  # of the user's backoff
            fault.__context__, error, pause = error, fault, None
        if pause is None:
            self.failed[number] = error, attempts
        else:
            self.failures[number] = attempts
            heappush(self.pausing, (now + pause, number))

    def _hold(self) -> None:
        held, calls = self.held, self.calls
        if not held:
            self.ctx.release()
            return
        held.save()
        resting = len(calls.results) + len(self.failed) + len(self.pausing)
        until = self.pausing[0][0] if self.pausing else inf
        self.ctx.hold(held.watermark, until, busy=len(held) > resting, calls=calls.begun)
