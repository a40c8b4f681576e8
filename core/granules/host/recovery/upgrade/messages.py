"""Giving the messages that wait in a checkpoint to the instances that would get them now."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from granules.host.recovery.identity.outline import Link, StageOutline
from granules.host.recovery.upgrade.changes import Changes
from granules.model.graph import Edge
from granules.model.keys import index_of

Inlets = dict[tuple[str, int], dict[str, Any]]
"""One instance's, by edge and sender. A message that waits is a value, key, final flag and id."""


def check_removed(changes: Changes) -> None:
    for link in changes.old.routes.keys() - changes.new.routes.keys():
        if count := sum(len(inlet["waiting"]) for _, _, inlet in _saved(changes, link)):
            what = f"edge {link.name!r} is gone, and {count:,} messages wait on it"
            name = link.name if link.target in changes.new.stages else link.target
            changes.lose(what, name, link.name, link.target, cure="Let the old graph take them")


def inlets(changes: Changes, now: StageOutline) -> tuple[list[Inlets], list[set[Any] | None]]:
    """By index, each instance's inlets and the ids that it has seen.

    None counts as ended, since senders that have ended say so again.
    """
    was = changes.old.stages[now.name]
    seen = [engine.get("ids") or set() for engine in changes.engines(was)]
    found: list[Inlets] = [{} for _ in range(now.size)]
    unseen: list[set[Any]] = [set() for _ in range(now.size)]
    moved = was.size != now.size
    for edge in changes.planner.edges:
        if edge.target.name != now.name:
            continue
        link = Link(edge.name, edge.source.name, now.name)
        kept = link in changes.old.routes and link.name not in changes.drop
        saved = _saved(changes, link) if kept else []
        counts = {(index, sender): inlet for index, sender, inlet in saved}
        for index, own in enumerate(found):
            for sender in [index] if edge.route == "same" else range(edge.source.instances):
                old = counts.get((index % was.size, sender), {"sequence": 0, "finals": 0})
                own[edge.name, sender] = old | {"ended": False, "waiting": []}
        moved |= kept and changes.moves(link)
        if not any(inlet["waiting"] for _, _, inlet in saved):
            continue
        mover = _Mover(changes, edge, link)
        for index, sender, inlet in saved:
            for message in inlet["waiting"]:
                for to in mover.receivers(index, message):
                    found[to][edge.name, mover.sender(sender, to, message)]["waiting"].append(
                        message
                    )
                    if message[3] is not None and message[3] not in seen[index]:
                        unseen[to].add(message[3])
    if not moved:
        return found, [ids or None for ids in seen]
    every = set().union(*seen)  # an id does not say which key it came with
    return found, [every - ids or None for ids in unseen]


def _saved(changes: Changes, link: Link) -> list[tuple[int, int, dict[str, Any]]]:
    """An old edge's inlets, each with its receiver and sender."""
    return [
        (index, sender, inlet)
        for index, engine in enumerate(changes.engines(changes.old.stages[link.target]))
        for (name, sender), inlet in engine["inlets"].items()
        if name == link.name
    ]


class _Mover:
    def __init__(self, changes: Changes, edge: Edge, link: Link) -> None:
        self.changes, self.edge, self.link = changes, edge, link
        self.before, self.size = changes.old.stages[link.target].size, edge.target.instances
        self.senders = edge.source.instances
        self.moves, self.turns = changes.moves(link), Counter[int]()
        self.copied = changes.old.routes[link] == "broadcast"
        self.resized = changes.old.stages[link.source].size != self.senders
        self.keyed_senders = any(
            other.target is edge.source and other.route == "key" for other in changes.planner.edges
        )
        schedule = edge.target.schedule
        self.in_step = schedule is not None and schedule.on_data == "all"

    def receivers(self, index: int, message: Any) -> Sequence[int]:
        route, size, (_, key, _, id) = self.edge.route, self.size, message
        if self.in_step and (self.resized or (self.moves and route != "broadcast")):
            return self._lose("its receivers take one from each sender in step")
        if not self.moves:
            return [index]
        if self.copied and route == "broadcast":
            return range(index, size, self.before)
        if self.copied and self.before > 1:
            return self._lose("some of its receivers may have taken their copies")
        if route == "broadcast":
            return range(size)
        if route == "same":
            return [index % size]
        if route == "spread":
            self.turns[index] += 1
            return [(index + self.turns[index]) % size if id is None else index_of(id, size)]
        if isinstance(route, str):
            if key is None and size > 1:
                return self._lose("they have no keys for its new route")
            return [index_of(key, size)]
        try:
            return [range(size).index(route(key, size))]
        except Exception as error:
            return self._lose(f"its route gives no index for one ({type(error).__name__})")

    def sender(self, sender: int, receiver: int, message: Any) -> int:
        """A key's later messages must queue behind its earlier ones, wherever they come from."""
        if self.edge.route == "same":
            return receiver
        if not self.resized:
            return sender
        if self.keyed_senders and message[1] is not None and self.edge.route == "key":
            return index_of(message[1], self.senders)
        return 0  # whose messages are the first to be taken

    def _lose(self, why: str) -> Sequence[int]:
        what = f"the messages that wait on edge {self.link.name!r} cannot be moved, as {why}"
        self.changes.lose(
            what, self.link.name, self.link.target, cure="Let the old graph take them"
        )
        return ()
