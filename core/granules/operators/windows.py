"""`Windows`: its arguments, and the choice of how a shape is worked out."""

from collections.abc import Callable
from typing import Any

from granules import Context, GraphError
from granules.operators.folding import Combine, Functions
from granules.operators.grid import Grid, MergingGrid, PaneGrid
from granules.operators.keyed import Keyed, Operator
from granules.operators.records import Field, check_field
from granules.operators.sessions import Sessions
from granules.operators.shapes import Session, Shape, Tumbling
from granules.operators.times import exact


class Windows(Operator):
    """A task that folds each key's records into windows of event time, and gives each as a
    `Window`.

    Args:
        shape: `Tumbling`, `Sliding` or `Session`.
        time: Gives a record's event time. It is a function of the record, or its column: a name in
            a dict, an attribute, or a place in a tuple.
        start: Makes a window's first value, as `float` or `list` does.
        fold: `fold(value, record)` gives the next value. It may instead change the value in place,
            as `list.append` does. Records come in no fixed order.
        merge: `merge(a, b)` joins two values, and may change either. A sliding window then folds
            each record once, and not once for each window. Without it, sessions hold their records
            until the watermark is a gap past them.
        key: Gives a record's key, as `time` gives its time. By default a record has its message's
            key. The records of a dataset have none, and the rows of a table from `emit_table` need
            `key` to name the `by` column.
    """

    def __init__(
        self,
        shape: Shape,
        time: Field,
        start: Callable[[], Any],
        fold: Combine,
        merge: Combine | None = None,
        *,
        key: Field | None = None,
    ) -> None:
        if not isinstance(shape, Shape):
            shapes = "Tumbling(size), Sliding(size, step) or Session(gap)"
            raise GraphError(f"the shape of windows is {shapes}, not {shape!r}")
        check_field("time", time)
        if key is not None:
            check_field("key", key)
        if not callable(start):
            raise GraphError(f"start= makes a window's first value: write start=lambda: {start!r}")
        if not callable(fold):
            raise GraphError(f"fold= is a function of a value and a record, not {fold!r}")
        if merge is not None and not callable(merge):
            raise GraphError(f"merge= is a function of two values, not {merge!r}")
        self.shape, self.time, self.key = shape, time, key
        self.start, self.fold, self.merge = start, fold, merge

    def layout(self, settings: dict[str, Any]) -> str:
        if isinstance(shape := settings["shape"], Tumbling):
            return repr(shape)
        return f"{shape!r} {'without' if settings['merge'] is None else 'with'} merge"

    def begin(self, ctx: Context, layout: str) -> Keyed[Any]:
        shape = self.shape
        functions = Functions(self.time, self.key, self.start, self.fold, self.merge)
        if isinstance(shape, Session):
            return Sessions(ctx, layout, functions, shape.gap)
        if isinstance(shape, Tumbling) or exact(shape.size) == exact(shape.step):
            return PaneGrid(ctx, layout, functions, shape.size, shape.size)
        grid = Grid if self.merge is None else MergingGrid
        return grid(ctx, layout, functions, shape.size, shape.step)
