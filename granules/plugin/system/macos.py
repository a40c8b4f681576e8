"""macOS, and any other POSIX system that is not Linux."""

from granules.plugin.system.posix import *  # noqa: F403
