"""`ctx.emit` and its kin: choosing a value's receivers, and adding it to their batches."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from granules.kernel.credit import Outlet
from granules.kernel.routing import Misrouted
from granules.kernel.state import INITIALIZE
from granules.model.errors import GraphError, unknown
from granules.model.keys import check_many, index_of, known_indices, learn_index
from granules.node.edges.envelopes import wrap
from granules.node.edges.port import EdgePort
from granules.node.instance import Instance
from granules.wire.codec import LARGE, OVERHEAD, PLAIN, again, encode, freeze, is_short_constant

_KEY: Final = 16  # the bytes that a short key counts for


class Lane:
    """A port, once nothing about its instance needs checking for each message."""

    __slots__ = ("indices", "keyed", "only", "outlets", "port", "spreads")

    def __init__(self, port: EdgePort) -> None:
        self.port, self.outlets, self.only = port, port.outlets, port.only()
        self.keyed: bool = port.route == "key"
        self.spreads: bool = port.route == "spread"
        self.indices: dict[Any, int] = known_indices(len(port.outlets)) if self.keyed else {}

    def outlet(self, key: Any) -> Outlet | None:
        """Where a message goes, if that is one place and its key stands for itself."""
        if key is None:
            return self.only or (self.port.least() if self.spreads else None)
        if type(key) is not str and type(key) is not int and not is_short_constant(key):
            return None
        if not self.keyed:
            return None if self.spreads or key.__sizeof__() > 512 else self.only
        index = self.indices.get(key, -1)
        if index < 0 and (index := learn_index(key, len(self.outlets))) < 0:
            return None
        return self.outlets[index]


class Emitter:
    """One instance's sending. It is called without the node's lock."""

    __slots__ = ("instance", "lanes", "lone", "ports")

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.ports: dict[str, EdgePort] = {}
        self.lanes: dict[Any, Lane] = {}
        self.lone: Lane | None = None  # if it has one edge

    def open(self) -> Callable[..., None]:
        """The instance may emit from now on. Gives the quickest `emit` for its edges."""
        self.lanes = {name: Lane(port) for name, port in self.ports.items()}
        if len(self.ports) == 1:
            lane = self.lone = next(iter(self.lanes.values()))
            if lane.only is not None:
                return lane.only.shortcut(PLAIN, LARGE, self.emit)
        return self.emit

    def emit(
        self, value: Any, key: Any = None, to: Any = None, final: Any = False, id: Any = None
    ) -> None:
        lane = self.lone if to is None else self.lanes.get(to)
        if (
            lane is None
            or final is not False
            or id is not None
            or (outlet := lane.outlet(key)) is None
        ):
            self._emit_anyhow(value, key, to, bool(final), id)
            return
        encoded, size, buffers = encode(value)
        if key is not None:
            size += _KEY
            if not lane.keyed:
                encoded = wrap(encoded, 1, key, False, None)
        if not buffers and outlet.push(encoded, size, False, key):
            return
        if lane.spreads:
            lane.port.step_back()
        if self._may_send([lane.port]):
            lane.port.put(None if lane.spreads else outlet, encoded, size, buffers, key)

    def emit_many(self, values: Any, key: Any = None, to: Any = None) -> None:
        check_many("emit_many", values, key)
        if key is None:
            for value in values:
                self.emit(value, None, to)
        else:
            for value in values:
                self.emit(value, key(value), to)

    def emit_table(self, table: Any, by: Any = None, to: Any = None) -> None:
        from granules.wire.tables import Keys, as_table

        table, along = as_table(table), self._along(to)
        keys = None if by is None else Keys(table, by)
        parts: list[tuple[EdgePort, Sequence[Outlet] | None, Any]] = []
        for port in along:
            if keys is None or port.route in ("spread", "broadcast", "same"):
                if keys is None and port.route == "key":
                    raise GraphError(f"edge {port.name!r} routes by key: pass by= to emit_table")
                parts.append((port, _choose(port, by, None), table))
                continue
            size, route = len(port.outlets), None if port.route == "key" else _router(port)
            for index, part in keys.split(size, route):
                parts.append((port, [port.outlets[index]], part))
        if table.num_rows and self._may_send(along):
            for port, outlets, part in parts:
                encoded, size, buffers = encode(part)
                for outlet in outlets or (None,):
                    port.put(outlet, encoded, size, buffers)

    def _emit_anyhow(self, value: Any, key: Any, to: Any, final: bool, id: Any) -> None:
        along = self._along(to)
        routed = [(port, _choose(port, key, id)) for port in along]
        if not self._may_send(along):
            return
        encoded, size, buffers = encode(value)
        if key is not None or final or id is not None:
            if id is not None:
                index_of(id, 1)  # refuses an id whose copies might not be equal
            size += OVERHEAD + key.__sizeof__()
            key, id = freeze(key), freeze(id)
        for port, outlets in routed:
            entry = wrap(encoded, port.outlets[0].width, key, final, id)
            for outlet in outlets or (None,):
                port.put(outlet, again(entry), size, buffers, again(key))

    def _along(self, to: Any) -> list[EdgePort]:
        instance, ports = self.instance, self.ports
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot emit: use Schedule(at_start=True), and emit in run")
        if to is not None and to not in ports:
            raise GraphError(f"{unknown('edge', to, ports)} (from {instance.plan.name!r})")
        if not ports:
            raise GraphError(
                f"{instance.plan.name!r} has no edge to emit along: connect it to a stage, or use "
                "ctx.report to reach the host"
            )
        return list(ports.values()) if to is None else [ports[to]]

    def _may_send(self, along: list[EdgePort]) -> bool:
        """False where a recovery runs code again, which has sent this before."""
        instance = self.instance
        if instance.restoring:
            return False
        cut_short = instance.life.stopped or instance.job.cancelled
        if instance.life.loops and not cut_short and all(port.is_shut() for port in along):
            raise GraphError(
                f"edge {along[0].name!r} has closed, as its cycle was quiet, so the message would "
                "be lost: send feedback sooner, and none once ctx.inputs_ended"
            )
        return True


def _choose(port: EdgePort, key: Any, id: Any) -> Sequence[Outlet] | None:
    try:
        return port.choose(key, id)
    except Misrouted as error:
        raise GraphError(*error.args) from None


def _router(port: EdgePort) -> Callable[[Any], int]:
    """Gives the index that an edge's own function chooses for a key."""
    indices = {outlet: index for index, outlet in enumerate(port.outlets)}
    return lambda key: indices[(_choose(port, key, None) or ())[0]]
