"""Counting words, as `str.split` gives them, in much text."""

from collections import Counter
from typing import Any

OTHER_SPACES = (
    "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009"
    "\u200a\u2028\u2029\u202f\u205f\u3000"
)
"""Where `str.split` splits and `bytes.split` does not."""

PLAIN = 2 << 20
"""Bytes to count before numpy is worth its import."""

SHORT = 7
"""Most words fit in a 64-bit number with their length, and sorting numbers is far quicker than
making an object of each word to look up."""

PILE = 1 << 20


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._seen = self._piled = 0
        self._pile: list[Any] = []  # arrays of short words

    def add(self, text: str) -> int:
        """Counts the words of a text, and returns how many it has."""
        for space in OTHER_SPACES:
            if space in text:
                text = text.replace(space, " ")
        data, short = text.encode(errors="surrogatepass"), 0
        self._seen += len(data)
        if self._seen > PLAIN and len(data) <= PILE:
            data, short = self._pile_short_words(data)
        words = data.split()
        self._counts.update(words)
        return short + len(words)

    def counts(self) -> dict[str, int]:
        self._count_pile()
        return {word.decode(errors="surrogatepass"): n for word, n in self._counts.items()}

    def _pile_short_words(self, data: bytes) -> tuple[bytes, int]:
        """Returns the text of the other words, and the number of short ones."""
        import numpy as np

        padded = b" " + data + b" " * 8
        letters = np.frombuffer(padded, np.uint8)
        space = (letters == 32) | (letters - np.uint8(9) < 5)
        edges = np.flatnonzero(space[1:] != space[:-1]) + 1
        starts, lengths = edges[::2], edges[1::2] - edges[::2]
        is_short = lengths <= SHORT
        short, long = np.flatnonzero(is_short), np.flatnonzero(~is_short)
        eights: Any = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        length = lengths.take(short).astype(np.uint64)
        # The shift drops the bytes that follow the word, and leaves room for its length.
        self._pile.append(eights[starts.take(short)] << (64 - 8 * length) | length)
        self._piled += len(short)
        if self._piled >= PILE:
            self._count_pile()
        sizes = lengths.take(long) + 1  # each with the space after it
        places = np.repeat(starts.take(long) - (sizes.cumsum() - sizes), sizes)
        return letters.take(places + np.arange(len(places))).tobytes(), len(short)

    def _count_pile(self) -> None:
        if self._pile:
            import numpy as np

            codes, numbers = np.unique(np.concatenate(self._pile), return_counts=True)
            self._pile, self._piled, counts = [], 0, self._counts
            for code, number in zip(codes.tolist(), numbers.tolist(), strict=True):
                word = code.to_bytes(8, "little")[8 - (code & 7) :]
                counts[word] = counts.get(word, 0) + number
