"""What one superstep costs on this engine, given what was measured between two parties.

BSP charges `w + g h + l`. Here `g` and `l` depend on who talks to whom, so each formula follows the
path that the barrier or a collective takes: on a board among the members of an island, and by
frames between the islands' leaders. A node's members take turns, so their costs add up.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, inf
from typing import Any, Final, NamedTuple, TypeAlias

import attrs

from granules.kernel.barrier import FEW
from granules.model.errors import GraphError, unknown

Curve: TypeAlias = Sequence[tuple[float, float]]
SLOT: Final = 256 << 10
"""The engine's size of a piece on a board."""
LARGE: Final = 64 << 10
"""The size from which the engine folds an array in shares."""
LETTERS: Final = "sync", "shift", "halo"
CALLS: Final = (
    *LETTERS, "exchange", "allreduce", "allgather", "broadcast", "gather", "scatter", "alltoall",
)  # fmt: skip


def amount(name: str, value: Any) -> None:
    if not hasattr(value, "__float__") or not 0 <= value < inf:
        raise GraphError(f"{name} must be a number, at least 0, not {value!r}")


def amount_field(default: Any = attrs.NOTHING) -> Any:
    return attrs.field(default=default, validator=lambda _, field, value: amount(field.name, value))


@attrs.frozen
class Step:
    """One superstep for `Calibration.predict`: the busiest member's work, and the call that ends
    it.

    Attributes:
        call: The name of a collective, or a pattern of messages. With `"sync"`, a member sends
            `messages` values to any others. With `"shift"` it sends one to the next member, and
            with `"halo"` one to the member on each side. An `"exchange"` swaps one with each of
            `messages` neighbours, and has no barrier.
        flops: Work that is done at the calibration's rate `r`.
        seconds: Further work, as its time on a core of its own.
        bytes: The size of one value.
        messages: The number of values that a member sends, for `"sync"` and `"exchange"`.
        repeat: How many such supersteps there are.
    """

    call: str = attrs.field(default="sync")
    flops: float = amount_field(0)
    seconds: float = amount_field(0)
    bytes: float = amount_field(0)
    messages: float = amount_field(1)
    repeat: float = amount_field(1)

    @call.validator
    def _known(self, _: object, call: str) -> None:
        if call not in CALLS:
            raise GraphError(unknown("call", call, CALLS))


@attrs.frozen
class Row:
    """With `p` parties: each one's flop/s, seconds for a byte, and seconds for a barrier."""

    p: int = amount_field()
    r: float = amount_field()
    g: float = amount_field()
    l: float = amount_field()  # noqa: E741 (it is the model's name)


def _curve(points: Curve) -> Curve:
    curve = tuple((float(x), float(y)) for x, y in points)
    if len(curve) < 2 or any(a[0] >= b[0] for a, b in pairwise(curve)):
        raise GraphError("a curve needs two sizes or more, in rising order")
    for _, seconds in curve:
        amount("a time", seconds)
    return curve


@attrs.frozen
class Level:
    """One way for parties to meet.

    No one `g` fits both a value that lies in a cache and one that overflows it. So `exchange`,
    `reduce` and `gather` give, by size, what two parties add to a barrier by sending each other a
    value, by all-reducing it, and by all-gathering it.
    `frame` is the processor's time to send one frame and to receive one.
    """

    rows: tuple[Row, ...] = attrs.field(validator=attrs.validators.min_len(1))
    exchange: Curve = attrs.field(converter=_curve)
    reduce: Curve = attrs.field(converter=_curve)
    frame: float = amount_field()
    gather: Curve = attrs.field(
        converter=_curve, default=attrs.Factory(lambda self: self.exchange, takes_self=True)
    )


def along(curve: Curve, x: float) -> float:
    """Interpolates. Past the last point, it goes on in proportion."""
    if x <= curve[0][0]:
        return curve[0][1]
    for (x0, y0), (x1, y1) in pairwise(curve):
        if x <= x1:
            return y0 + (y1 - y0) * (x - x0) / (x1 - x0)
    return curve[-1][1] * x / curve[-1][0]


class Layout(NamedTuple):
    """A gang, placed evenly. `nodes` and `cores` are those that it occupies."""

    members: int
    nodes: int
    machines: int
    cores: float

    @property
    def crowding(self) -> float:
        """The members that take turns on one core."""
        return max(1.0, self.members / self.cores)


def links(parties: int) -> int:
    """The others that one party of a barrier talks to."""
    return parties - 1 if parties <= FEW else min(parties - 1, 2 * (parties - 1).bit_length())


class Costs:
    """`near` is the level among a machine's nodes, and `far` the one between machines.

    With a `board`, a machine's members are one island. Without, each node's are. `entry` is the
    time to read one more node's word on a board.
    """

    def __init__(
        self, layout: Layout, threads: Level, near: Level, far: Level, entry: float, board: bool
    ) -> None:
        self.layout, self.entry = layout, entry
        self.threads, self.near, self.far = threads, near, far
        self.t = ceil(layout.members / layout.nodes)  # on one node
        self.n = ceil(layout.nodes / layout.machines)  # on one machine
        self.m = layout.machines
        self.islands = self.m if board else layout.nodes
        self.k = self.t * self.n if board else self.t  # on one island
        self.between = far if self.m > 1 else near  # the islands
        self.alone = threads.rows[0].l

    def synchronisation(self, step: Step) -> float:
        if step.call == "exchange":
            level = self.far if self.m > 1 else self.near if self.n > 1 else self.threads
            pair = along([(row.p, row.l) for row in level.rows], 2)
            return max(pair, self._among_threads())
        if self.islands == 1:
            return self._on_board()
        # An island meets before its leader meets the others, and again after.
        return self._on_board() * (2 if self.k > 1 else 1) + self._among_leaders()

    def communication(self, step: Step) -> float:
        if not step.bytes or self.layout.members == 1:
            return 0.0
        if step.call == "allreduce":
            return self._allreduce(step.bytes)
        if step.call in (*LETTERS, "exchange"):
            return self._letters(step)
        return self._trade(step.call, step.bytes)

    def value_size(self, call: str, h: float) -> float:
        """The size of one value, in a superstep whose busiest member sent or received `h`."""
        others, k, islands = self.layout.members - 1, self.k, self.islands
        if call != "allreduce":
            values = {"sync": 1, "shift": 1, "broadcast": 1, "halo": min(2, others)}
            return h / max(values.get(call, others), 1)
        if islands == 1:
            return h if h > LARGE else h / max(others, 1)
        shares = 2 * (islands - 1) / islands + (2 if k > 1 else 0)
        return h / shares if h / shares >= LARGE else h / (max(k - 1, 2) if k > 1 else 1)

    def _among_threads(self) -> float:
        return along([(row.p, row.l) for row in self.threads.rows], self.t)

    def _on_board(self) -> float:
        nodes = self.k // self.t
        return self._among_threads() + (
            self._grown(self.near, nodes, self.entry) if nodes > 1 else 0
        )

    def _among_leaders(self) -> float:
        level, parties = self.between, self.islands
        if parties > FEW and all(row.p != parties for row in level.rows):
            return (parties - 1).bit_length() * self._grown(level, 2, 0)
        return self._grown(level, parties, level.frame)

    def _grown(self, level: Level, parties: int, further: float) -> float:
        """A barrier among nodes. Each party beyond those that were measured adds `further`."""
        known = [(row.p, max(row.l - self.alone, 0.0)) for row in level.rows]
        most, longest = known[-1]
        return along(known, parties) if parties <= most else longest + (parties - most) * further

    def _letters(self, step: Step) -> float:
        t, n, m = self.t, self.n, self.m
        own, near, far = (
            along(x.exchange, step.bytes) for x in (self.threads, self.near, self.far)
        )
        own /= 2  # on one node, both ends of the measured swap took their turn
        if step.call == "shift":
            return (t - 1) * own + (far if m > 1 else near if n > 1 else own)
        if step.call == "sync":  # a machine has one link
            to_each = (t - 1) * own + t * (n - 1) * near + t * n * n * (m - 1) * far
            return t * to_each * step.messages / (self.layout.members - 1)
        sides = min(
            2, self.layout.nodes - 1
        )  # only a node's first and last members reach beyond it
        across = min(m - 1, sides if n == 1 else 1)
        halo = 2 * (t - 1) * own + (sides - across) * near + across * far
        if step.call == "halo":
            return halo
        return halo * step.messages / min(2, self.layout.members - 1)

    def _through_board(self, curve: str, size: float) -> float:
        """What was measured for two, where a node's members take turns and nodes do not."""
        threads = along(getattr(self.threads, curve), size) * self.t / 2 if self.t > 1 else 0.0
        return max(threads, along(getattr(self.near, curve), size) if self.k > self.t else 0.0)

    def _pieces(self, size: float) -> float:
        """A value passes through a board in pieces. The curves hold a barrier of two for each."""
        pair = along(
            [(row.p, row.l) for row in (self.near if self.k > self.t else self.threads).rows], 2
        )
        return size // SLOT * max(self._on_board() - pair, 0.0)

    def _copy(self, size: float) -> float:
        """One of the three in an all-gather of two: to the board, from it, and of its own value."""
        return self._through_board("gather", size) / 3

    def _trade(self, call: str, size: float) -> float:
        k, others = self.k, self.islands - 1
        # The copies that the busiest member makes, and the values that cross an island's link.
        copies, crossing = {
            "broadcast": (2, others),
            "gather": (k + 1, k * others),
            "scatter": (k + 1, k * others),
            "allgather": (k + 1 + 2 * k * others, k * others),
            "alltoall": (2 * k - 1, k * k * others),
        }[call]
        pieces = self._pieces(size * (k - 1 if call in ("scatter", "alltoall") else 1))
        return copies * self._copy(size) + pieces + crossing * along(self.between.exchange, size)

    def _allreduce(self, size: float) -> float:
        """Of a small value each party folds all, and of a large one only its share."""
        k, islands = self.k, self.islands
        # Two members write a value and fold it. More than two also copy the result back.
        passes = 3 if k > 2 and size * k > LARGE else k
        at_home = passes / 2 * self._through_board("reduce", size) + self._pieces(size)
        if islands == 1:
            return at_home
        blocks = k.bit_count()  # only whole subtrees of the fixed order can be folded early
        crossing = (islands - 1) * ((blocks + 1) / islands if size >= LARGE else blocks)
        return at_home + 2 * self._copy(size) + crossing * along(self.between.reduce, size)
