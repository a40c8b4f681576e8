"""On PYTHONPATH, this gives a Python on Linux the behaviour that macOS documents, nodes included.

Granules then runs on `system.macos`. Calls that reach the disk are logged in the file $SYNC_LOG.
"""

import builtins
import errno
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import sys
import time
from importlib.abc import MetaPathFinder
from importlib.util import spec_from_loader

for module, names in {
    fcntl: "F_SETSIG F_SETLEASE",
    mmap: "MADV_HUGEPAGE",
    os: "eventfd fdatasync memfd_create pidfd_open pipe2 posix_fallocate sched_getaffinity",
    select: "epoll",
    socket: "MSG_NOSIGNAL TCP_INFO TCP_KEEPIDLE TCP_USER_TIMEOUT",
    time: "pthread_getcpuclockid",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
        if name in getattr(module, "__all__", ()):
            module.__all__.remove(name)

fcntl.F_FULLFSYNC = 51
SO_NOSIGPIPE = 0x1022
readlink, real_open = os.readlink, builtins.open


def replaces(owner, name):
    def install(function):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: function(real, *args, **options))

    return install


def fail(code):
    raise OSError(code, os.strerror(code))


def target(descriptor):
    return readlink(f"/proc/self/fd/{descriptor}")


def log(call, descriptor):
    if path := os.environ.get("SYNC_LOG"):
        with real_open(path, "a") as file:
            print(call, target(descriptor), file=file)


@replaces(fcntl, "fcntl")
def _(real, descriptor, command, *rest):
    if command != fcntl.F_FULLFSYNC:
        return real(descriptor, command, *rest)
    if code := os.environ.get("FULLFSYNC_ERROR"):
        fail(getattr(errno, code))
    return log("F_FULLFSYNC", descriptor)


@replaces(os, "fsync")
def _(real, descriptor):
    log("fsync", descriptor)


@replaces(resource, "getrlimit")
def _(real, kind):
    soft, hard = real(kind)
    return soft, resource.RLIM_INFINITY if kind == resource.RLIMIT_NOFILE else hard


@replaces(resource, "setrlimit")
def _(real, kind, limits):
    if kind == resource.RLIMIT_NOFILE:
        if not 0 <= limits[0] <= 10240:
            raise ValueError("current limit exceeds maximum limit")
        _, hard = resource.prlimit(0, kind)
        limits = min(limits[0], hard), hard
    real(kind, limits)


@replaces(signal, "signal")
def _(real, number, handler):
    discarded = (number, handler) == (signal.SIGIO, signal.SIG_DFL)
    return real(number, signal.SIG_IGN if discarded else handler)


@replaces(socket.socket, "bind")
def _(real, sock, address):
    if sock.family == socket.AF_UNIX:
        if len(os.fsencode(address)) > 103:
            raise OSError("AF_UNIX path too long")
        if os.fsencode(address).startswith(b"\0"):
            fail(errno.ENOENT)
    real(sock, address)


quiet = set()  # the inodes of sockets that were given SO_NOSIGPIPE


@replaces(socket.socket, "setsockopt")
def _(real, sock, level, option, *value):
    if (level, option) == (socket.SOL_SOCKET, SO_NOSIGPIPE):
        return quiet.add(os.fstat(sock.fileno()).st_ino)
    return real(sock, level, option, *value)


@replaces(socket.socket, "send")
def _(real, sock, data, flags=0):
    return real(sock, data, flags | (0x4000 if os.fstat(sock.fileno()).st_ino in quiet else 0))


@replaces(os, "pwrite")
def _(real, descriptor, *rest):
    return fail(errno.ESPIPE) if target(descriptor)[:9] == "/dev/shm/" else real(descriptor, *rest)


def without_proc(real, path, *rest, **options):
    """psutil has its own way to learn these things on macOS."""
    ours = sys._getframe(2).f_globals.get("__name__", "").startswith("granules")
    if ours and str(path).startswith("/proc/"):
        fail(errno.ENOENT)
    return real(path, *rest, **options)


for owner, name in (builtins, "open"), (os, "open"), (os, "stat"), (os, "listdir"):
    replaces(owner, name)(without_proc)


class Finder(MetaPathFinder):
    """Puts `macos` in the place of `linux`. To change `sys.platform` would mislead libraries."""

    def find_spec(self, name, path, target=None):
        return spec_from_loader(name, self) if name == "granules.plugin.system.linux" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec("from granules.plugin.system.macos import *", vars(module))


sys.meta_path.insert(0, Finder())
