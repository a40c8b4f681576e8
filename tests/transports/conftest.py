"""Ray and MPI listen and call further than loopback, so they run where there is nothing else."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] * bool(os.name == "posix" and os.geteuid())

# It is process 1 in there: it brings `lo` up, collects orphans, and takes the rest with it.
# A killed MPI job leaves files in /dev/shm that are named after pids, which repeat in there.
FIRST = """
import fcntl, os, socket, struct, subprocess, sys
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
with socket.socket() as sock:
    fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
while (ended := os.wait())[0] != child:
    pass
sys.exit(os.waitstatus_to_exitcode(ended[1]))
"""


@pytest.fixture
def isolated():
    """Runs a command in a network namespace that has only `lo`, with a home of its own."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("a network namespace cannot be made here")
    with tempfile.TemporaryDirectory() as home:  # short, for the names of Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {name: v for name, v in os.environ.items() if not name.startswith("RAY_")}
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # or a busy machine starves them
        }

        def run(*command, cwd=home, **variables):  # in the checkout, that would hide a build
            return subprocess.run(
                [*UNSHARE, sys.executable, "-c", FIRST, *map(str, command)],
                cwd=cwd,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )

        yield run


@pytest.fixture(scope="module")
def loopback_only():
    """For the tests that run inside: they do not start anywhere else."""
    import socket

    if [name for _, name in socket.if_nameindex()] != ["lo"] or "RAY_TMPDIR" not in os.environ:
        pytest.skip("these run only in the namespace that their test file sets up")
