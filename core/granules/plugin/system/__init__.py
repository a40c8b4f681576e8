"""What differs between operating systems. Each has a file, and the choice is made here, once.

No other file tests the platform. `posix` documents what Linux and macOS share.
"""

import sys

from granules.plugin.system.frames import current_frames as current_frames
from granules.plugin.system.keepalive import keep_alive as keep_alive
from granules.plugin.system.locks import MainLock as MainLock

if sys.platform == "win32":
    from granules.plugin.system.windows import *  # noqa: F403
elif sys.platform == "linux":
    from granules.plugin.system.linux import *  # noqa: F403
else:
    from granules.plugin.system.macos import *  # noqa: F403
