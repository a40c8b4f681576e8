"""A ring of records in shared memory, with one writer and one reader.

    word 0         the reader's position, counted over all laps
    word 1         how many segments the reader has opened by name
    word 8         1 while the reader sleeps, and wants a byte on the link's socket
    words 16..23   1 for each bulk slot that is in use
    words 32..     records:   | length << 2 | kind |  bytes, padded to a word  | 0 |
                                                                                 ^ the next header

The writer stores a record's bytes and a zero after them, and its header last. The reader polls the
one word where the next header will appear. Neither ever waits for the other, so either can be
killed at any moment.

x86 keeps stores in order, and other processors do not. Python has no fence, but releasing a lock
and acquiring it again is one, and the lock need not be shared: on ARM nothing earlier passes a
release, nothing later passes an acquire, and an acquire does not pass the release before it.

    store           its fence, before it             the other side's, after its load
    a header        the bytes and the zero are in    it reads the bytes no sooner
    a wrap          the first word is zero           it reads the first word no sooner
    the position    the bytes have been copied out   it overwrites them no sooner
    a slot's 0      the slot's last use is over      it fills the slot no sooner

A slot's 1 and its bytes are published by the header of the record that names it. Word 1 guards no
bytes, and follows the system call that it tells of.
"""

import mmap
import threading
from typing import Final

from granules.plugin import Segment, system

SIZE: Final = 1 << 20
LONGEST: Final = SIZE // 8
SLOTS: Final = 8

READ: Final = 0
OPENED: Final = 1
ASLEEP: Final = 8
SLOT: Final = 16

FRAME: Final = 1
HEAD: Final = 2
PIECE: Final = 3
_WRAP: Final = 4  # the header of an empty record of no kind: go on at the first word

_FIRST: Final = 32
_WORDS: Final = SIZE // 8
ORDERED: Final = system.ORDERED


def mapping(segment: Segment) -> mmap.mmap:
    """A plain one, which keeps the memory after the segment has gone."""
    memory: mmap.mmap = system.map_memory(mmap.mmap, segment.fd, len(segment))
    return memory


def fence() -> None:
    """Its lock is its own, so a finalizer may call it in the middle of another."""
    lock = threading.Lock()
    with lock:
        pass
    with lock:
        pass


class Ring:
    """One side's view of the memory. `at` is the word of the next header."""

    __slots__ = ("at", "lap", "lock", "memory", "stop", "words")

    def __init__(self, segment: Segment) -> None:
        self.memory = mapping(segment)
        self.words = memoryview(self.memory).cast("q")
        self.lock = threading.Lock()
        self.at, self.lap = _FIRST, 0
        self.stop = _WORDS  # the writer knows of room up to here

    def write(self, kind: int, data: bytes | memoryview) -> bool:
        """Adds a record of at most `LONGEST` bytes, if there is room."""
        length = len(data)
        at = self.at
        end = at + (length + 15 >> 3)
        if end >= self.stop:
            if not self._find_room(end - at):
                return False
            at, end = self.at, self.at + end - at
        start = at + 1 << 3
        self.memory[start : start + length] = data
        words = self.words
        words[end] = 0
        if not ORDERED:
            fence()
        words[at] = length << 2 | kind
        self.at = end
        # The reader raises its flag and then looks for a record; the writer has stored a record and
        # will look for the flag. With a fence on both sides, at least one sees the other.
        with self.lock:
            pass
        if not ORDERED:
            fence()
        return True

    def _find_room(self, need: int) -> bool:
        free_to = self.words[READ] + _WORDS - self.lap
        fence()
        if self.at + need >= _WORDS:
            if _FIRST + need >= free_to - _WORDS:
                return False
            self.words[_FIRST] = 0
            fence()
            self.words[self.at] = _WRAP
            self.at, self.lap, free_to = _FIRST, self.lap + _WORDS, free_to - _WORDS
        self.stop = min(free_to, _WORDS)
        return self.at + need < self.stop

    def read_frame(self) -> bytes | None:
        """The next record, if it is a whole frame and this processor needs no fence."""
        at, words = self.at, self.words
        header = words[at]
        if header & 3 != FRAME or not ORDERED:
            return None
        start = at + 1 << 3
        end = start + (header >> 2)
        frame = self.memory[start:end]
        self.at = at = end + 7 >> 3
        words[READ] = self.lap + at
        return frame

    def read(self) -> tuple[int, bytes]:
        """The kind and bytes of the next record, once its header is there. Kind 0 is no record."""
        at, words = self.at, self.words
        header = words[at]
        if not ORDERED:
            fence()
        if header == _WRAP:
            self.at, self.lap = _FIRST, self.lap + _WORDS
            return 0, b""
        length = header >> 2
        start = at + 1 << 3
        data = self.memory[start : start + length]
        if not ORDERED:
            fence()
        self.at = at = at + (length + 15 >> 3)
        words[READ] = self.lap + at
        return header & 3, data
