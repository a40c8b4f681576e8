"""The large buffers of calls. Each is copied once, into a block, and sent once to a node.

A buffer with the same bytes as a block that is still there is not copied at all. The largest blocks
are shared memory, which each call maps copy-on-write. That memory is filled again only when every
node has said that nothing maps it any more.
"""

from __future__ import annotations

import io
import os
import pickle
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, Final

from granules.host.cluster.members import Cluster
from granules.plugin.transport import Segment
from granules.wire.protocol.frames import DROP, KEEP

SHARED: Final = 512 << 10
"""From this size, mapping a block costs a call less than copying it."""

MOST_SEGMENTS: Final = 64
"""Each takes two descriptors. Further blocks are ordinary memory."""

FEW_SEGMENTS: Final = 3
FRESH_RATE: Final = 1.5e9
"""Bytes a second at which new memory fills. Past a few segments, one is awaited for that long."""

MOST_IDLE: Final = 8
IDLE: Final = 2.0
"""So many blocks that have repeated, and so many free segments, stay for so many seconds."""

STRIDE: Final = 64 << 10  # compared at a time, within the processor's cache


class Block:
    def __init__(self, number: int, memory: Segment | bytes, size: int, key: object) -> None:
        self.number, self.memory, self.size, self.key = number, memory, size, key
        self.ranks: set[int] = set()  # that have it
        self.lease: weakref.ref[Lease] | None = None
        self.repeats = False
        self.idle_since = 0.0

    def equals(self, view: memoryview) -> bool:
        """Comparing memoryviews would go byte by byte."""
        memory, starts = self.memory, range(0, self.size, STRIDE)
        return all(memory[at : at + STRIDE].startswith(view[at : at + STRIDE]) for at in starts)


class Lease:
    """A block stays while something refers to this. `needs` are those that its bytes name."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.needs: list[Lease] = []


def dumps(value: Any) -> tuple[bytes, list[Lease]]:
    """A pickle with the number of its block for each lease, and those leases."""
    leases: list[Lease] = []

    def reduce(lease: Lease) -> Any:
        leases.extend([lease, *lease.needs])
        return int, (lease.block.number,)

    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.dispatch_table = {Lease: reduce}
    pickler.dump(value)
    return file.getvalue(), leases


class Blocks:
    """`keep` may be interrupted anywhere, which at worst loses a segment to the collector."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._numbers = cluster, count()
        self._by_key: dict[object, Block] = {}
        self._dropped: deque[object] = deque(maxlen=MOST_IDLE)  # the latest keys
        self._idle: dict[Block, None] = {}
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._free: deque[tuple[Segment, float]] = deque(maxlen=MOST_IDLE)
        self._sweeping = False

    def keep(self, buffer: Any) -> Lease:
        """A block with the bytes that a buffer has now. It is called without the lock."""
        view = memoryview(buffer)
        key = len(view), view[:: len(view) // 61 + 1].tobytes(), view[-32:].tobytes()
        with self.cluster.lock:
            lease = self._lease(self._by_key[key]) if key in self._by_key else None
        if lease is not None and lease.block.equals(view):
            lease.block.repeats = True
            return lease
        block = Block(next(self._numbers), self._copy(view), len(view), key)
        with self.cluster.lock:
            lease, block.repeats = self._lease(block), key in self._dropped
            self._by_key[key] = block
        return lease

    def keep_apart(self, value: Any) -> Lease:
        """A block of its own for the pickle of a packed value."""
        data, needs = dumps(value)
        lease = self._lease(Block(next(self._numbers), data, len(data), None))
        lease.needs = needs
        return lease

    def send(self, rank: int, leases: list[Lease]) -> None:
        """Sends a node those that it lacks. It is called with the lock."""
        for lease in leases:
            if rank not in (block := lease.block).ranks:
                block.ranks.add(rank)
                self.cluster.send(rank, (KEEP, block.number, block.size), [block.memory])

    def clear(self) -> None:
        """The runtime has closed. Calls that something still refers to must hold no memory."""
        for block in self._by_key.values():
            block.memory = b""
        self._by_key.clear()
        self._idle.clear()
        self._free.clear()

    def _lease(self, block: Block) -> Lease:
        if block.lease is None or (lease := block.lease()) is None:
            lease = Lease(block)
            block.lease = weakref.ref(lease, partial(self._let_go, block))
        return lease

    def _copy(self, view: memoryview) -> Segment | bytes:
        if len(view) >= SHARED:
            with suppress(OSError):  # no room for shared memory, or no descriptor
                if (segment := self._segment(len(view))) is not None:
                    segment.fill(view)
                    return segment
        return view.tobytes()

    def _segment(self, size: int) -> Segment | None:
        cluster = self.cluster
        waits = len(self._segments) >= FEW_SEGMENTS and not cluster.is_current()
        with cluster.lock:
            cluster.lock.wait_for(lambda: self._free, size / FRESH_RATE if waits else 0)
            segment = self._take_free(size)
        if segment is None and len(self._segments) < MOST_SEGMENTS:
            self._segments.add(segment := cluster.transport.segment(size))
        return segment

    def _take_free(self, size: int) -> Segment | None:
        """One that is not much too large, as other transports would send the whole of it."""
        for entry in reversed(self._free):
            if size <= len(entry[0]) <= 2 * size:
                self._free.remove(entry)
                return entry[0]
        return None

    def _let_go(self, block: Block, _: object) -> None:
        # The collector may call this under the lock, so the rest is left to the pump.
        if self.cluster.closed:
            block.memory = b""
        elif os.getpid() == self.cluster.pid:
            self.cluster.later(partial(self._rest, block))

    def _rest(self, block: Block) -> None:
        with self.cluster.lock:
            self._idle.pop(block, None)
            if block.repeats and self._by_key.get(block.key) is block:
                self._idle[block], block.idle_since = None, monotonic()
                self._sweep_later()
                if len(self._idle) > MOST_IDLE:
                    self._drop(next(iter(self._idle)))
            else:
                self._drop(block)

    def _drop(self, block: Block) -> None:
        self._idle.pop(block, None)
        if block.lease is None or block.lease() is not None:  # gone already, or in use again
            return
        if self._by_key.get(block.key) is block:
            del self._by_key[block.key]
            self._dropped.append(block.key)
        cluster, memory, block.memory, block.lease = self.cluster, block.memory, b"", None
        answers: list[object] = []

        def answered(unmapped: object, _: object) -> None:
            answers.append(unmapped)
            if len(answers) == len(block.ranks) and all(answers) and isinstance(memory, Segment):
                self._free.append((memory, monotonic()))
                self._sweep_later()
                cluster.lock.notify_all()

        for rank in block.ranks:
            ticket = next(cluster.tickets) if isinstance(memory, Segment) else None
            if ticket is not None:
                cluster.expect(rank, answered, ticket)
            cluster.send(rank, (DROP, block.number, ticket))

    def _sweep_later(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            self.cluster.at(monotonic() + IDLE / 2, self._sweep)

    def _sweep(self) -> None:
        self._sweeping, long_ago = False, monotonic() - IDLE
        while self._free and self._free[0][1] < long_ago:
            self._free.popleft()
        for block in [block for block in self._idle if block.idle_since < long_ago]:
            self._drop(block)
        if self._free or self._idle:
            self._sweep_later()
