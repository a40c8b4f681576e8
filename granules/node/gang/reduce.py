"""The named operations of `allreduce`."""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from granules.model.errors import GraphError

_SERIES = (tuple, list)


def _is_numpy(a: Any, b: Any) -> bool:
    return hasattr(a, "dtype") or hasattr(b, "dtype")


def _sum(a: Any, b: Any) -> Any:
    if hasattr(a, "dtype") and a.dtype.kind == "b":  # numpy adds booleans with `or`
        a = a.astype(int)
    return a + b


def _sum_alone(a: Any, _: Any) -> Any:
    return a.astype(int) if getattr(a, "dtype", None) == "?" else a


def _min(a: Any, b: Any) -> Any:
    if _is_numpy(a, b):
        return sys.modules["numpy"].minimum(a, b)
    return b if b < a or b != b else a  # a NaN wins, as it does in numpy


def _max(a: Any, b: Any) -> Any:
    if _is_numpy(a, b):
        return sys.modules["numpy"].maximum(a, b)
    return b if b > a or b != b else a


def _any(a: Any, b: Any) -> Any:
    return sys.modules["numpy"].logical_or(a, b) if _is_numpy(a, b) else bool(a or b)


def _all(a: Any, b: Any) -> Any:
    return sys.modules["numpy"].logical_and(a, b) if _is_numpy(a, b) else bool(a and b)


OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": _sum,
    "prod": operator.mul,
    "min": _min,
    "max": _max,
    "any": _any,
    "all": _all,
}

ALONE: dict[str, Callable[[Any, Any], Any]] = {"sum": _sum_alone, "any": _any, "all": _all}
"""For a gang of one, on its value twice: these give the type that a larger gang would get."""


def combine(op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """`op` on two values, or on each element of two tuples or lists."""
    if isinstance(a, _SERIES) or isinstance(b, _SERIES):
        if not isinstance(a, tuple | list) or not isinstance(b, tuple | list) or len(a) != len(b):
            raise GraphError(f"allreduce cannot combine {_outline(a)} with {_outline(b)}")
        items = [combine(op, x, y) for x, y in zip(a, b, strict=True)]
        return getattr(type(a), "_make", type(a))(items)
    first, second = getattr(a, "shape", ()), getattr(b, "shape", ())
    if first != second and first and second:  # numpy would broadcast them, and hide the slip
        raise GraphError(f"allreduce cannot combine arrays of shapes {first} and {second}")
    return op(a, b)


def _outline(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{length}"


def pair_up(
    op: Callable[[Any, Any], Any], blocks: Iterable[tuple[tuple[int, int], Any]]
) -> list[tuple[tuple[int, int], Any]]:
    """Folds blocks of members, each a first index and a count, as far as one fixed tree allows.

    Since the tree is fixed, a machine can fold its own part first, and the bits are the same.
    """
    done: list[tuple[tuple[int, int], Any]] = []
    for (first, count), value in blocks:
        while done and done[-1][0] == (first - count, count) and first % (2 * count):
            value = combine(op, done.pop()[1], value)
            first, count = first - count, 2 * count
        done.append(((first, count), value))
    return done
