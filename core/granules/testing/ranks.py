"""Builds and polls the ranks of a transport under test, in this process and in another."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Final

from granules.plugin import Arrival, Transport
from granules.testing.checks import require

FOREVER: Final = 3600.0
"""A timeout that no test outlasts, so that a lost wake-up shows as a hang."""

_BOOT: Final = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from granules.testing.ranks import echo
echo(*pickle.load(sys.stdin.buffer))
"""


class Ranks:
    """Ends that all know each other's address, and what each has received."""

    def __init__(self, kind: type[Transport], patience: float) -> None:
        self.kind: Callable[[int], Transport] = partial(kind, **kind.prepare(patience))
        self.patience = patience
        self.ends: dict[int, Transport] = {}
        self.inboxes: dict[int, list[Arrival]] = {}
        self.processes: list[subprocess.Popen[bytes]] = []

    def add(self, rank: int, known: bool = True) -> Transport:
        """A new end. Unless it is `known`, the others are not told its address."""
        end = self.kind(rank)
        others = list(self.ends.values())
        self.ends[rank], self.inboxes[rank] = end, []
        for other in others:
            end.connect(other.rank, _travelled(other.address))
            if known:
                other.connect(rank, _travelled(end.address))
        return end

    def add_echo(self, rank: int, host: Transport) -> subprocess.Popen[bytes]:
        """A process that returns to `host` whatever it is sent."""
        import cloudpickle

        order = pickle.dumps(sys.path) + cloudpickle.dumps((self.kind, rank, host.address))
        process = subprocess.Popen([sys.executable, "-c", _BOOT], stdin=subprocess.PIPE)
        self.processes.append(process)
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(order)
        inbox = self.inboxes[host.rank]
        self.until(lambda: inbox or process.poll() is not None, "a new process was not heard from")
        require(inbox, "the transport failed in a new process, which must be able to import it")
        host.connect(rank, pickle.loads(inbox.pop()[1] or b""))
        return process

    def poll(self) -> bool:
        """Polls every end once, and says whether anything arrived."""
        moved = False
        for rank, end in self.ends.items():
            if arrivals := end.poll():
                self.inboxes[rank] += arrivals
                moved = True
        return moved

    def until(self, condition: Callable[[], object], complaint: str) -> None:
        __tracebackhide__ = True
        deadline = monotonic() + self.patience
        while not condition():
            require(monotonic() < deadline, f"{complaint} (waited {self.patience:g} s)")
            if not self.poll():
                next(iter(self.ends.values())).wait(0.0005)

    def take(self, rank: int, count: int) -> list[Arrival]:
        """The next `count` arrivals at a rank."""
        __tracebackhide__ = True
        inbox = self.inboxes[rank]
        self.until(lambda: len(inbox) >= count, f"rank {rank} did not get its {count} arrival(s)")
        taken, inbox[:count] = inbox[:count], []
        return taken

    def rest(self, rank: int) -> list[Arrival]:
        """Whatever else comes to a rank in a short while."""
        end = monotonic() + 0.05
        self.until(lambda: monotonic() > end, "wait outlasted its timeout")
        self.poll()
        return self.take(rank, len(self.inboxes[rank]))

    def close(self, rank: int) -> None:
        self.ends.pop(rank).close()

    def close_all(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self.inboxes.clear()
        for rank in list(self.ends):
            self.close(rank)


def echo(kind: type[Transport], rank: int, host: Any) -> None:
    """Returns every frame to rank 0, until that is lost."""
    end = kind(rank)
    end.connect(0, host)
    end.send(0, pickle.dumps(end.address))
    while True:
        for _, frame, buffers in end.poll():
            if frame is None:
                end.close()
                return
            end.send(0, frame, buffers)
        end.wait(FOREVER)


def _travelled(address: Any) -> Any:
    return pickle.loads(pickle.dumps(address))
