"""What this process and its children use, from Linux's own accounts."""

from pathlib import Path
from time import sleep

import psutil


def _family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    """To the nanosecond: the usual count is in ticks, which miss brief wake-ups."""
    files = [file for p in _family() for file in Path(f"/proc/{p.pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def peak_memory():
    lines = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in _family()).splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def proportional_memory():
    """Shared pages are divided among their users."""
    return sum(process.memory_full_info().pss for process in _family())


def idle_cores(job, seconds):
    """The cores that are used while a job waits. It is stopped afterwards."""
    sleep(2)
    before = cpu_seconds()
    sleep(seconds)
    used = cpu_seconds() - before
    job.stop()
    job.result()
    return used / seconds
