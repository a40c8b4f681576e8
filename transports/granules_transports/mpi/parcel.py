"""Packs a frame and its buffers into one block of memory, for one MPI message.

    | parts: 8 | each part's length: 8 | frame | buffers, each aligned |

A `Segment` for a process of the same machine is lent: its length is given as -1, and in its place
stands where /proc has it. The sender keeps it open until the receiver has mapped it.
"""

import os
import struct
from collections.abc import Sequence
from typing import Any, Final

from granules.plugin import Segment
from granules_transports.framing import Spares

_LOAN: Final = struct.Struct("<qq")  # a pid and a descriptor


def lend(segment: Segment) -> bytes:
    return _LOAN.pack(os.getpid(), segment.fd)


def path(loan: Any) -> str:
    return "/proc/{}/fd/{}".format(*_LOAN.unpack(loan))


def borrow(loan: Any) -> Segment:
    return Segment(os.open(path(loan), os.O_RDWR))


def wrap(
    frame: bytes, buffers: Sequence[Any], spares: Spares, near: bool
) -> tuple[Any, list[Segment]]:
    """A copy of it all, and the segments that were lent instead."""
    parts, lengths, lent = [memoryview(frame)], [len(frame)], []
    for buffer in buffers:
        if near and isinstance(buffer, Segment):
            lent.append(buffer)
            parts.append(memoryview(lend(buffer)))
            lengths.append(-1)
        else:
            parts.append(memoryview(buffer).cast("B"))
            lengths.append(len(parts[-1]))
    at = _aligned(8 + 8 * len(parts))
    body = spares.take(at + sum(_aligned(len(part)) for part in parts))
    struct.pack_into(f"<q{len(parts)}q", body, 0, len(parts), *lengths)
    for part in parts:
        body[at : at + len(part)] = part
        at += _aligned(len(part))
    return body, lent


def unwrap(block: bytes | memoryview) -> tuple[bytes, list[Any]]:
    body = memoryview(bytearray(block)) if isinstance(block, bytes) else block
    (count,) = struct.unpack_from("<q", body)
    at, parts = _aligned(8 + 8 * count), list[Any]()
    for length in struct.unpack_from(f"<{count}q", body, 8):
        part = body[at : at + (_LOAN.size if length < 0 else length)]
        parts.append(borrow(part) if length < 0 else part)
        at += _aligned(len(part))
    return bytes(parts[0]), parts[1:]


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
