"""Pickling random generators, whose copies would all draw the same numbers.

The generator behind `random` or `numpy.random` stands for that of the process where it arrives.
One that nobody seeded, in code that is submitted, arrives as a new one for each instance and call.
Stored checkpoints refer to `of_module`, which must stay.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Final

_MASK: Final = 2**32 - 1


def of_module(name: str) -> Any:
    return import_module(name).random.__self__


def reduce_global(value: Any) -> Any:
    for name in "random", "numpy.random":
        function = getattr(sys.modules.get(name), "random", None)
        if value is getattr(function, "__self__", _MASK):
            return of_module, (name,)
    return None


def reduce_unseeded(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    kind = type(value)
    if kind is getattr(sys.modules.get("random"), "Random", None):
        return (kind, ()) if _is_from_entropy(value.getstate()[1]) else None
    numpy = sys.modules.get("numpy.random")
    if issubclass(kind, getattr(numpy, "BitGenerator", ())):
        return (kind, ()) if _is_unseeded(value.seed_seq) else None
    if kind is getattr(numpy, "RandomState", None):
        bits = value.__reduce__()[1][0]
        return (kind, (bits,)) if reduce_unseeded(bits) else None
    return None


def _is_unseeded(sequence: Any) -> bool:
    """numpy then draws a seed of 128 bits. One of the user's, if as long, is held elsewhere too."""
    if type(getattr(sequence, "entropy", None)) is not int or sequence.spawn_key:
        return False
    fresh = type(sequence)()
    alone = sys.getrefcount(sequence.entropy) == sys.getrefcount(fresh.entropy)
    return alone and sequence.entropy.bit_length() > 96


def _is_from_entropy(state: Sequence[int]) -> bool:
    """Whether a Mersenne Twister that has not been drawn from was seeded by the system.

    This undoes the two passes of its `init_by_array`, which leaves the seed's words, repeated to
    fill the state. Only the system's seed is so long that they do not repeat.
    """
    if state[0] != 0x80000000 or state[-1] != 624:
        return False
    start = _first_state()
    mixed = {i: (state[i] + i ^ _spread(state[i - 1], 1566083941)) & _MASK for i in range(3, 624)}
    words = {mixed[i] - (start[i] ^ _spread(mixed[i - 1], 1664525)) & _MASK for i in range(4, 624)}
    return len(words) > 600


def _spread(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _MASK


@cache
def _first_state() -> list[int]:
    state = [19650218]
    for i in range(1, 624):
        state.append(_spread(state[-1], 1812433253) + i & _MASK)
    return state
