"""Counting words, as `str.split` gives them, in much text.

Text is piled up as UTF-8, and counted a pile at a time. pyarrow does that without making an object
of each word. Where it is missing, or not worth its import, a `Counter` does.
"""

from __future__ import annotations

import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import groupby, repeat
from operator import add, itemgetter
from typing import Any, NamedTuple

PILE = 16 << 20  # bytes, which are also enough to be worth the import of pyarrow
GROWTH = 8  # a pile is this many times the different words, since each count goes over those again
SLICE = 128 << 10  # bytes that are split at once, in the cache

WIDE_SPACES = (
    "\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u2028\u2029"
    "\u202f\u205f\u3000"
)
"""Where `str.split` splits, beyond ASCII."""

_WIDE_BY_FIRST_BYTE = {
    first: list(spaces) for first, spaces in groupby(map(str.encode, WIDE_SPACES), itemgetter(0))
}
_SPACE = re.compile(rb"\s")


class Counts(NamedTuple):
    """Different words, in UTF-8 and each with a space after it, and how often each occurs."""

    words: bytes
    numbers: array[int]

    def add_to(self, counter: Counter[str]) -> None:
        words = _split(self.words)
        numbers: Iterable[int] = self.numbers
        if counter:
            numbers = map(add, numbers, map(counter.get, words, repeat(0)))
        dict.update(counter, zip(words, numbers, strict=True))  # Counter's own loops in Python


class Tally:
    """`counted` lags behind what was added, until `count` is called."""

    def __init__(self) -> None:
        self.counted = Counts(b"", array("q"))
        self._pile = bytearray()

    def add(self, text: str) -> None:
        self._pile += text.encode(errors="surrogatepass")
        self._pile += b" "
        if len(self._pile) >= max(PILE, GROWTH * len(self.counted.words)):
            load_arrow()
            self.count()

    def count(self) -> Counts:
        if self._pile:
            count = _count_with_arrow if "pyarrow.compute" in sys.modules else _count_with_counter
            self.counted, self._pile = count(self.counted, self._pile), bytearray()
        return self.counted

    def __getstate__(self) -> dict[str, Any]:
        """Its form in a checkpoint, which knows a word count by that of an empty tally."""
        words, numbers = self.count()
        counts: Counter[bytes] = Counter()
        dict.update(counts, zip(words.split(b" "), numbers, strict=False))
        return {"_counts": counts, "_seen": 0, "_piled": 0, "_pile": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        counts = Counter(state["_counts"])
        # Format 1 has short words in arrays too: in the top bytes of a number, above their length.
        for code, number in Counter(c for codes in state["_pile"] for c in codes.tolist()).items():
            counts[code.to_bytes(8, "little")[8 - (code & 7) :]] += number
        self.counted = Counts(b" ".join([*counts, b""]), array("q", counts.values()))
        self._pile = bytearray()


def load_arrow() -> None:
    """From now on this process counts with pyarrow, if that is installed."""
    with suppress(ModuleNotFoundError):
        import_module("pyarrow.compute")


def _count_with_counter(known: Counts, pile: bytearray) -> Counts:
    counter: Counter[str] = Counter()
    known.add_to(counter)
    for part in _slices(pile):
        counter.update(_split(pile[part]))
    words = " ".join([*counter, ""]).encode(errors="surrogatepass")
    return Counts(words, array("q", counter.values()))


def _count_with_arrow(known: Counts, pile: bytearray) -> Counts:
    import numpy as np
    import pyarrow as pa

    from granules_plugins.datasets.tables.lists import bytes_of, numbers_of

    texts = bytearray(known.words), pile
    parts = [_as_words(text, part) for text in texts for part in _slices(text)]
    words, numbers = pa.chunked_array(parts).value_counts().flatten()
    (text, offsets), counts = bytes_of(words), numbers_of(numbers, np.int64).copy()
    assert text.startswith(known.words), "pyarrow keeps values in the order in which it met them"
    counts[: len(known.numbers)] += np.frombuffer(known.numbers, np.int64) - 1
    for empty in np.flatnonzero(np.diff(offsets) == 1):  # the one word between two spaces
        text = text[: offsets[empty]] + text[offsets[empty + 1] :]
        counts = np.delete(counts, empty)
    return Counts(text, array("q", counts.tobytes()))


def _as_words(text: bytearray, part: slice) -> Any:
    """An Arrow array over part of a text, which is cut after each space and not copied.

    All white space in that part becomes plain spaces. pyarrow's own splitting costs far more.
    """
    import numpy as np
    import pyarrow as pa

    codes = np.frombuffer(text, np.uint8)[part]
    for first, spaces in _WIDE_BY_FIRST_BYTE.items():
        if text.find(first, part.start, part.stop) >= 0:
            at, size = np.flatnonzero(codes == first), len(spaces[0])
            letters = sum(codes[at + n].astype(np.int32) << 8 * (size - 1 - n) for n in range(size))
            at = at[np.isin(letters, list(map(int.from_bytes, spaces)))]
            codes[at[:, None] + np.arange(size)] = 32
    ends = np.flatnonzero(codes <= 32)
    low = codes.take(ends)
    if not (is_space := (low >= 28) | (low - np.uint8(9) < 5)).all():
        ends = ends[is_space]
    codes[ends] = 32
    offsets = np.zeros(len(ends) + 1, np.int64)
    np.add(ends, 1, out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(codes)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends), buffers)


def _slices(text: bytearray) -> Iterator[slice]:
    """Parts that each end with white space, as the text does."""
    start = 0
    while start < len(text):
        space = _SPACE.search(text, start + SLICE)
        yield slice(start, start := space.end() if space else len(text))


def _split(text: bytes | bytearray) -> list[str]:
    return text.decode(errors="surrogatepass").split()
