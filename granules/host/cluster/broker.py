"""The deployment's broker in the host, and the channels that it is lent."""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from granules.host.cluster.answers import own
from granules.host.cluster.members import Cluster
from granules.model.errors import GraphError
from granules.plugin.broker import Broker
from granules.plugin.channels import Channel, Packed
from granules.plugin.registry import Plugins
from granules.wire.channels import Ends, OutletChannel, build_broker
from granules.wire.codec import by_value, encode
from granules.wire.frames import CREDIT, HOST, NOTE, Frame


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


class _Batch:
    """Small values that the main thread has published, for another thread to send."""

    def __init__(self, ends: Ends, size: int = 0) -> None:
        self.ends, self.size = ends, size  # with that of the batches before it
        self.puts: list[tuple[Any, Packed]] = []

    def __call__(self) -> None:
        puts, self.puts = self.puts, []
        for channel, value in puts:
            channel.outlet.push(value[0], value[1], True)
            if channel.outlet.emitted >= channel.outlet.mark:
                self.ends.flush(channel.outlet)
        for channel in {channel for channel, _ in puts}:
            self.ends.flush(channel.outlet)


class HostBroker(Ends):
    """Unless it is given one that is open, it builds the broker at its first use."""

    def __init__(self, cluster: Cluster, make: Callable[[], Broker], opened: Broker | None) -> None:
        super().__init__(HOST, cluster.lock, deque())
        self.cluster, self.make, self.building = cluster, make, threading.Lock()
        self.built = opened
        self._batch = _Batch(self)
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

    def put_soon(self, puts: Sequence[tuple[Channel, Packed]]) -> bool:
        batch, acts, size = self._batch, self.cluster.acts, 0
        waiting = batch.size if acts else 0  # on any channel, so it errs on the safe side
        for channel, value in puts:
            if type(channel) is not OutletChannel or value[2]:
                return False
            outlet, size = channel.outlet, size + value[1]
            if outlet.emitted + waiting >= outlet.returned + outlet.capacity:
                return False
        if not acts or acts[-1] is not batch:
            self.cluster.check_open()
            batch = _Batch(self, waiting)
            self._batch = batch
            self.cluster.soon(batch)
        batch.size += size
        batch.puts += puts
        return True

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
