"""The `Channels` that host and nodes lend a broker, on frames and the kernel's credit."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from granules.kernel.credit import Listener, Outlet
from granules.plugin.broker import Broker
from granules.plugin.channels import Channel, Channels, Packed
from granules.wire import saved
from granules.wire.codec import TUPLE, again, attach, decode_all
from granules.wire.protocol.frames import CREDIT, DATA, HOST, NOTE, Frame


def build_broker(cls: Any, options: Mapping[str, Any]) -> Broker:
    if isinstance(cls, str):
        import pkgutil

        cls = pkgutil.resolve_name(cls)
    broker: Broker = cls(**options)
    return broker


class Ends(Channels):
    """Whoever receives frames passes it those whose channel is not a number, and each NOTE.

    A node leaves small values in `unsent` until its next flush. The host has no such moment.
    """

    def __init__(self, rank: int, lock: Any, unsent: deque[Outlet]) -> None:
        self.rank, self.lock, self.unsent = rank, lock, unsent
        self.outlets: dict[Any, Outlet] = {}
        self.handlers: dict[int, Callable[[Frame, Sequence[Any]], None]] = {
            NOTE: lambda frame, _: self.listener.on_note(frame[1], frame[2]),
            DATA: self._on_data,
            CREDIT: self._on_credit,
        }

    @abstractmethod
    def send(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None: ...

    def flush(self, outlet: Outlet, buffers: Sequence[Any] = ()) -> None:
        values, size = outlet.cut()
        if values:
            self.send(outlet.rank, (DATA, outlet.id, values, size), buffers)

    def tell(self, rank: int, note: tuple[Any, ...]) -> None:
        while self.unsent:
            self.flush(self.unsent.popleft())
        self.send(rank, (NOTE, self.rank, note))

    def open(self, rank: int, name: Any, capacity: int) -> Channel:
        id = self.rank, name
        unsent = deque[Outlet](maxlen=0) if self.rank == HOST else self.unsent
        self.outlets[id] = Outlet(id, rank, capacity, Listener(self.changed), unsent)
        return OutletChannel(self, self.outlets[id])

    def credit(self, sender: int, name: Any, total: int) -> None:
        self.send(sender, (CREDIT, (sender, name), total))

    def changed(self, filled: int, closed: int) -> None:
        if filled < 0:
            self.listener.on_room()

    def unpack(self, values: list[Any]) -> list[Any]:
        return decode_all(values)

    def with_topic(self, topic: str, value: Packed) -> Packed:
        return [TUPLE, topic, value[0]], value[1] + len(topic), value[2]

    def freeze(self, value: Any) -> bytes:
        return saved.freeze(value)

    def thaw(self, data: bytes, classes: Mapping[str, type]) -> Any:
        return saved.load((data, ()), classes)

    def _on_data(self, frame: Frame, buffers: Sequence[Any]) -> None:
        _, (sender, name), values, size = frame
        values[-1] = attach(values[-1], buffers)
        self.listener.on_values(sender, name, values, size)

    def _on_credit(self, frame: Frame, _: Sequence[Any]) -> None:
        if (outlet := self.outlets.get(frame[1])) is not None:
            outlet.credit(frame[2])


class OutletChannel:
    __slots__ = ("ends", "outlet")

    def __init__(self, ends: Ends, outlet: Outlet) -> None:
        self.ends, self.outlet = ends, outlet

    @property
    def full(self) -> bool:
        return self.outlet.full

    @property
    def room(self) -> int:
        return self.outlet.returned + self.outlet.capacity - self.outlet.emitted

    def put(self, value: Packed) -> None:
        outlet, ends, (encoded, size, buffers) = self.outlet, self.ends, value
        outlet.push(again(encoded) if outlet.rank == ends.rank else encoded, size, True)
        if buffers or outlet.emitted >= outlet.mark or ends.rank == HOST:
            ends.flush(outlet, buffers)

    def put_all(self, values: Sequence[Packed]) -> None:
        outlet = self.outlet
        encoded, sizes = map(itemgetter(0), values), map(itemgetter(1), values)
        outlet.push_all(
            map(again, encoded) if outlet.rank == self.ends.rank else encoded, sum(sizes)
        )
        self.ends.flush(outlet)

    def close(self) -> None:
        del self.ends.outlets[self.outlet.id]
