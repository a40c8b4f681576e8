"""Packs a frame and its buffers into one block of memory, for one MPI message.

    | parts: 8 | each part's length: 8 | frame | buffers, each aligned |

A `Segment` for a process of the same machine is lent: a note of where to find it stands in its
place, with a negative length. The sender keeps it open until the receiver has mapped it.
"""

import marshal
import struct
from collections.abc import Sequence
from typing import Any

from granules.plugin import Segment, system
from granules_transports.framing import Spares


def lend(segment: Segment) -> bytes:
    return marshal.dumps((system.locate_memory(segment.fd), len(segment)))


def borrow(loan: Any) -> Segment:
    location, size = marshal.loads(loan)
    return Segment(system.find_memory(location), size)


def wrap(
    frame: bytes, buffers: Sequence[Any], spares: Spares, near: bool
) -> tuple[Any, list[Segment]]:
    """A copy of it all, and the segments that were lent instead."""
    parts, lengths, lent = [memoryview(frame)], [len(frame)], []
    for buffer in buffers:
        if near and isinstance(buffer, Segment):
            lent.append(buffer)
            parts.append(memoryview(lend(buffer)))
            lengths.append(-len(parts[-1]))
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
        part = body[at : at + abs(length)]
        parts.append(borrow(part) if length < 0 else part)
        at += _aligned(len(part))
    return bytes(parts[0]), parts[1:]


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
