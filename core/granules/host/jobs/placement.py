"""Which node each instance goes to, and which instance each partition."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from granules.model.errors import GraphError, NodeLost, unknown
from granules.model.graph import Stage
from granules.plugin.dataset import Partition
from granules.wire.protocol.plan import Settings


def place(
    stage: Stage,
    up: Sequence[Settings],
    every: Sequence[Settings],
    load: Counter[int],
    anywhere: bool,
) -> list[int]:
    """The rank of each instance: evenly, neighbours together, small stages on the idlest nodes."""
    if stage.placement is None:
        chosen = _idlest(up, stage.instances, load)
        placed = [chosen[i * len(chosen) // stage.instances] for i in range(stage.instances)]
        load.update(placed)
    else:
        placed = []
        parts = len(stage.placement)
        counts = Counter(index * parts // stage.instances for index in range(stage.instances))
        for part, wanted in enumerate(stage.placement):
            chosen = _idlest(_named(stage, wanted, up, every, anywhere), counts[part], load)
            ranks = [chosen[i * len(chosen) // counts[part]] for i in range(counts[part])]
            load.update(ranks)
            placed += ranks
    return placed


def _idlest(nodes: Sequence[Settings], count: int, load: Counter[int]) -> list[int]:
    ranks = [node.rank for node in nodes]
    idlest = set(sorted(ranks, key=load.__getitem__)[:count])
    return [rank for rank in ranks if rank in idlest]


def _named(
    stage: Stage,
    wanted: int | str,
    up: Sequence[Settings],
    every: Sequence[Settings],
    anywhere: bool,
) -> Sequence[Settings]:
    if found := [node for node in up if wanted in (node.number, node.machine)]:
        return found
    if anywhere:
        return up
    if any(wanted in (node.number, node.machine) for node in every):
        raise NodeLost(f"stage {stage.name!r} is placed on {wanted!r}, which is down")
    if isinstance(wanted, str):
        machines = {node.machine for node in every}
        raise GraphError(
            f"stage {stage.name!r} is placed on an {unknown('machine', wanted, machines)}"
        )
    raise GraphError(
        f"stage {stage.name!r} is placed on node {wanted}, but the nodes are 0 to {len(every) - 1}"
    )


def share_out(
    partitions: Sequence[Partition], instances: int, dealt: bool = False
) -> dict[int, Sequence[Partition]]:
    """Runs of neighbours, of about equal weight: each goes where its middle falls.

    If they are `dealt`, the instances take them in turn.
    """
    if dealt:
        return {i: partitions[i::instances] for i in range(min(instances, len(partitions)))}
    if len(partitions) <= instances:
        return {index: [partition] for index, partition in enumerate(partitions)}
    weights = [partition.weight for partition in partitions]
    if not sum(weights):
        weights = [1] * len(weights)
    total = sum(weights)
    shares: dict[int, list[Partition]] = {}
    for partition, weight, end in zip(partitions, weights, accumulate(weights), strict=True):
        index = min(int((end - weight / 2) * instances / total), instances - 1)
        shares.setdefault(index, []).append(partition)
    return dict(shares)
