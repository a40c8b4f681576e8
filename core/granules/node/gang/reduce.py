"""The named operations of the reductions, and the fixed tree in which they are applied.

Neighbours are paired, then neighbouring pairs, and so on. The blocks that are left over are folded
from left to right. Any part of the tree may be done anywhere, and the bits are the same.
"""

import operator
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any, Final, TypeAlias

from granules.model.errors import GraphError
from granules.node.gang.records import is_narrow

Fold: TypeAlias = Callable[[Any, Any], Any]
Block: TypeAlias = tuple[tuple[int, int], Any]
"""Its first member and their number, and their value."""

_NESTS: Final = tuple, list, dict


class Uneven(Exception):
    """The members' large arrays are not alike, so their values must be folded whole."""


class Large:
    """Stands in a value for an array that will be reduced by itself."""

    def __init__(self, code: int = 0, count: int = 1) -> None:
        self.code, self.count = code, count

    def __reduce__(self) -> Any:
        return Large, (self.code, self.count)


def _is_numpy(a: Any, b: Any) -> bool:
    return hasattr(a, "dtype") or hasattr(b, "dtype")


def _wide(value: Any, booleans: bool) -> Any:
    """As `numpy.sum` takes it: narrow integers would wrap around, and `+` on booleans is `or`."""
    if type(value) is float or (kind := getattr(getattr(value, "dtype", None), "kind", "f")) == "f":
        return value
    narrow = kind in "iu" and hasattr(value.dtype, "char") and value.dtype.itemsize < 8
    return value.astype("int64") if narrow or (booleans and kind == "b") else value


def _sum(a: Any, b: Any) -> Any:
    return _wide(a, True) + _wide(b, True)


def _prod(a: Any, b: Any) -> Any:
    return _wide(a, False) * _wide(b, False)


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


class Operation:
    def __init__(self, name: str, plain: Fold, ufunc: str) -> None:
        self.name, self.plain, self.ufunc_name = name, plain, ufunc
        self.logical, self.adds = ufunc.startswith("logical"), ufunc == "add"
        self.grows = self.adds or ufunc == "multiply"
        self.found: Any = None

    def ufunc(self) -> Any:
        if self.found is None:
            self.found = getattr(sys.modules["numpy"], self.ufunc_name)
        return self.found

    def keeps(self, code: int) -> bool:
        """Whether its result has the dtype of an array of that form."""
        if not code & 15:  # booleans
            return not self.adds
        return not (self.logical or (self.grows and is_narrow(code)))

    def widen(self, value: Any) -> Any:
        """One member's array or number, in the type that several would give."""
        if self.logical:
            return self.plain(value, value)
        return _wide(value, self.adds) if self.grows else value

    def combine(self, a: Any, b: Any) -> Any:
        """Of two values, or of each element of two tuples or lists, or each key of two dicts."""
        if type(a) is float and type(b) is float and self.adds:
            return a + b
        if isinstance(a, Large) or isinstance(b, Large):
            if not isinstance(a, Large) or not isinstance(b, Large) or a.code != b.code:
                raise Uneven
            return Large(a.code, a.count + b.count)
        if isinstance(a, dict) and isinstance(b, dict):
            merged = a.copy()
            for key, item in b.items():
                merged[key] = self.combine(a[key], item) if key in a else item
            return merged
        if isinstance(a, _NESTS) or isinstance(b, _NESTS):
            if (
                not isinstance(a, (tuple, list))
                or not isinstance(b, (tuple, list))
                or len(a) != len(b)
            ):
                raise GraphError(f"a reduction cannot combine {_outline(a)} with {_outline(b)}")
            return _rebuild(a, [self.combine(x, y) for x, y in zip(a, b, strict=True)])
        first, second = getattr(a, "shape", ()), getattr(b, "shape", ())
        if first != second and first and second:  # numpy would broadcast them, and hide the slip
            raise GraphError(f"a reduction cannot combine arrays of shapes {first} and {second}")
        return self.plain(a, b)


OPS: Final = {
    "sum": Operation("sum", _sum, "add"),
    "mean": Operation("mean", _sum, "add"),
    "prod": Operation("prod", _prod, "multiply"),
    "min": Operation("min", _min, "minimum"),
    "max": Operation("max", _max, "maximum"),
    "any": Operation("any", _any, "logical_or"),
    "all": Operation("all", _all, "logical_and"),
}


def is_whole_reduction(op: Any) -> bool:
    """Whether it is such as `numpy.max`, which would take a second value for an axis."""
    home, name = getattr(op, "__module__", None), getattr(op, "__name__", None)
    return name in OPS and (home == "numpy" or (home == "builtins" and name not in ("min", "max")))


def _outline(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
    return f"a {type(value).__name__}{length}"


def _rebuild(like: Any, items: list[Any]) -> Any:
    if type(like) is tuple:
        return tuple(items)
    return getattr(type(like), "_make", type(like))(items)


def leaves(value: Any) -> list[Any]:
    """All in a value that is no tuple, list or dict."""
    if not isinstance(value, _NESTS):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _NESTS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_leaves(value: Any, change: Callable[[Any, Any], Any], path: Any = ()) -> Any:
    """A value with `change(leaf, path)` for all that is no tuple, list or dict."""
    if isinstance(value, dict):
        changed = value.copy()
        for key, item in value.items():
            changed[key] = map_leaves(item, change, (*path, key))
        return changed
    if isinstance(value, (tuple, list)):
        return _rebuild(value, [map_leaves(x, change, (*path, n)) for n, x in enumerate(value)])
    return change(value, path)


def pair_up(op: Fold, blocks: list[Block]) -> list[Block]:
    """Folds blocks that are in order, as far as the tree allows."""
    done: list[Block] = []
    for (first, count), value in blocks:
        while done and done[-1][0] == (first - count, count) and first % (2 * count):
            value = op(done.pop()[1], value)
            first, count = first - count, 2 * count
        done.append(((first, count), value))
    return done


def fold_blocks(op: Fold, blocks: list[Block]) -> Any:
    return reduce(
        op, [value for _, value in pair_up(op, sorted(blocks, key=operator.itemgetter(0)))]
    )


def block_ranges(members: list[int]) -> list[tuple[tuple[int, int], int, int]]:
    """The largest blocks among these members, each with its start and end in their list."""
    singles: list[Block] = [((member, 1), place) for place, member in enumerate(members)]
    return [(key, place, place + key[1]) for key, place in pair_up(min, singles)]


def fold_rows(ufunc: Any, stack: Any, out: Any) -> Any:
    """The tree over an array's first axis, in a few calls for each of its levels."""
    count, start = len(stack), 0
    if count == 2:
        return ufunc(stack[0], stack[1], out=out)
    total: Any = None
    while start < count:
        size = 1 << (count - start).bit_length() - 1
        rows = stack[start : start + size]
        while len(rows) > 1:
            rows = ufunc(rows[::2], rows[1::2])
        total, start = rows[0] if total is None else ufunc(total, rows[0]), start + size
    if out is None:
        return total.copy()
    out[...] = total
    return out
