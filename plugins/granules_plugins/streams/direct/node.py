"""The direct broker on a node: what waits for each subscribing instance."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from granules import DatasetError
from granules.plugin import Channels, Claimant, Subscription
from granules_plugins.streams.direct.endpoint import HOST, Credit, Endpoint
from granules_plugins.streams.direct.entries import Earlier, split_number


class NodeEndpoint(Endpoint):
    def __init__(self, channels: Channels) -> None:
        super().__init__(channels)
        self.serials = count()

    def hear_over(self, _: int, name: Any, failure: str | None) -> None:
        """A journal has sent all that it will."""
        inbox = self.receivers.get(name[0], {}).get(name[1])
        if isinstance(inbox, Inbox) and inbox.name == name:
            inbox.failure = failure
            inbox.seal()


class Inbox(Subscription):
    """With a journal, its position is the last number taken, and it asks for those after it.

    Its `name` tells it from the same instance's before a recovery.
    """

    def __init__(
        self,
        endpoint: NodeEndpoint,
        claimant: Claimant,
        position: int | None,
        earlier: Earlier,
        notify: Callable[[], None],
    ) -> None:
        self.endpoint, self.channels, self.notify = endpoint, endpoint.channels, notify
        self.name = claimant.claim, claimant.index, self.channels.rank, next(endpoint.serials)
        self.classes, self.journalled = claimant.classes, claimant.journalled
        self.batches: deque[tuple[Credit, list[Any], int]] = deque()
        self.credits: dict[int, Credit] = {}
        self.taken = position or 0
        self.acknowledged = -1 if earlier else self.taken
        self.live, self.bytes, self.backlog = True, 0, 0
        self.failure: str | None = None
        with self.channels.lock:
            endpoint.receivers.setdefault(claimant.claim, {})[claimant.index] = self
            if self.journalled:
                self.channels.tell(HOST, ("replay", self.name, self.taken, earlier))

    def receive(self, sender: int, name: Any, values: list[Any], size: int) -> None:
        if not self.journalled or name == self.name:
            credit = self.credits.get(sender) or self.credits.setdefault(
                sender, Credit(sender, name)
            )
            self.batches.append((credit, values, size))
            self.backlog += len(values)
            self.notify()

    def seal(self) -> None:
        self.live = False
        self.notify()

    def take(self, limit: int | None) -> list[Any]:
        taken: list[Any] = []
        with self.channels.lock:
            if self.failure is not None and not self.batches:
                raise DatasetError(self.failure)
            while self.batches and len(taken) != limit:
                credit, values, size = self.batches.popleft()
                if limit is not None and (room := limit - len(taken)) < len(values):
                    share = size * room // len(values)
                    self.batches.appendleft((credit, values[room:], size - share))
                    values, size = values[:room], share
                taken += values
                credit.owed += size
                self.bytes += size
            self.backlog -= len(taken)
            for credit in list(self.credits.values()):
                credit.pay(self.channels)
        values = self.channels.unpack(taken)
        if not (self.journalled and values):
            return values
        self.taken = split_number(values[-1])[0]
        return [self.channels.thaw(split_number(value)[1], self.classes) for value in values]

    def state(self) -> tuple[bool, bool]:
        return bool(self.batches or self.failure), self.live

    def traffic(self) -> tuple[int, int]:
        return self.bytes, self.backlog

    def position(self) -> int:
        return self.taken

    def committed(self, position: int | None) -> None:
        with self.channels.lock:
            if (position := position or 0) > self.acknowledged:
                self.acknowledged = position
                self.channels.tell(HOST, ("committed", self.name, position))

    def stop(self) -> None:
        with self.channels.lock:
            if self.live:
                self.channels.tell(HOST, ("withdraw", self.name))

    def close(self) -> None:
        claim, index = self.name[:2]
        with self.channels.lock:
            self.batches.clear()
            if (own := self.endpoint.receivers.get(claim, {})).get(index) is self:
                del own[index]
                if not own:
                    self.endpoint.forget(claim)
