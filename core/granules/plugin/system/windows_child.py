"""A child process that dies with this one. `posix_child` documents the class.

It is put in a job object, which its own children join. This process holds the only handle to the
job, and Windows kills all in it when that closes. A new process group does not get Ctrl-C.
"""

import sys

assert sys.platform == "win32"

import _winapi  # noqa: E402
import ctypes  # noqa: E402
import subprocess  # noqa: E402
from collections.abc import Mapping, Sequence  # noqa: E402
from ctypes import c_int64, c_size_t, c_uint32, c_void_p  # noqa: E402
from typing import Final  # noqa: E402

_EXTENDED_LIMITS: Final = 9
_KILL_ON_JOB_CLOSE: Final = 0x2000
_FIRST_CRASH: Final = 0xC0000000  # the statuses from here on are the system's own

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = c_void_p


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
    )


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("basic", _BasicLimits), ("counters", c_int64 * 6), ("memory", c_size_t * 4))


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Child:
    prelude = ""

    def __init__(self, command: Sequence[str], title: str, variables: Mapping[str, str]) -> None:
        if sys.prefix != sys.base_prefix and not getattr(sys, "frozen", False):
            # A venv's python.exe only starts the real one, which would have another process id,
            # and could begin before the job holds it. The variable keeps the real one in the venv.
            variables = {**variables, "__PYVENV_LAUNCHER__": command[0]}
            command = [vars(sys)["_base_executable"], *command[1:]]
        self._jobs = [_checked(_kernel.CreateJobObjectW(None, None))]  # until it is closed
        job, limits = c_void_p(self._jobs[0]), _Limits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE))
        try:
            given = ctypes.byref(limits), ctypes.sizeof(limits)
            _checked(_kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, *given))
            self.process = subprocess.Popen(
                [*command, title],
                stdin=subprocess.PIPE,
                env=variables,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            self._join(job)
        except BaseException:
            self.close()
            raise

    def kill(self) -> None:
        self.process.kill()  # first, as closing the job would give it the status 0
        self.close()

    @staticmethod
    def describe(status: int) -> str:
        if status >= _FIRST_CRASH:
            return f"crashed with status 0x{status:08X}"
        return f"exited with status {status}"

    def stacks(self) -> str | None:
        """No signal can ask for them."""
        return None

    def close(self) -> None:
        try:
            job = self._jobs.pop()
        except IndexError:
            return
        _winapi.CloseHandle(job)

    def _join(self, job: c_void_p) -> None:
        try:
            _checked(_kernel.AssignProcessToJobObject(job, c_void_p(vars(self.process)["_handle"])))
        except OSError:
            if self.process.poll() is None:  # if it has ended, its status says more
                with self.process:
                    self.process.kill()
                raise
