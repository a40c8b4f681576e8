"""Relays, by which a broadcast edge crosses the network once for each machine.

The sender has one outlet for all the receivers on another machine. It leads to a relay on the node
of the first of them, which passes each batch on, and returns the credit of the slowest.
"""

from collections.abc import Sequence
from typing import Any

from granules.kernel.credit import UNBOUNDED, Inlet, Outlet, Sender
from granules.kernel.watermark import Mark
from granules.node.links import Links
from granules.wire.codec import again
from granules.wire.protocol.frames import CREDIT, DATA


class Relay(Sender):
    def __init__(
        self, links: Links, id: int, rank: int, receivers: Sequence[tuple[int, int]]
    ) -> None:
        self.links, self.inlet = links, Inlet(id, rank, "", 0, UNBOUNDED, owner=self)
        self.outlets = [Outlet(to, at, UNBOUNDED, self, links.unsent) for to, at in receivers]

    def deliver(self, inlet: Inlet, values: list[Any], size: int, buffers: Sequence[Any]) -> None:
        inlet.bypass(len(values))
        for outlet in self.outlets:
            if not outlet.closed:
                outlet.forward(len(values))
                batch = list(map(again, values)) if outlet.rank == self.links.rank else values
                self.links.send(outlet.rank, (DATA, outlet.id, batch, size), buffers)

    def marked(self, inlet: Inlet, mark: Mark) -> None:
        for outlet in self.outlets:
            self.links.mark(outlet, mark)

    def ended(self, inlet: Inlet) -> None:
        inlet.bypass(0, ended=True)
        for outlet in self.outlets:
            self.links.end_outlet(outlet)

    def changed(self, filled: int, closed: int) -> None:
        returned = [outlet.returned for outlet in self.outlets if not outlet.closed]
        if not returned:
            self.links.refuse(self.inlet)
        elif self.inlet.repay(min(returned)):
            self.links.post(self.inlet.rank, (CREDIT, self.inlet.id, self.inlet.returned))


def relay_channel(first: int) -> int:
    """The channel to a relay, from that of its first receiver."""
    return -2 - first
