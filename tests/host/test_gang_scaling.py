"""What one member does in a large all-reduce, counted for small gangs and large ones."""

import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from granules import Runtime
from granules.node.gang.reduce import OPS
from granules_transports.inproc import InprocTransport

BYTES = 2 << 20


@pytest.fixture
def sent(monkeypatch):
    """The bytes that each rank has sent."""
    volume, send = Counter(), InprocTransport.send

    def counted(self, rank, frame, buffers=()):
        volume[self.rank] += len(frame) + sum(map(len, buffers))
        send(self, rank, frame, buffers)

    monkeypatch.setattr(InprocTransport, "send", counted)
    return volume


class Summer:
    def setup(self, ctx):
        self.mine, self.total = np.ones(BYTES // 8), np.empty(BYTES // 8)
        ctx.sync()

    def reduce(self, ctx):
        """Gives its steps on the board, each of which copies at most a slot in and one out."""
        island = ctx._player.island
        before = island and island.board.step
        ctx.allreduce(self.mine, out=self.total)
        assert self.total[0] == self.total[-1] == ctx.size
        return island and (island.board.step - before, island.board.slot)


@pytest.mark.parametrize("size", [2, 3, 8, 32])
def test_on_a_board_steps_and_bytes_do_not_grow_with_the_gang(monkeypatch, size):
    calls, folded = Counter(), Counter()

    def add(a, b, out=None):
        calls[threading.get_ident()] += 1
        folded[threading.get_ident()] += a.nbytes
        return np.add(a, b, out=out)

    monkeypatch.setattr(OPS["sum"], "found", add)
    with Runtime(nodes=2, transport="inproc") as rt, rt.gang(Summer(), size) as gang:
        tracemalloc.start()
        try:
            ((steps, slot),) = set(gang.call("reduce"))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert steps * slot <= BYTES + slot
    assert len(folded) == size
    assert max(folded.values()) <= BYTES
    assert max(calls.values()) <= steps * size.bit_length()  # one for each level of the tree
    assert peak <= size * BYTES / 8


@pytest.mark.parametrize("size", [2, 4, 12])
def test_between_islands_a_node_sends_the_array_less_than_twice(monkeypatch, sent, size):
    monkeypatch.setattr(InprocTransport, "board", staticmethod(lambda address: None))
    with Runtime(nodes=size, transport="inproc") as rt, rt.gang(Summer(), size) as gang:
        sent.clear()
        gang.call("reduce")
        volumes = [volume for rank, volume in sent.items() if rank]
    assert len(volumes) == size
    assert BYTES <= min(volumes) <= max(volumes) < 2 * BYTES
