"""The host's side of time: waiting for a job, and deadlines. Tests replace it with their own."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from granules.host.cluster.interrupts import Monitor
    from granules.host.cluster.members import Cluster


class Clock:
    virtual = False
    """Whether the nodes' schedules follow a clock that this one moves."""

    cluster: Cluster

    def wait(self, news: Monitor, holds: Callable[[], bool], timeout: float) -> bool:
        with news:
            return news.wait_for(holds, timeout)

    def after(self, seconds: float, call: Callable[[], None], owner: object) -> None:
        """It is called, and calls, with the cluster's lock held."""
        self.cluster.at(monotonic() + seconds, call, owner)
