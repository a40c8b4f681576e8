"""Values from every member of an island, as a list or as the rows of `out=`."""

from __future__ import annotations

from typing import Any, Final

from granules.model.errors import GraphError
from granules.node.gang.folding import LARGE
from granules.node.gang.island import Island, Stack, is_same
from granules.node.gang.records import NUMPY, fill, form_of
from granules.node.gang.team import own
from granules.wire.codec import PLAIN

_SMALL: Final = 16 << 10  # past this, what a member lays for itself costs more than the calls saved


def lay(island: Island, call: int, array: Any, gives: bool) -> Stack | None:
    """The short way, for small arrays that all members have in one form."""
    if not (code := form_of(array)) or array.nbytes > _SMALL or array.nbytes > island.board.slot:
        return None
    return island.lay(call, array if gives else None, code)


def take(out: Any, array: Any, shape: Any, dtype: Any) -> Any:
    if type(out) is NUMPY.ndarray and out.dtype is dtype and out.shape == shape:
        try:
            out[...] = array
            return out
        except ValueError:  # it is read-only, as `fill` will say
            pass
    return fill(out, array)


def _check_rows(out: Any, size: int) -> None:
    if type(out) is not NUMPY.ndarray and not isinstance(out, NUMPY.load().ndarray):
        raise GraphError(f"out= takes an array, not a {type(out).__name__}")
    if not out.ndim or len(out) != size:
        raise GraphError(f"out= needs a first axis of {size}, and has the shape {out.shape}")


def fill_rows(values: list[Any], out: Any) -> Any:
    if out is None:
        return values
    _check_rows(out, len(values))
    for index, value in enumerate(values):
        fill(out[index, ...], value)
    return out


def trade_rows(island: Island, call: int, items: list[Any], each: bool, out: Any) -> Any:
    mine, me = items[island.me if each else 0], island.me
    if out is None:
        found: Any = island.trade(call, items, island.everyone, each)
        if type(mine) in PLAIN:
            found[me] = mine
        elif form_of(mine) and mine.nbytes >= LARGE:
            found[me] = island.records.fresh(mine.shape, mine.dtype)
            found[me][...] = mine
        else:
            found[me] = own(mine)
        return found
    _check_rows(out, island.size)
    row = out[me, ...]
    if (base := getattr(mine, "base", None)) is not None and (base is out or base is out.base):
        mine = mine if is_same(row, mine) else mine.copy()
    island.trade(call, items, island.everyone, each, out)
    if (code := form_of(mine, False)) and code == form_of(row, False):
        row[...] = mine
    else:
        fill(row, mine)
    return out
