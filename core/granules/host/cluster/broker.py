"""The deployment's broker in the host, and the channels that it is lent."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from granules.host.cluster.answers import own
from granules.host.cluster.members import Cluster
from granules.model.errors import GraphError
from granules.plugin.broker import Broker
from granules.plugin.channels import Packed
from granules.plugin.registry import Plugins
from granules.plugin.system import MainLock
from granules.wire.codec import by_value, encode
from granules.wire.protocol.channels import Ends, build_broker
from granules.wire.protocol.frames import CREDIT, HOST, NOTE, Frame


def anchor(streams: Any, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The options, with their paths starting from a folder. An error shows no value of them."""
    if not isinstance(streams, Mapping) or not isinstance(streams.get("broker"), str):
        raise GraphError('streams must be a table that names its broker, as in broker = "nats"')
    return {
        name: os.path.abspath(os.path.join(folder, os.path.expanduser(value)))
        if name.endswith("_file") and isinstance(value, str | os.PathLike)
        else value
        for name, value in streams.items()
    }


def maker(streams: Mapping[str, Any] | None, plugins: Plugins) -> Callable[[], Broker]:
    options = anchor({"broker": "direct"} if streams is None else streams, "")
    return partial(build_broker, plugins.find("broker", options.pop("broker")), options)


class _Offers:
    """Small values that have been published, for the pump to hand to the broker together."""

    def __init__(self, ends: "HostBroker", size: int = 0) -> None:
        self.ends, self.size = ends, size  # with that of the offers before these
        self.rooms: dict[str, tuple[int, int]] = {}  # by topic, as the broker gave them
        self.entries: list[Any] = []  # a topic, a key and a packed value, and so on
        self.sent = False

    def __call__(self) -> None:
        self.sent = True
        entries, self.entries, self.rooms = self.entries, [], {}
        self.ends.broker().send(zip(entries[::3], entries[1::3], entries[2::3], strict=True))


class HostBroker(Ends):
    """Unless it is given one that is open, it builds the broker at its first use."""

    def __init__(self, cluster: Cluster, make: Callable[[], Broker], opened: Broker | None) -> None:
        super().__init__(HOST, cluster.lock, deque())
        self.cluster, self.make, self.building = cluster, make, MainLock()
        self.built = opened
        self._offers = _Offers(self)
        if opened is not None:
            opened.attach(self)
        cluster.handlers[NOTE] = cluster.handlers[CREDIT] = self.on_frame
        cluster.on_joined.append(lambda rank: self._on_node(rank, True))
        cluster.on_lost.append(lambda rank, _: self._on_node(rank, False))

    def broker(self) -> Broker:
        if self.built is None:
            with self.building:
                if self.built is None:
                    broker = self.make()
                    broker.open()
                    broker.attach(self)
                    self.built = broker
        return self.built

    def nodes(self) -> list[int]:
        return [rank for rank, peer in self.cluster.peers.items() if peer.address]

    def pack(self, value: Any) -> Packed:
        return encode(value, by_value)

    def offer(self, topic: str, value: Any, key: str | int | None) -> bool:
        """Publishes a small value that has room, with no hand-over. Else it gives False.

        An interrupt may come at any point, and leaves the value published or not.
        """
        if topic not in self._offers.rooms and not self._has_room(topic):
            return False
        packed, acts = encode(value, by_value), self.cluster.acts
        with self.lock:
            offers = self._offers
            if not acts or acts[-1] is not offers:
                self.cluster.check_open()
                offers = self._offers = _Offers(self, offers.size if acts else 0)
                self.cluster.soon(offers)
            if (room := offers.rooms.get(topic)) is None:
                room = offers.rooms[topic] = self.broker().room(topic)
            # A signal's handler that uses the Runtime sends them, so no call follows this line.
            if offers.sent or packed[2] or offers.size >= room[key is None]:
                return False
            offers.size += packed[1]
            offers.entries += topic, key, packed
        return True

    def _has_room(self, topic: str) -> bool:
        with self.lock:
            return any(self.broker().room(topic))

    def tell(self, rank: int, note: tuple[Any, ...]) -> None:
        self.cluster.catch_up()
        super().tell(rank, note)

    def send(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None:
        if rank == HOST:
            self.on_frame(rank, frame, buffers)
        else:
            self.cluster.send(rank, frame, buffers)

    def on_frame(self, rank: int, frame: Frame, buffers: Sequence[Any]) -> None:
        self.broker()
        self.handlers[frame[0]](frame, own(buffers))

    def close(self) -> None:
        if self.built is not None:
            self.built.close()

    def _on_node(self, rank: int, joined: bool) -> None:
        if hasattr(self, "listener"):
            self.listener.on_node(rank, joined)
