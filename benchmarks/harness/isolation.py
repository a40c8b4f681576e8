"""The peers listen and call further than loopback by default, so they get their own network."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_SET_FLAGS, _UP = 0x8914, 1


def isolate():
    """Runs this command again in a network namespace that has only `lo`, unless it is in one."""
    if "GRANULES_BENCH_ISOLATED" in os.environ:
        with socket.socket() as sock:
            fcntl.ioctl(sock, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"]).returncode:
        sys.exit("the benchmarks need Linux, and leave to make a network namespace")
    os.environ["GRANULES_BENCH_ISOLATED"] = "1"
    os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])


def require_isolation():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this contender runs only through `python -m benchmarks`, which isolates it")
