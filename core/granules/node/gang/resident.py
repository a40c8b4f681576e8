"""A member of a resident gang: one long round, in which it answers the host's calls in turn."""

from __future__ import annotations

from functools import partial
from typing import Any

from granules.model.graph import check_plain
from granules.node.gang.members import Seat
from granules.node.services.calls import answer, invoke
from granules.node.services.console import Console
from granules.wire.codec import decode


class Server:
    """The host's first call is of `setup`, even if there is none. Then `teardown` is owed."""

    def __init__(self, seat: Seat, ctx: Any, model: Any, console: Console) -> None:
        self.seat, self.ctx, self.model, self.console = seat, ctx, model, console
        self.checked: set[str] = set()
        self.is_set_up = False

    def serve(self) -> None:
        try:
            while self._answer_next():
                pass
        finally:
            if self.is_set_up and hasattr(self.model, "teardown"):
                self.seat.method = self.model.teardown
                self.seat.method(self.ctx)

    def _answer_next(self) -> bool:
        seat, member = self.seat, self.seat.member
        seat.idle, seat.call = True, ""
        seat.wait(self._is_called)
        with seat.links.lock:
            seat.idle = False
            seat.gang.moves += 1
            if not seat.requests:
                member.meter.call, member.meter.called = "teardown", seat.links.clock()
                return False
            ticket, name, arguments = seat.requests.popleft()
            member.meter.call, member.meter.called = name, seat.links.clock()
            place = f"{name}() of {member}", member.plan.name, member.index
            answer(self.console, ticket, partial(self._call, name, arguments), *place)
        return True

    def _is_called(self) -> bool:
        return bool(self.seat.requests) or self.seat.member.life.stopped

    def _call(self, name: str, arguments: Any) -> Any:
        seat = self.seat
        if not self.is_set_up and not hasattr(self.model, name):
            self.is_set_up = True
            return None
        seat.method = getattr(self.model, name)
        if name not in self.checked:
            check_plain(seat.method)
            self.checked.add(name)
        result = invoke(partial(seat.method, self.ctx), decode(arguments))
        self.is_set_up = True
        return result
