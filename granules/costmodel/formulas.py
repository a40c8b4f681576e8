"""What one superstep costs on this engine, given what was measured between two parties.

BSP charges `w + g h + l`. Here `g` and `l` depend on who talks to whom, so each formula follows the
path that the barrier or a collective takes: through a node's threads, among a machine's nodes, and
between the machines' leaders. A node's members take turns under its lock, so their costs add up.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, inf
from typing import Any, Final, NamedTuple, TypeAlias

import attrs

from granules.kernel.barrier import FEW
from granules.model.errors import GraphError, unknown
from granules.wire.codec import LARGE

Curve: TypeAlias = Sequence[tuple[float, float]]
CALLS: Final = (
    "sync", "shift", "halo", "allreduce", "allgather", "broadcast", "gather", "scatter", "alltoall",
)  # fmt: skip


def amount(name: str, value: Any) -> None:
    if not hasattr(value, "__float__") or not 0 <= value < inf:
        raise GraphError(f"{name} must be a number, at least 0, not {value!r}")


def amount_field(default: Any = attrs.NOTHING) -> Any:
    return attrs.field(default=default, validator=lambda _, field, value: amount(field.name, value))


@attrs.frozen
class Step:
    """A superstep, `repeat` times over: the busiest member's work, and the call that ends it.

    Its work is `flops` at the rate `r`, plus `seconds` on a core of its own. `bytes` is the size of
    one value. With `"sync"`, a member sends `messages` of those to any others. With `"shift"` it
    sends one to the next member, and with `"halo"` one to the member on each side.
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

    No one `g` fits both a value inside a frame and one that overflows the caches. So `exchange` and
    `reduce` give, by size, what two parties add to a barrier by swapping or all-reducing a value.
    `frame` is the processor's time to send one frame and to receive one.
    """

    rows: tuple[Row, ...] = attrs.field(validator=attrs.validators.min_len(1))
    exchange: Curve = attrs.field(converter=_curve)
    reduce: Curve = attrs.field(converter=_curve)
    frame: float = amount_field()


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

    @property
    def gathers(self) -> bool:
        """Whether an all-reduce first folds each machine's values, in a superstep of its own."""
        return 1 < self.machines < self.members


def links(parties: int) -> int:
    """The others that one party of a barrier talks to."""
    return parties - 1 if parties <= FEW else min(parties - 1, 2 * (parties - 1).bit_length())


class Costs:
    """`near` is the level among a machine's nodes, and `far` the one between machines.

    `entry` is the time to pack, unpack and look at one node's note in a barrier's frame.
    """

    def __init__(
        self, layout: Layout, threads: Level, near: Level, far: Level, entry: float
    ) -> None:
        self.layout, self.entry = layout, entry
        self.threads, self.near, self.far = threads, near, far
        self.t = ceil(layout.members / layout.nodes)  # on one node
        self.n = ceil(layout.nodes / layout.machines)  # on one machine
        self.m = layout.machines
        self.alone = threads.rows[0].l

    def synchronisation(self, step: Step) -> float:
        n, m = self.n, self.m
        local = along([(row.p, row.l) for row in self.threads.rows], self.t)
        if m == 1:
            return local + self._barrier(self.near, n)
        if n > 1:  # the nodes report to their leader, which answers each
            local += 2 * self._barrier(self.near, 2) + (n - 2) * self.near.frame
        # Each answer holds a note from every node of the gang.
        whole = local + self._barrier(self.far, m) + (n - 1) * self.layout.nodes * self.entry
        return whole + local if step.call == "allreduce" and self.layout.gathers else whole

    def _barrier(self, level: Level, parties: int) -> float:
        if parties == 1:
            return 0.0
        known = [(row.p, max(row.l - self.alone, 0.0)) for row in level.rows]
        if parties > FEW and parties not in dict(known):
            # Only log p hops, but together they carry a note from every party.
            return (parties - 1).bit_length() * known[0][1] + parties * self.entry
        most, longest = known[-1]
        return (
            along(known, parties) if parties <= most else longest + (parties - most) * level.frame
        )

    def communication(self, step: Step) -> float:
        t, n, m, members = self.t, self.n, self.m, self.layout.members
        if not step.bytes or members == 1:
            return 0.0
        if step.call == "allreduce":
            return self._allreduce(step.bytes)
        own, near, far = self._one_value(step.bytes)
        # A member's value for each other member, whichever way it goes.
        to_each = (t - 1) * own + t * (n - 1) * near + t * n * (m - 1) * far
        match step.call:
            case "shift":
                return (t - 1) * own + (far if m > 1 else near if n > 1 else own)
            case "halo":  # only a node's first and last members reach beyond it
                sides = min(2, self.layout.nodes - 1)
                across = min(m - 1, sides if n == 1 else 1)
                return 2 * (t - 1) * own + (sides - across) * near + across * far
            case "gather" | "scatter":
                return to_each
            case "broadcast":  # once to each machine, whose leader passes it on
                return (m - 1) * far + (n - 1) * near + t * own
            case "allgather":
                passed_on = (n - 1) * t * (1 + n * (m - 1)) * near
                return t * n * (m - 1) * far + passed_on + (t + (t - 1) * (members - 1)) * own
        everyone = t * (to_each + (n - 1) * t * n * (m - 1) * far)  # a machine has one link
        return everyone if step.call == "alltoall" else everyone * step.messages / (members - 1)

    def _one_value(self, size: float) -> tuple[float, float, float]:
        own, near, far = (along(x.exchange, size) for x in (self.threads, self.near, self.far))
        return own / 2, near, far  # on one node, both ends of the measured swap took their turn

    def _allreduce(self, size: float) -> float:
        """Every node gets every value and folds them all, so that all have the same bits."""
        t, n, m = self.t, self.n, self.m
        fold = along(self.threads.reduce, size) / 2
        folders = 1 if t > 2 and size < LARGE else t  # a small result is passed round a node
        if m == 1:
            arrivals = t * (n - 1)
            at_home = 0.0 if t == 1 else (t - 1) * folders + (t - folders)
            folds = at_home + (folders - 1) * arrivals
            return arrivals * along(self.near.reduce, size) + folds * fold
        own, near, _ = self._one_value(size)
        gathered = 0.0 if t * n == 1 else t * own + t * (n - 1) * near + (t * n - 1) * fold / 2
        blocks = (t * n).bit_count()  # only whole subtrees of the fixed order can be folded early
        arrivals = blocks * (m - 1)
        passed_on = (n - 1) * blocks * m * near
        across = arrivals * (along(self.far.reduce, size) + (folders - 1) * fold)
        return gathered + across + passed_on
