"""How many cores this process may really use."""

import math
import os

from granules.plugin import system


def usable_cores() -> int:
    """The machine's count, capped by affinity and by cgroup quotas."""
    return max(1, math.ceil(min([os.cpu_count() or 1, *system.core_limits()])))
