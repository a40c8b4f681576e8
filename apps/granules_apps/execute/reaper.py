"""A small process that runs one command at a time, and lets nothing that it started outlive it.

A command cannot stay in its node's process group, since a timeout must end all its processes and
no others. Outside that group, it would survive a killed node. So the reaper is outside too, and the
node holds the only writing end of its standard input: however the node ends, the reaper sees that,
and clears up. On Linux it adopts orphans, and so also finds those that left the command's group.

It is run as a script, with only built-in modules, to start quickly. It reads `(arguments, folder,
timeout)` and writes `(failure, stdout, stderr)` with `marshal`, where `failure` is "" for success.
"""

import ctypes
import marshal
import os
import select
import signal
import sys
import time

PR_SET_CHILD_SUBREAPER = 36
ENVIRONMENT = dict(os.environb)  # which is far quicker to pass on than os.environ


def serve() -> None:
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        while True:
            arguments, folder, timeout = marshal.load(sys.stdin.buffer)
            marshal.dump(_run(arguments, folder, timeout, signals), sys.stdout.buffer)
            sys.stdout.buffer.flush()
    except (EOFError, BrokenPipeError):
        os._exit(0)


def _run(
    arguments: list[str], folder: str, timeout: float | None, signals: int
) -> tuple[str, bytearray, bytearray]:
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    output = {out: bytearray(), err: bytearray()}
    pid = None
    try:
        os.chdir(folder)
        pid = os.posix_spawnp(
            arguments[0],
            arguments,
            ENVIRONMENT,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, out_end, 1),
                (os.POSIX_SPAWN_DUP2, err_end, 2),
            ],
            setpgroup=0,
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
        )
        failure = _attend(pid, timeout, output, signals)
    except OSError as error:
        failure = f"cannot run {arguments[0]}: {error.strerror}"
    finally:
        if pid is not None:
            _clear_up(pid)
    for pipe, data in output.items():
        while select.select([pipe], [], [], 0)[0]:
            data += os.read(pipe, 1 << 16)
    for pipe in out, out_end, err, err_end:
        os.close(pipe)
    return failure, output[out], output[err]


def _attend(pid: int, timeout: float | None, output: dict[int, bytearray], signals: int) -> str:
    """Collects output until the command ends. The reaper keeps the pipes open, so they never do."""
    deadline = time.monotonic() + (timeout or float("inf"))
    while (left := deadline - time.monotonic()) > 0:
        for pipe in select.select([0, signals, *output], [], [], min(left, 3600))[0]:
            data = os.read(pipe, 1 << 16)
            if pipe == 0:
                raise EOFError
            if pipe != signals:
                output[pipe] += data
                continue
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == pid:
                    return _describe(os.waitstatus_to_exitcode(ended[1]))
    return f"timed out after {timeout:g} s"


def _describe(status: int) -> str:
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}" if status else ""


def _clear_up(group: int) -> None:
    _kill(-group)
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    _kill(child)
                time.sleep(0.001)
    except ChildProcessError:  # none is left
        pass


def _kill(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else []):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):  # it has just ended
            continue
    return found


if __name__ == "__main__":
    serve()
