"""Files and standard streams on Windows. `posix` documents these.

Windows refuses to rename or remove a file unless all who have it open allowed that, which `open`
does not. Virus scanners and indexers open each new file for a moment, so a refusal is tried again.
"""

import sys

assert sys.platform == "win32"

import _winapi  # noqa: E402
import errno  # noqa: E402
import io  # noqa: E402
import msvcrt  # noqa: E402
import os  # noqa: E402
import stat  # noqa: E402
import struct  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable, Iterator  # noqa: E402
from contextlib import contextmanager, suppress  # noqa: E402
from functools import cache, lru_cache  # noqa: E402
from typing import Any, Final, TypeVar  # noqa: E402

from granules.plugin.system.locks import MainLock  # noqa: E402

_T = TypeVar("_T")

NONBLOCKING: Final = 0
OPEN_HOLDS_NAME: Final = True

_PATIENCE: Final = 3.0  # seconds for which a file that another program holds is tried
_SHARE_ALL: Final = 7  # reading, writing, and renaming or removing
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_DELETE, _FOLDERS_TOO = 0x10000, 0x02000000
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32
_FILE_RENAME_INFO_EX, _REPLACE_AS_POSIX = 22, 3
_LOCKED_BYTE: Final = 1 << 43  # nobody else can read what is locked, so that lies past the end
_FOLDER_OR_LINK: Final = stat.FILE_ATTRIBUTE_DIRECTORY | stat.FILE_ATTRIBUTE_REPARSE_POINT
_TICK: Final = 0.05  # seconds in which a second change may not move a folder's time
_ATTRIBUTES: Final = struct.Struct("I8s8x16s")  # flags, creation, last write and size; not last use

_seeking = MainLock()


def is_held(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.winerror == _SHARING_VIOLATION


def patiently(act: Callable[[], _T]) -> _T:
    deadline, pause = time.monotonic() + _PATIENCE, 0.001
    while True:
        try:
            return act()
        except PermissionError as error:
            if not is_held(error) or time.monotonic() > deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.05))


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o777) -> int:
    writes, creates = flags & (os.O_WRONLY | os.O_RDWR), flags & os.O_CREAT
    access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if writes else 0)
    how = _OPEN_EXISTING if not creates else _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS

    def create() -> int:
        return _create(os.fspath(path), access, how, 0 if writes else _FOLDERS_TOO)

    handle = patiently(create) if writes else create()
    descriptor = msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
    if flags & os.O_TRUNC:
        os.ftruncate(descriptor, 0)
    return descriptor


def _create(path: str, access: int, how: int, flags: int) -> int:
    """Before Python 3.13, `_winapi.CreateFile` garbles a name that is not ASCII."""
    handle = _kernel().CreateFileW(path, access, _SHARE_ALL, None, how, flags, None)
    if handle == -1:
        import ctypes

        code = ctypes.get_last_error()
        raise OSError(0, ctypes.FormatError(code).rstrip("."), path, code)
    return int(handle)


@cache
def _kernel() -> Any:
    import ctypes

    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    handle, word, pointer = ctypes.c_ssize_t, ctypes.c_uint32, ctypes.c_void_p
    kernel.CreateFileW.restype = handle
    kernel.CreateFileW.argtypes = ctypes.c_wchar_p, word, word, pointer, word, word, pointer
    kernel.SetFileInformationByHandle.argtypes = handle, word, pointer, word
    kernel.GetFileAttributesExW.argtypes = ctypes.c_wchar_p, word, pointer
    kernel.GetConsoleMode.argtypes = handle, pointer
    kernel.SetConsoleMode.argtypes = handle, word
    return kernel


def replace(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    def attempt() -> None:
        try:
            os.replace(old, new)
        except PermissionError as error:
            if error.winerror != _ACCESS_DENIED:
                raise
            if os.path.exists(new) and (os.path.isdir(new) or not os.access(new, os.W_OK)):
                raise
            if not _replace_open(os.fspath(old), os.path.abspath(new)):
                cause = "Another program has it open, or its folder may not be changed"
                raise OSError(0, cause, os.fspath(new), _SHARING_VIOLATION) from None

    patiently(attempt)


def _replace_open(old: str, new: str) -> bool:
    """Since Windows 10, NTFS can replace a file that was opened as `open_file` does it."""
    name = new.encode("utf-16-le", "surrogatepass")
    request = struct.pack("IPI", _REPLACE_AS_POSIX, 0, len(name)) + name + bytes(8)
    handle = _create(old, _DELETE, _OPEN_EXISTING, _FOLDERS_TOO)
    try:
        rename = _kernel().SetFileInformationByHandle
        return bool(rename(handle, _FILE_RENAME_INFO_EX, request, len(request)))
    finally:
        _winapi.CloseHandle(handle)


def remove(path: str | os.PathLike[str]) -> None:
    """A removed file may keep its name until it is closed, so it is first given another."""
    aside = os.path.join(os.path.dirname(path), f".granules-{os.urandom(6).hex()}")
    patiently(lambda: os.rename(path, aside))
    patiently(lambda: os.unlink(aside))


@contextmanager
def _at(descriptor: int, offset: int) -> Iterator[None]:
    with _seeking:
        before = os.lseek(descriptor, 0, os.SEEK_CUR)
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            yield
        finally:
            os.lseek(descriptor, before, os.SEEK_SET)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    with _at(descriptor, offset):
        return os.read(descriptor, size)


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    """It passes by the C library, which would append."""
    with _at(descriptor, offset):
        return _winapi.WriteFile(msvcrt.get_osfhandle(descriptor), data)[0]


def overwrite_start(descriptor: int, data: bytes) -> None:
    write_at(descriptor, data, 0)


def next_data(descriptor: int, offset: int) -> int:
    return offset


sync = os.fsync


def sync_path(path: str | os.PathLike[str]) -> None:
    """A folder cannot be synced. NTFS logs its entries in order."""
    if not os.path.isdir(path):
        descriptor = open_file(path, os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def try_lock(descriptor: int, by_process: bool = False) -> bool:
    try:
        with _at(descriptor, _LOCKED_BYTE):
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    return True


def is_locked(descriptor: int) -> bool:
    """Windows tells only by letting the lock be taken, so this holds it for a moment."""
    if not try_lock(descriptor):
        return True
    with _at(descriptor, _LOCKED_BYTE):
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
    return False


def is_foreign(descriptor: int) -> bool:
    return False


def status(file: str | int) -> os.stat_result:
    """`os.stat` opens a file, and for that moment nobody can rename another onto it.

    So it is called again only if the file has changed, or its folder, which may have a new one.
    """
    if isinstance(file, str) and (attributes := _plain_attributes(file)):
        changed = os.stat(os.path.dirname(file) or os.curdir).st_mtime
        if abs(time.time() - changed) > _TICK:
            return _remembered(file, attributes, changed)
    return os.stat(file)


@lru_cache(4096)
def _remembered(path: str, *state: object) -> os.stat_result:
    return os.stat(path)


def _plain_attributes(path: str) -> object:
    """What Windows tells of a file without opening it. None unless it is a plain one."""
    import ctypes

    found = ctypes.create_string_buffer(_ATTRIBUTES.size)
    if not _kernel().GetFileAttributesExW(path, 0, found):
        return None
    attributes = _ATTRIBUTES.unpack(found.raw)
    return None if attributes[0] & _FOLDER_OR_LINK else attributes


def is_hidden(found: os.stat_result) -> bool:
    return bool(found.st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN)


def copy_owner(old: os.stat_result, path: str) -> None:
    """A new file has its folder's permissions."""


def identity(descriptor: int) -> tuple[int, int]:
    """NTFS counts a number's reuse in its top bits. The time of creation may change on a rename."""
    number = os.fstat(descriptor).st_ino
    return number, number >> 48


def changed_ns(found: os.stat_result) -> int:
    """`st_ctime` is the time of creation for a path, and may be another for a descriptor."""
    return found.st_mtime_ns


def being_written(descriptor: int) -> bool | None:
    """To find out, it would have to keep writers out for a moment, and they would fail."""
    return None


def prepare_output() -> None:
    for stream in sys.stdout, sys.stderr:
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if stream.isatty():
            with suppress(OSError):
                _allow_escapes(msvcrt.get_osfhandle(stream.fileno()))
        elif "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")


def _allow_escapes(console: int) -> None:
    import ctypes

    mode = ctypes.c_uint32()
    if _kernel().GetConsoleMode(console, ctypes.byref(mode)):
        _kernel().SetConsoleMode(console, mode.value | 4)  # ENABLE_VIRTUAL_TERMINAL_PROCESSING


def is_broken_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL)
