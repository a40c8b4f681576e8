"""A reduction of any values: numbers, arrays, and tuples, lists and dicts of them."""

from __future__ import annotations

from typing import Any, Final

from granules.node.gang.island import Island
from granules.node.gang.records import NUMPY, form_of
from granules.node.gang.reduce import OPS, Large, Operation, Uneven, fold_blocks, map_leaves
from granules.node.gang.team import Player, own
from granules.wire.codec import PLAIN

LARGE: Final = 64 << 10  # an array inside a value is reduced by itself from this size
_FEW: Final = 4  # members, each of which folds all their values


def alone(value: Any, op: Any) -> Any:
    """One value, as a reduction of several would give it."""
    if callable(op):
        return own(value)
    operation = OPS[op]
    return map_leaves(own(value), lambda leaf, _: operation.widen(leaf))


def fold(
    player: Player,
    call: int,
    value: Any,
    op: Any,
    out: Any,
    rows: tuple[int, int] | None = None,
) -> Any:
    """Of any values. A large array may be given only in the `rows` that are wanted."""
    value = for_mean(value) if op == "mean" else value
    if player.size == 1:
        total = alone(value, op)
    elif callable(op):
        return _fold_whole(player, call, value, op, False)
    elif type(value) in PLAIN and player.sole is not None and player.size <= _FEW:
        total = _fold_few(player.sole, call, value, OPS[op])
        if isinstance(total, Uneven):
            total = _fold_whole(player, call, value, OPS[op].combine, True)
    else:
        total = _fold_apart(player, call, value, OPS[op], out, rows)
    return divide(total, player.size) if op == "mean" else total


def _fold_few(island: Island, call: int, value: Any, op: Operation) -> Any:
    found = island.trade(call, [value], island.everyone, False)
    found[island.me] = value if type(value) in PLAIN else own(value)
    try:
        if island.size == 2:
            return op.combine(found[0], found[1])
        return fold_blocks(op.combine, [((index, 1), one) for index, one in enumerate(found)])
    except Uneven as uneven:
        return uneven


def _fold_whole(player: Player, call: int, value: Any, op: Any, named: bool) -> Any:
    outcome = player.fold(call, value, op, named)
    if not outcome[0]:
        raise outcome[1]
    return outcome[1]


def _fold_apart(
    player: Player,
    call: int,
    value: Any,
    op: Operation,
    out: Any,
    rows: tuple[int, int] | None,
) -> Any:
    """Folds the value without its large arrays, and then each of those piece by piece."""
    arrays: dict[Any, Any] = {}

    def set_aside(leaf: Any, path: Any) -> Any:
        if not form_of(leaf, False) or leaf.nbytes < LARGE:
            return leaf
        arrays[path] = leaf if op.keeps(form_of(leaf, False)) else op.widen(leaf)
        return Large(form_of(leaf, False))

    def reduce_array(leaf: Any, path: Any) -> Any:
        if not isinstance(leaf, Large):
            return leaf
        array, low = arrays[path], 0
        shape = array.shape
        if rows is not None:
            low, shape = rows[0] * (array.size // len(array)), (rows[1] - rows[0], *shape[1:])
        fits = not path and form_of(out) == form_of(array, False) and out.flags.carray
        if fits and (out is array or not NUMPY.module.may_share_memory(out, array)):
            total = out
        else:
            total = player.fresh(shape, array.dtype)
        player.reduce(call, array, op.ufunc(), total.reshape(-1), low)
        return NUMPY.module.asfortranarray(total) if array.flags.fnc and not fits else total

    def check_even(leaf: Any, path: Any) -> Any:
        if isinstance(leaf, Large) and leaf.count != player.size:
            raise Uneven
        return leaf

    outline = map_leaves(value, set_aside)
    try:
        if player.sole is not None and player.size <= _FEW:
            if isinstance(total := _fold_few(player.sole, call, outline, op), Uneven):
                raise total
        else:
            total = _fold_whole(player, call, outline, op.combine, True)
        if isinstance(total, dict | tuple | list):
            map_leaves(total, check_even)
    except Uneven:
        return _fold_whole(player, call, value, op.combine, True)
    return map_leaves(total, reduce_array) if arrays else total


def for_mean(value: Any) -> Any:
    """With its numpy integers and half floats as doubles, since their own sum could overflow."""

    def widen(leaf: Any, _: Any) -> Any:
        dtype = getattr(leaf, "dtype", None)
        narrow = getattr(dtype, "kind", None) in ("b", "i", "u") or dtype == "float16"
        return leaf.astype(float) if narrow else leaf

    return map_leaves(value, widen)


def divide(total: Any, count: int) -> Any:
    return map_leaves(total, lambda leaf, _: leaf / count)
