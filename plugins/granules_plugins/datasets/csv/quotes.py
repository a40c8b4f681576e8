"""Checks the quotes of a block of CSV, with one bit for each byte and 64 bytes to an operation.

pyarrow accepts quotes that are never closed and text after a closing quote, and does not say where
the last whole row ends. Going by the quotes' parity tells all three.
"""

from typing import Any

import numpy as np

_ONE, _TOP = np.uint64(1), np.uint64(63)


def whole_rows(data: bytes, delimiter: int) -> tuple[int, bool]:
    """The length of the whole rows at the start of `data`, and whether a cell has a line end.

    The length is 0 if some quote is not where RFC 4180 allows one, unless all are plain text.
    """
    codes = np.frombuffer(data, np.uint8)
    quotes, breaks = _bits(codes, ord('"')), _bits(codes, ord("\n"))
    if b"\r" in data:
        breaks |= _bits(codes, ord("\r"))
    edges = breaks | _bits(codes, delimiter)
    edges[len(data) // 64] |= _ONE << np.uint64(len(data) % 64)  # the end of the data
    if not (quotes & _after(edges)).any():
        return len(data), False
    inside, edges = _parity(quotes), edges | quotes
    opening, closing = quotes & inside, quotes & ~inside
    if (opening & ~_after(edges)).any() or (_after(closing, first=0) & ~edges).any():
        return 0, False
    multiline = bool((breaks & inside).any())
    if not inside[-1] >> _TOP:
        return len(data), multiline
    row_ends = breaks & ~inside
    if not len(words := np.flatnonzero(row_ends)):
        return 0, multiline
    return int(words[-1]) * 64 + int(row_ends[words[-1]]).bit_length(), multiline


def _bits(codes: Any, code: int) -> Any:
    """Words whose bits say which bytes equal `code`, with at least one bit to spare."""
    packed = np.zeros((len(codes) // 64 + 1) * 8, np.uint8)
    packed[: (len(codes) + 7) // 8] = np.packbits(codes == code, bitorder="little")
    return packed.view("<u8")


def _after(bits: Any, first: int = 1) -> Any:
    """The bytes that follow those marked. `first` is the bit of the first byte."""
    moved = bits << _ONE
    moved[1:] |= bits[:-1] >> _TOP
    moved[0] |= np.uint64(first)
    return moved


def _parity(bits: Any) -> Any:
    """For each byte, whether an odd number of bits is set up to it and with it."""
    odd = bits.copy()
    for shift in 1, 2, 4, 8, 16, 32:
        odd ^= odd << np.uint64(shift)
    odd[1:] ^= -np.bitwise_xor.accumulate(odd[:-1] >> _TOP)
    return odd
