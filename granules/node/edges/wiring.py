"""Making a node's ends of an edge."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING

from granules.kernel.credit import UNBOUNDED, Inlet
from granules.node.edges.port import Port
from granules.node.edges.relay import Relay, relay_channel
from granules.wire.plan import BACKLOG, CAPACITY, EdgePlan

if TYPE_CHECKING:
    from granules.node.job import Deployment


def wire(job: Deployment, edge: EdgePlan) -> None:
    senders, receivers = (job.plan.stages[n].ranks for n in (edge.source, edge.target))
    same, size, machines = edge.route == "same", len(receivers), job.plan.machines
    capacity = CAPACITY if edge.feedback else edge.capacity or CAPACITY
    limit = edge.capacity or BACKLOG if edge.feedback else max(BACKLOG, 2 * capacity)
    cycle = next((c for c in job.cycles if {edge.source, edge.target} <= c.stages), None)
    here = machines[job.node.rank]
    groups: dict[str, list[int]] = {}  # by machine, the receivers that share a relay
    if edge.route == "broadcast":
        for receiver, rank in enumerate(receivers):
            groups.setdefault(machines[rank], []).append(receiver)
        groups = {machine: group for machine, group in groups.items() if len(group) > 1}

    for index, instance in job.stages[edge.source].items():
        route = pickle.loads(edge.route) if isinstance(edge.route, bytes) else edge.route
        port = instance.ports[edge.name] = Port(instance, edge.name, route)
        for receiver in [index] if same else range(size):
            channel, machine = edge.channel(index, receiver, size), machines[receivers[receiver]]
            if machine != here and machine in groups:
                if receiver != groups[machine][0]:
                    continue
                channel = relay_channel(channel)
                job.fans[channel] = len(groups[machine])
            room = UNBOUNDED if edge.feedback else capacity
            job.outlets[channel] = port.add(channel, receivers[receiver], room)
        if cycle:
            cycle.outlets += port.outlets
            cycle.feedback += port.outlets if edge.feedback else []

    relayed = {s for s, rank in enumerate(senders) if here in groups and machines[rank] != here}
    relay_rank = receivers[groups[here][0]] if relayed else None
    for sender in relayed if relay_rank == job.node.rank else ():
        behind = [(edge.channel(sender, index, size), receivers[index]) for index in groups[here]]
        relay = Relay(job, relay_channel(behind[0][0]), senders[sender], behind)
        job.relays[relay.id] = relay
        job.outlets.update({outlet.id: outlet for outlet in relay.outlets})
        if cycle:
            cycle.inlets.append(relay)
            cycle.outlets += relay.outlets

    prompt = edge.route == "spread" and size > 1
    for index, instance in job.stages[edge.target].items():
        for sender in [index] if same else range(len(senders)):
            channel = edge.channel(sender, index, size)
            rank = relay_rank if relay_rank and sender in relayed else senders[sender]
            inlet = Inlet(channel, rank, edge.name, sender, capacity, limit, prompt)
            inlet.owner, job.inlets[channel] = instance, inlet
            instance.life.box.add(inlet)
            if cycle:
                cycle.inlets.append(inlet)
            else:
                instance.outside.append(inlet)
