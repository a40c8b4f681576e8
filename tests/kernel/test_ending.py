"""Whole graphs on a simulated network. Every decision is the kernel's own, as on a node."""

from collections import deque
from functools import partial
from itertools import product
from math import inf
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules.kernel.ballot import Ballot
from granules.kernel.barrier import Barrier
from granules.kernel.credit import UNBOUNDED, Inlet, Outlet
from granules.kernel.ending import Census, Cycle, cycles
from granules.kernel.life import Life
from granules.kernel.routing import Port
from granules.kernel.schedule import Schedule
from granules.kernel.state import ACTIVATED, TERMINATE
from granules.kernel.votes import LACKS, RUN, STOP, TIMER

SIZE = 16  # of every message


class EndedEarly(AssertionError):
    pass


class Deadlock(AssertionError):
    pass


class Channel:
    def __init__(self, net, sender, receiver, capacity, feedback, inner):
        self.net, self.sender, self.receiver = net, sender, receiver
        self.capacity, self.feedback = capacity, feedback
        port = Port(sender.life, "edge", "same", None)
        room = UNBOUNDED if feedback else capacity
        self.outlet = port.add(Outlet(0, receiver.node, room, port, deque(maxlen=0)))
        self.inlet = Inlet(0, sender.node, "edge", 0, capacity, inner=inner, owner=self)
        self.sent = self.taken = 0
        sender.outputs.append(self)
        receiver.inputs.append(self)
        receiver.life.box.add(self.inlet)

    def forward(self, call, *args):
        self.net.send(self.sender.node, self.receiver.node, partial(call, self.inlet, *args))

    def flush(self):
        values, size = self.outlet.cut()
        if values:
            self.forward(self.receiver.life.box.put, values, size)

    def end(self):
        if not self.outlet.ended:
            self.flush()
            self.outlet.end()
            self.forward(self.receiver.life.box.end)


class Actor:
    """A message holds its number and the hops it has left. A source makes three in each round."""

    def __init__(self, world, stage, node, life):
        self.world, self.stage, self.node, self.life = world, stage, node, life
        self.inputs, self.outputs, self.kept = [], [], []
        self.round = self.blocked = self.ballot = None
        self.last_rounds = 0

    def join(self, members):
        """As one member of a gang, each on a node of its own."""

        def send(party, note):
            other = members[party]
            self.world.net.send(self.node, other.node, partial(other.hear, note))

        self.ballot = Ballot([self.life], Barrier(members.index(self), len(members), send))

    def hear(self, note):
        self.decide(self.ballot.barrier.receive(note))

    def vote(self):
        self.decide(self.ballot.vote(self.world.now))

    def decide(self, votes):
        if votes is not None:
            self.ballot.decide(votes, self.world.now)

    def move(self):
        """What it can do next, if anything."""
        life, ballot, now = self.life, self.ballot, self.world.now
        if self.round is not None:
            return None if self.blocked and self.blocked.outlet.full else self.resume
        if life.is_resting():
            while ballot and ballot.is_resting() and ballot.is_due(now):
                self.vote()
            lacks = ballot.votes & LACKS if ballot else life.box.lacking
            if life.next(now) not in (RUN, STOP) and lacks and self.world.prepays:
                life.box.prepay()
                self.repay()
        if life.is_resting() or life.state is TERMINATE:
            return None
        return self.begin if life.state is ACTIVATED else self.terminate

    def begin(self):
        if self.life.begin(self.world.now):
            self.last_rounds += self.life.last
            self.round = self.run()

    def resume(self):
        self.blocked = next(self.round, None)

    def run(self):
        random, life = self.world.net.random, self.life
        hops = [] if self.inputs else [self.world.hops] * 3
        limit = None if life.box.whole else random.choice([None, 1, 2])
        skips = self.world.lazy and not life.box.whole and random.random() < 0.4
        for inlet, _, values in [] if skips else life.box.take(None, limit):
            for number, left in values:
                assert number == inlet.owner.taken, "lost, doubled or out of order"
                inlet.owner.taken += 1
                hops += [left - 1] * bool(left)
        self.repay()
        if life.grid:  # it keeps what it has for its next tick
            self.kept += hops
            hops, self.kept = (
                (self.kept, []) if life.cause & TIMER or life.last else ([], self.kept)
            )
        yield
        for left in hops if self.outputs else ():
            for channel in random.choices(self.outputs, k=random.choice(self.world.fan)):
                if not channel.outlet.push((channel.sent, left), SIZE):
                    self.flush()
                    yield channel
                    channel.outlet.push((channel.sent, left), SIZE, anyway=True)
                channel.sent += 1
        self.flush()
        yield
        life.end(self.world.now)
        self.round = None
        if self.ballot:
            self.vote()

    def flush(self):
        for channel in self.outputs:
            channel.flush()

    def repay(self):
        while self.life.box.owed:
            inlet = self.life.box.owed.pop()
            credit = partial(inlet.owner.outlet.credit, inlet.returned)
            self.world.net.send(self.node, inlet.rank, credit)

    def terminate(self):
        self.life.terminate()
        for channel in self.outputs:
            channel.end()


class Watch:
    """The host's census of one cycle."""

    def __init__(self, world, stages, waves):
        self.world, self.net = world, world.net
        members = [actor for actor in world.actors if actor.stage in stages]
        self.channels = [c for a in members for c in a.outputs if c.receiver.stage in stages]
        self.parts = {actor.node: Cycle(unfed=False) for actor in members}
        for actor in members:
            self.parts[actor.node].join(actor.life, actor.ballot)
        for one in self.channels:
            self.parts[one.sender.node].link([one.outlet], [], one.feedback)
            self.parts[one.receiver.node].link([], [one.inlet], False)
        self.census, self.asked = Census(self.parts, waves), set()
        self.probe()

    def probe(self):
        for node in self.census.nodes:
            self.net.send("host", node, partial(self.asked.add, node))

    def answer_probes(self):
        for node in sorted(self.asked):
            if counts := self.parts[node].counts(self.world.now):
                self.asked.remove(node)
                self.net.send(node, "host", partial(self.hear, node, counts))

    def hear(self, node, counts):
        if not self.census.answer(node, counts):
            return
        if not self.census.quiet:
            self.probe()
            return
        if any(c.sent > c.taken for c in self.channels if not c.receiver.life.box.whole):
            raise EndedEarly
        for channel in self.channels:
            if channel.feedback:
                self.net.send("host", channel.sender.node, channel.end)


class World:
    """`stages` holds each one's nodes, `on_data` and `gang`, and `edges` capacity and feedback."""

    def __init__(
        self, net, stages, edges, hops=5, fan=(0, 1, 1, 2), waves=2, prepays=True, lazy=False
    ):
        self.net, self.hops, self.fan, self.prepays = net, hops, fan, prepays
        self.actors, self.now, self.lazy = [], 0, lazy
        for stage, (nodes, on_data, gang) in enumerate(stages):
            fed = any(target == stage for _, target, _, _ in edges)
            every = net.random.choice([None, 2]) if lazy else None
            schedule = Schedule(on_data=on_data, every=every) if fed else Schedule(count=2)
            members = [Actor(self, stage, node, Life(schedule, fed, gang)) for node in nodes]
            for member in members if gang else ():
                member.join(members)
            self.actors += members
        loops = cycles(edge[:2] for edge in edges)
        self.channels = [
            Channel(net, sender, receiver, capacity, feedback, any({a, b} <= c for c in loops))
            for a, b, capacity, feedback in edges
            for sender, receiver in product(self.actors, repeat=2)
            if (sender.stage, receiver.stage) == (a, b)
        ]
        self.watches = [Watch(self, cycle, waves) for cycle in loops]
        for actor in self.actors:
            actor.life.set_up()
            actor.vote() if actor.ballot else actor.life.start(0)

    def run(self):
        for _ in range(30_000):
            moves = {actor: move for actor in self.actors if (move := actor.move())}
            for watch in self.watches:
                watch.answer_probes()
            if not self.net.step(moves):
                living = [a.life for a in self.actors if a.life.state is not TERMINATE]
                if (
                    alarm := min((x.alarm for x in living if x.alarm > self.now), default=inf)
                ) == inf:
                    break
                self.now = alarm
            for channel in self.channels:
                if not channel.feedback and not channel.receiver.life.box.whole:
                    assert channel.outlet.emitted - channel.inlet.taken < channel.capacity + SIZE
        if any(actor.life.state is not TERMINATE for actor in self.actors):
            raise Deadlock
        for channel in self.channels:
            assert channel.taken == channel.sent - channel.outlet.dropped
        assert all(actor.last_rounds == bool(actor.inputs) for actor in self.actors)
        return self


@st.composite
def graphs(draw, on_data):
    """Stage 0 is a source, and an edge that does not lead forward is feedback."""
    size = draw(st.integers(2, 6))
    nodes = st.lists(st.integers(0, 2), min_size=1, max_size=2)
    stages = [(draw(nodes), draw(on_data), draw(st.booleans())) for _ in range(size)]
    pairs = [(draw(st.integers(0, stage - 1)), stage) for stage in range(1, size)]
    inner = st.integers(1, size - 1)
    pairs += draw(st.lists(st.tuples(inner, inner), min_size=1, max_size=5))
    capacities = st.sampled_from([1, SIZE, 3 * SIZE])
    return stages, [(a, b, draw(capacities), b <= a) for a, b in pairs]


seeds = st.integers(0, 2**32)


@settings(max_examples=200)
@given(graphs(st.just(True)), seeds)
def test_any_graph_ends_with_every_message_taken(network, graph, seed):
    world = World(network(Random(seed)), *graph).run()
    assert not any(channel.outlet.dropped for channel in world.channels)


@settings(max_examples=200)
@given(graphs(st.sampled_from([True, "all"])), seeds)
def test_tasks_that_wait_for_all_never_deadlock_a_graph(network, graph, seed):
    world = World(network(Random(seed)), *graph).run()
    assert not any(channel.outlet.dropped for channel in world.channels if not channel.feedback)


@settings(max_examples=200)
@given(graphs(st.just(True)), seeds)
def test_tasks_that_skip_rounds_or_send_on_ticks_lose_nothing(network, graph, seed):
    world = World(network(Random(seed)), *graph, lazy=True).run()
    assert not any(channel.outlet.dropped for channel in world.channels)
    assert not any(actor.kept for actor in world.actors)


def loop(feedback):
    stages = [([0], True, False), ([0, 1], True, False), ([1, 2], True, False)]
    return stages, [(0, 1, 1, False), (1, 2, 1, False), (2, 1, 1, feedback)]


def test_one_wave_ends_a_cycle_early_where_two_do_not(network):
    early = []
    for seed in range(200):
        try:
            World(network(Random(seed)), *loop(True), hops=8, waves=1).run()
        except EndedEarly:
            early.append(seed)
    assert early
    for seed in early:
        World(network(Random(seed)), *loop(True), hops=8, waves=2).run()


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_with_every_edge_bounded_deadlocks(network, seed):
    World(network(Random(seed)), *loop(True), hops=4, fan=[3]).run()
    with pytest.raises(Deadlock):
        World(network(Random(seed)), *loop(False), hops=4, fan=[3]).run()


def test_a_task_that_lacks_a_message_deadlocks_unless_it_frees_its_other_senders(network):
    stages = [([0], True, False), ([1], True, False), ([2], "all", False)]
    edges = [(0, 1, 1, False), (0, 2, 1, False), (1, 2, 1, False)]
    World(network(Random(0)), stages, edges, hops=0, fan=[4]).run()
    with pytest.raises(Deadlock):
        World(network(Random(0)), stages, edges, hops=0, fan=[4], prepays=False).run()


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=14))
def test_cycles_are_the_sets_of_stages_that_reach_each_other(edges):
    paths = set(edges)
    for via, a, b in product(range(7), repeat=3):
        if (a, via) in paths and (via, b) in paths:
            paths.add((a, b))
    mutual = {frozenset(b for b in range(7) if {(a, b), (b, a)} <= paths) for a in range(7)}
    assert sorted(map(sorted, cycles(edges))) == sorted(sorted(c) for c in mutual if c)


@pytest.mark.parametrize(
    ("waves", "quiet"),
    [
        ([[(1, 0), (0, 1)]] * 2, True),
        ([[(1, 0), (0, 1)]], False),
        ([[(1, 0), (0, 0)]] * 3, False),
        ([[(0, 0), None]] * 3, False),
        ([[(1, 0), (0, 1)], [(1, 1), (1, 1)]], False),
        ([[(0, 0), (0, 0)], [(0, 0), None], [(0, 0), (0, 0)]], False),
    ],
)
def test_quiet_takes_two_equal_balanced_waves_in_a_row(waves, quiet):
    census = Census([0, 1])
    for wave in waves:
        assert [census.answer(node, counts) for node, counts in enumerate(wave)] == [False, True]
    assert census.quiet == quiet
