"""A reduction of any values: numbers, arrays, and tuples, lists and dicts of them."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, Final

from granules.node.gang.records import NUMPY, form_of
from granules.node.gang.reduce import (
    OPS,
    Fold,
    Large,
    Operation,
    Uneven,
    fold_blocks,
    leaves,
    map_leaves,
)
from granules.node.gang.team import Player, own
from granules.wire.codec import PLAIN

LARGE: Final = 64 << 10  # an array inside a value is reduced by itself from this size
FEW: Final = 4  # members, each of which folds all their values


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
        return _fold(player, call, value, op, False)
    else:
        total = _fold_apart(player, call, value, OPS[op], out, rows)
    return divide(total, player.size) if op == "mean" else total


def fold_floats(numbers: list[float], kind: type, op: str) -> Any:
    """As `fold`, once it has every member's number, each of which was of that type."""
    values: list[Any] = numbers if kind is float else [kind(number) for number in numbers]
    total = _by_tree(OPS[op].plain, values)
    return total / len(numbers) if op == "mean" else total


def _by_tree(op: Fold, values: list[Any]) -> Any:
    if len(values) == 2:
        return op(values[0], values[1])
    return fold_blocks(op, [((index, 1), one) for index, one in enumerate(values)])


def _fold(player: Player, call: int, value: Any, op: Fold, named: bool) -> Any:
    """Of values that travel whole. A `named` operation goes by the tree, and others in a line."""
    if (island := player.sole) is None or island.size > FEW:
        succeeded, outcome = player.fold(call, value, op, named)
        if not succeeded:
            raise outcome
        return outcome
    found = island.trade(call, [value], island.everyone, False)
    found[island.me] = value if type(value) in PLAIN or (named and _is_flat(value)) else own(value)
    return _by_tree(op, found) if named else reduce(op, found)


def _fold_apart(
    player: Player, call: int, value: Any, op: Operation, out: Any, rows: tuple[int, int] | None
) -> Any:
    """Folds the value without its large arrays, and then each of those piece by piece."""
    arrays: dict[Any, Any] = {}
    outline = value
    if type(value) not in PLAIN and any(_is_large(leaf) for leaf in leaves(value)):
        outline = map_leaves(value, partial(_set_aside, op, arrays))
    try:
        total = _fold(player, call, outline, op.combine, True)
        for leaf in () if type(total) in PLAIN else leaves(total):
            if type(leaf) is Large and leaf.count != player.size:
                raise Uneven
    except Uneven:
        return _fold(player, call, value, op.combine, True)
    if not arrays:
        return total
    return map_leaves(total, partial(_reduce_array, player, call, op, arrays, out, rows))


def _is_large(leaf: Any) -> bool:
    return type(leaf) not in PLAIN and form_of(leaf, False) > 0 and leaf.nbytes >= LARGE


def _is_flat(value: Any) -> bool:
    """Whether it is numbers or plain arrays alone, of which a named operation makes new ones."""
    for item in value if type(value) is tuple else (value,):
        if type(item) not in PLAIN and not form_of(item) and type(item) not in NUMPY.scalars:
            return False
    return True


def _set_aside(op: Operation, arrays: dict[Any, Any], leaf: Any, path: Any) -> Any:
    if not _is_large(leaf):
        return leaf
    arrays[path] = leaf if op.keeps(form_of(leaf, False)) else op.widen(leaf)
    return Large(form_of(leaf, False))


def _reduce_array(
    player: Player,
    call: int,
    op: Operation,
    arrays: dict[Any, Any],
    out: Any,
    rows: tuple[int, int] | None,
    leaf: Any,
    path: Any,
) -> Any:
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


def for_mean(value: Any) -> Any:
    """With its numpy integers and half floats as doubles, since their own sum could overflow."""

    def widen(leaf: Any, _: Any) -> Any:
        dtype = getattr(leaf, "dtype", None)
        narrow = getattr(dtype, "kind", None) in ("b", "i", "u") or dtype == "float16"
        return leaf.astype(float) if narrow else leaf

    return map_leaves(value, widen)


def divide(total: Any, count: int) -> Any:
    return map_leaves(total, lambda leaf, _: leaf / count)
