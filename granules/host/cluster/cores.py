"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The machine's count, capped by affinity and by cgroup quotas."""
    limits = [os.cpu_count() or 1, *quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, math.ceil(min(limits)))


def quotas(membership: Path, root: Path) -> Iterator[float]:
    """In cores, the quota of this process's cgroup and of each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if controllers:
                folder = root / "cpu" / level
                numbers = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                numbers = _read(root / level / "cpu.max").split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                yield int(numbers[0]) / int(numbers[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
