"""Watches the memory of all the processes that a contender starts, and ends them at a limit.

It counts their private pages, and the growth of the machine's shared memory, since a segment or a
file in /dev/shm takes memory even while no process maps it. Both err on the high side. Files in the
page cache are not counted. It samples, since a control group would need privileges.
"""

import ctypes
import threading
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Limits(NamedTuple):
    bytes: float = 6e9
    seconds: float = 300.0


class Watch(threading.Thread):
    """Of the processes that descend from this one. None of them outlives the `with` block."""

    def __init__(self, limits, period=0.1):
        super().__init__(daemon=True)
        self.limits, self.period = limits, period
        self.peak, self.left_over, self.exceeded = 0, [], None
        self._ended, self._shared = threading.Event(), psutil.virtual_memory().shared
        self._known = dict.fromkeys(psutil.pids())  # by id, the process if it is watched
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay its own

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self.join()
        for process in psutil.wait_procs(self._family(), timeout=1)[1]:
            with suppress(psutil.Error):
                self.left_over.append(process.name())
        self._kill()
        psutil.wait_procs(self._family(), timeout=5)

    def run(self):
        deadline = monotonic() + self.limits.seconds
        while not self._ended.wait(self.period):
            used = max(psutil.virtual_memory().shared - self._shared, 0)
            for process in self._family():
                with suppress(psutil.Error):
                    memory = process.memory_info()
                    used += memory.rss - memory.shared
            self.peak = max(self.peak, used)
            if self.peak > self.limits.bytes:
                self.exceeded = f"{self.limits.bytes / 1e9:g} GB of memory"
            elif monotonic() > deadline:
                self.exceeded = f"{self.limits.seconds:g} s"
            if self.exceeded:
                self._kill()

    def _family(self):
        """Only new processes are looked into, so that watching takes little from the contender."""
        before, self._known = self._known, {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                self._known[pid] = before[pid] if pid in before else _descendant(pid)
        return [process for process in self._known.values() if process]

    def _kill(self):
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()


def _descendant(pid):
    process = psutil.Process(pid)
    return process if psutil.Process() in process.parents() else None
