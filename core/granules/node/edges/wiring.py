"""Making a node's ends of a job's edges."""

from collections.abc import Iterator

from granules.kernel.credit import UNBOUNDED, Inlet, Outlet
from granules.kernel.ending import Cycle
from granules.node.edges.port import EdgePort
from granules.node.edges.relay import Relay, relay_channel
from granules.node.instance import Scope
from granules.wire.protocol.plan import BACKLOG, CAPACITY, EdgePlan


class Wiring:
    def __init__(self, job: Scope) -> None:
        self.job = job
        self.inlets: list[Inlet] = []
        self.outlets: list[Outlet] = []
        self.fans: dict[int, int] = {}  # by channel to a relay, the receivers behind it
        entered, stages = job.plan.entered_cycles(), job.plan.stages
        self.cycles = [
            Cycle(unfed=number not in entered and not any(stages[n].inputs for n in cycle))
            for number, cycle in enumerate(job.plan.cycles)
        ]

    def wire(self, edge: EdgePlan) -> list[EdgePort]:
        """Gives the receivers their inlets, and returns the senders' ports."""
        plan = self.job.plan
        at, to = map(self.job.cycle_numbers.get, (edge.source, edge.target))
        cycle = self.cycles[at] if at is not None and at == to else None
        groups: dict[str, list[int]] = {}  # by machine, the receivers that share a relay
        if edge.route == "broadcast":
            for receiver, rank in enumerate(plan.stages[edge.target].ranks):
                groups.setdefault(plan.machines[rank], []).append(receiver)
            groups = {machine: group for machine, group in groups.items() if len(group) > 1}
        ports = list(self._ports(edge, groups))
        outlets = [outlet for port in ports for outlet in port.outlets]
        inlets, relays = self._receivers(edge, groups, cycle is not None)
        inlets += [relay.inlet for relay in relays]
        onward = [outlet for relay in relays for outlet in relay.outlets]
        self.inlets += inlets
        self.outlets += outlets + onward
        if cycle:
            cycle.link(outlets, inlets, edge.feedback)
            cycle.link(onward, (), False)
        return ports

    def _ports(self, edge: EdgePlan, groups: dict[str, list[int]]) -> Iterator[EdgePort]:
        machines, receivers = self.job.plan.machines, self.job.plan.stages[edge.target].ranks
        here, size = machines[self.job.links.rank], len(receivers)
        room = UNBOUNDED if edge.feedback else edge.capacity or CAPACITY
        for index, instance in self.job.members(edge.source).items():
            route = (
                instance.script.loads(edge.route) if isinstance(edge.route, bytes) else edge.route
            )
            port = EdgePort(instance, edge.name, route)
            for receiver in [index] if edge.route == "same" else range(size):
                channel, machine = (
                    edge.channel(index, receiver, size),
                    machines[receivers[receiver]],
                )
                if machine != here and machine in groups:
                    if receiver != groups[machine][0]:
                        continue
                    channel = relay_channel(channel)
                    self.fans[channel] = len(groups[machine])
                port.connect(channel, receivers[receiver], room, _width(edge))
            yield port

    def _receivers(
        self, edge: EdgePlan, groups: dict[str, list[int]], inner: bool
    ) -> tuple[list[Inlet], list[Relay]]:
        links, plan = self.job.links, self.job.plan
        senders, receivers = (plan.stages[n].ranks for n in (edge.source, edge.target))
        here, size = plan.machines[links.rank], len(receivers)
        capacity = CAPACITY if edge.feedback else edge.capacity or CAPACITY
        limit = edge.capacity or BACKLOG if edge.feedback else max(BACKLOG, 2 * capacity)
        group, prompt = groups.get(here, []), edge.route == "spread" and size > 1
        relayed = {s for s, rank in enumerate(senders) if group and plan.machines[rank] != here}
        inlets, relays = [], []
        for sender in relayed if group and receivers[group[0]] == links.rank else ():
            behind = [(edge.channel(sender, index, size), receivers[index]) for index in group]
            relays.append(Relay(links, relay_channel(behind[0][0]), senders[sender], behind))
        for index, owner in self.job.members(edge.target).items():
            for sender in [index] if edge.route == "same" else range(len(senders)):
                id = edge.channel(sender, index, size)
                rank = receivers[group[0]] if sender in relayed else senders[sender]
                inlet = Inlet(
                    id, rank, edge.name, sender, capacity, limit, prompt, inner, owner, _width(edge)
                )
                owner.life.box.add(inlet)
                inlets.append(inlet)
        return inlets, relays


def _width(edge: EdgePlan) -> int:
    """Two if keys choose the receiver, so that each message has one."""
    return 2 if edge.route == "key" or isinstance(edge.route, bytes) else 1
