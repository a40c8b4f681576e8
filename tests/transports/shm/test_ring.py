from collections import deque
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules.plugin import Segment
from granules_transports.shm.ring import FRAME, HEAD, LONGEST, PIECE, SIZE, Ring

NOISE = Random(0).randbytes(2 * LONGEST)


class Pair:
    """Both sides of a ring, and the records that should be in it."""

    def __init__(self):
        segment = Segment.create(SIZE)
        self.writer, self.reader = Ring(segment), Ring(segment)
        self.waiting = deque()
        self.written = 0

    def write(self, length):
        start = self.written * 37 % LONGEST
        record = (FRAME, HEAD, PIECE)[self.written % 3], NOISE[start : start + length]
        if not self.writer.write(*record):
            # A record may be lost to the wrap at the end, and another to the gap before the reader.
            assert sum(len(data) + 16 for _, data in self.waiting) > SIZE - 3 * LONGEST
            return False
        self.written += 1
        self.waiting.append(record)
        return True

    def read(self):
        while self.reader.words[self.reader.at]:
            if (record := self.reader.read())[0]:
                assert record == self.waiting.popleft()
                return True
        assert not self.waiting
        return False


lengths = st.integers(0, 40) | st.integers(0, LONGEST) | st.integers(LONGEST - 300, LONGEST)


@settings(max_examples=25)
@given(st.lists(st.tuples(lengths, st.integers(0, 12), st.integers(0, 12)), min_size=1))
def test_records_come_out_as_they_went_in_over_many_laps(bursts):
    pair = Pair()
    for length, writes, reads in [*bursts, (LONGEST, 3, 3)] * 8:
        for _ in range(writes):
            pair.write(length)
        for _ in range(reads):
            pair.read()
    while pair.read():
        pass
    assert pair.reader.lap == pair.writer.lap > 0


@pytest.mark.parametrize("gap", range(6))
@pytest.mark.parametrize("length", [0, 1, 8, 9, 24, LONGEST])
def test_a_record_near_the_last_word_is_whole(gap, length):
    pair = Pair()
    while words := SIZE // 8 - 1 - gap - pair.writer.at:
        assert pair.write(min(8 * (words - 1), LONGEST))
        assert pair.read()
    for _ in range(7):
        assert pair.write(length)
    assert [pair.read() for _ in range(8)] == [True] * 7 + [False]
    assert pair.reader.lap > 0


@pytest.mark.parametrize("length", [100, 4088, LONGEST])
def test_a_full_ring_refuses_records_and_overwrites_none(length):
    pair = Pair()
    while pair.written * length < 3 * SIZE:
        while pair.write(length):
            assert len(pair.waiting) * length < SIZE
        for _ in range(len(pair.waiting) // 3):
            assert pair.read()
