"""A broadcast edge crosses the network once for each machine.

The sender has one outlet for all the receivers on another machine. It leads to a relay on the node
of the first of them, which passes each batch on, and returns the credit of the slowest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from granules.kernel.credit import UNBOUNDED, Outlet
from granules.wire.frames import CREDIT, DATA, ENDED, REFUSED

if TYPE_CHECKING:
    from granules.node.job import Deployment


class Relay:
    """It is an inlet towards the sender, and the port of its outlets."""

    def __init__(
        self, job: Deployment, id: int, rank: int, receivers: Sequence[tuple[int, int]]
    ) -> None:
        self.job, self.node, self.id, self.rank = job, job.node, id, rank
        self.outlets = [Outlet(channel, to, UNBOUNDED, self) for channel, to in receivers]
        self.count = self.earlier = self.returned = 0
        self.ended = self.refused = False

    def forward(self, values: list[Any], size: int, buffers: Sequence[Any]) -> None:
        self.count += len(values)
        for outlet in self.outlets:
            if not outlet.closed:
                outlet.count += len(values)
                self.node.send(outlet.rank, (DATA, outlet.id, list(values), size), buffers)

    def end(self) -> None:
        self.ended = True
        for outlet in self.outlets:
            outlet.end()
            self.node.send(outlet.rank, (ENDED, outlet.id))

    def update(self) -> None:
        """A receiver has returned credit, or has finished."""
        returned = [outlet.returned for outlet in self.outlets if not outlet.closed]
        if not returned:
            self.refused = True
            self.node.post(self.rank, (REFUSED, self.id))
        elif min(returned) > self.returned:
            self.returned = min(returned)
            self.node.post(self.rank, (CREDIT, self.id, self.returned))


def relay_channel(first: int) -> int:
    """The channel to a relay, from that of its first receiver."""
    return -2 - first
