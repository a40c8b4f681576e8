"""What the host and the nodes both do: publish values, and end subscriptions by seals."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

from granules import GranulesError, NoSubscriber
from granules.plugin import Channel, Channels, Keyed, Packed
from granules_plugins.streams.direct.entries import with_key
from granules_plugins.streams.direct.table import (
    CAPACITY,
    Form,
    Matches,
    Part,
    Subscriber,
    Table,
    Target,
)

if TYPE_CHECKING:
    from concurrent.futures import Future

HOST: Final = 0


class Receiver(Protocol):
    """Where one instance's values go on this rank."""

    def receive(self, sender: int, name: Any, values: list[Any], size: int) -> None: ...

    def seal(self) -> None:
        """No more will come."""


class _Delayed(NamedTuple):
    topic: str
    values: deque[tuple[dict[Form, Packed], str | int | None]]
    full: list[int]  # the claim that it waits for


class Endpoint:
    """It is the `Listener` of its channels. A note names one of its `hear_` methods."""

    def __init__(self, channels: Channels) -> None:
        self.channels, self.table = channels, Table()
        self.receivers: dict[int, dict[int, Receiver]] = {}  # by claim and index
        self.delayed: dict[Future[None], _Delayed] = {}
        self.seals: dict[Part, set[int]] = {}
        self.expected: dict[Part, set[int]] = {}
        self.gone: set[int] = set()
        self.retrying = self.closed = False

    def publish(
        self, topic: str, values: Keyed, matches: Matches | None = None
    ) -> Future[None] | None:
        """It is called without the lock. A value goes to all its subscribers once all have room."""
        lock = self.channels.lock
        if matches is None and (matches := self.table.cache.get(topic)) is None:
            with lock:
                matches = self.table.matches(topic)
        for sent, (value, key) in enumerate(values):
            forms = self.pack(topic, value, key, matches)
            with lock:
                if (full := self._offer(topic, forms, key)) is None:
                    continue
            rest = [(self.pack(topic, v, k, matches), k) for v, k in values[sent + 1 :]]
            return self._delay(topic, [(forms, key), *rest], full)
        return None

    def pack(
        self, topic: str, value: Any, key: str | int | None, matches: Matches
    ) -> dict[Form, Packed]:
        forms = {}
        for target, _ in matches:
            if (form := target.form) not in forms:
                record = (topic, value) if form[0] else value
                forms[form] = self.channels.pack(
                    with_key(self.channels.freeze(record), key) if form[1] else record
                )
        return forms

    def check(self, topic: str, values: Keyed) -> None:
        with self.channels.lock:
            forms = {target.form for target, _ in self.table.matches(topic)}
            for _, key in values:
                self._route(topic, forms, key)

    def close(self) -> None:
        with self.channels.lock:
            self.closed = True
            self.on_room()

    def open(self, subscriber: Subscriber, index: int) -> Channel:
        return self.channels.open(subscriber.ranks[index], (subscriber.claim, index), CAPACITY)

    def on_note(self, sender: int, note: tuple[Any, ...]) -> None:
        getattr(self, f"hear_{note[0]}")(sender, *note[1:])

    def on_values(self, sender: int, name: Any, values: list[Any], size: int) -> None:
        if receiver := self.receivers.get(name[0], {}).get(name[1]):
            receiver.receive(sender, name, values, size)

    def on_room(self) -> None:
        if not self.retrying:  # a value for this rank may give credit at once
            self.retrying = True
            try:
                for future in list(self.delayed):
                    if future.cancelled() or self._retry(future, self.delayed[future]):
                        del self.delayed[future]
            finally:
                self.retrying = False

    def on_node(self, rank: int, joined: bool) -> None:
        pass

    def hear_subscribe(self, _: int, fields: tuple[Any, ...], ended: Sequence[int]) -> None:
        subscriber = Subscriber(*fields)
        target = self.table.targets.get(subscriber.claim) or Target(subscriber, self.open)
        self.table.put(target, subscriber)
        target.end(set(ended))
        self.on_room()

    def hear_end(
        self, _: int, parts: Sequence[Part], subscribers: Sequence[int], ranks: Sequence[int]
    ) -> None:
        """Each of `ranks` is told so, and sends its seal to the `subscribers`."""
        for part in parts:
            self.table.remove(*part)
            if self.channels.rank in subscribers and part[0] in self.receivers:
                self.expected[part] = set(ranks)
        for rank in subscribers:
            self.channels.tell(rank, ("seal", parts))
        self.on_room()

    def hear_seal(self, sender: int, parts: Sequence[Part]) -> None:
        for part in parts:
            if part[0] in self.receivers:
                self.seals.setdefault(part, set()).add(sender)
                self._check_seals(part)

    def hear_gone(self, _: int, rank: int) -> None:
        self.gone.add(rank)
        for part in list(self.expected):
            self._check_seals(part)

    def forget(self, claim: int) -> None:
        """This rank receives no more for a claim."""
        del self.receivers[claim]
        for part in [part for part in {**self.seals, **self.expected} if part[0] == claim]:
            self.seals.pop(part, None)
            self.expected.pop(part, None)

    def _check_seals(self, part: Part) -> None:
        if part in self.expected and self.expected[part] <= self.seals.get(part, set()) | self.gone:
            del self.expected[part], self.seals[part]
            receivers = self.receivers[part[0]]
            for index in list(receivers) if part[1] is None else receivers.keys() & {part[1]}:
                receivers[index].seal()

    def _route(
        self, topic: str, forms: Mapping[Form, Any] | set[Form], key: str | int | None
    ) -> list[tuple[Target, Channel]]:
        """One whose form is missing subscribed after the publish began."""
        if self.closed:
            raise GranulesError("the Runtime is closed")
        route = []
        for target, index in self.table.matches(topic):
            if target.form in forms and (channel := target.channel(index, key)):
                route.append((target, channel))
        if not route:
            wanted = sorted({t.subscriber.topic for t in self.table.targets.values()})
            raise NoSubscriber(
                f"no running task subscribes to {topic!r}, so the value would be lost"
                + (f" (there are subscribers to {', '.join(wanted[:5])})" if wanted else "")
            )
        return route

    def _offer(
        self,
        topic: str,
        forms: dict[Form, Packed],
        key: str | int | None,
        future: Future[None] | None = None,
    ) -> int | None:
        """Sends a value, unless its future is cancelled. Or else gives a claim that has no room."""
        route = self._route(topic, forms, key)
        for target, channel in route:
            if channel.full:
                return target.subscriber.claim
        for target, channel in route if future is None or _commit(future) else ():
            channel.put(forms[target.form])
        return None

    def _delay(self, topic: str, packed: Sequence[Any], full: int) -> Future[None]:
        from concurrent.futures import Future

        values = deque[Any](
            ({form: (one[0], one[1], list(map(bytes, one[2]))) for form, one in forms.items()}, key)
            for forms, key in packed
        )
        future = Future[None]()
        with self.channels.lock:
            self.delayed[future] = _Delayed(topic, values, [full])
            self.on_room()  # which may have come meanwhile
        return future

    def _retry(self, future: Future[None], delayed: _Delayed) -> bool:
        """Says whether it is over."""
        try:
            while delayed.values:
                if (full := self._offer(delayed.topic, *delayed.values[0], future)) is not None:
                    delayed.full[0] = full
                    return False
                if future.cancelled():
                    return True
                delayed.values.popleft()
            future.set_result(None)
        except GranulesError as error:
            if _commit(future):
                future.set_exception(error)
        return True


def _commit(future: Future[None]) -> bool:
    """Makes it too late to cancel, unless it has been."""
    return future.running() or future.set_running_or_notify_cancel()


class Credit:
    """What a receiver owes one channel. It goes back a quarter of the capacity at a time."""

    __slots__ = ("name", "owed", "paid", "sender")

    def __init__(self, sender: int, name: Any) -> None:
        self.sender, self.name, self.owed, self.paid = sender, name, 0, 0

    def pay(self, channels: Channels) -> None:
        if self.owed - self.paid >= CAPACITY // 4:
            self.paid = self.owed
            channels.credit(self.sender, self.name, self.paid)
