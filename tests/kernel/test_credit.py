from collections import deque
from functools import partial
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from granules.kernel.credit import BATCH, UNBOUNDED, Inlet, Outlet, Sender
from granules.kernel.mailbox import Mailbox

MESSAGES = 40


class Way:
    """One sender's channel into a mailbox."""

    def __init__(self, net, box, number, capacity, prompt):
        self.net, self.box, self.number, self.capacity = net, box, number, capacity
        self.outlet = Outlet(number, 0, capacity, Sender(), deque())
        self.inlet = Inlet(number, 0, "ab"[number % 2], number, capacity, UNBOUNDED, prompt)
        box.add(self.inlet)
        self.sent = self.taken = self.largest = 0

    def emit(self):
        outlet, message = self.outlet, (self.number, self.sent)
        before, size = outlet.emitted, self.net.random.choice([16, 16, 50, 1000, 2 * BATCH])
        if not outlet.push(message, size):
            self.flush()
            if outlet.full:
                return
            outlet.push(message, size, anyway=True)
        assert before - self.inlet.taken < self.capacity
        self.largest = max(self.largest, size)
        self.sent += 1

    def flush(self):
        values, size = self.outlet.cut()
        if values:
            assert size < BATCH + self.largest
            self.net.send(self.number, "box", partial(self.box.put, self.inlet, values, size))

    def end(self):
        self.outlet.end()
        self.net.send(self.number, "box", partial(self.box.end, self.inlet))

    def moves(self):
        if self.sent < MESSAGES and not self.outlet.full:
            yield self.emit
        if self.outlet.pending:
            yield self.flush
        elif self.sent == MESSAGES and not self.outlet.ended:
            yield self.end


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([1, 3, 40, 2000, 10 * BATCH]), min_size=1, max_size=4),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_messages_arrive_once_in_order_with_a_bounded_backlog(network, capacities, prompt, seed):
    net, box = network(random := Random(seed)), Mailbox()
    ways = [Way(net, box, n, capacity, prompt) for n, capacity in enumerate(capacities)]

    def receive():
        edge, limit = random.choice([None, "a", "b"]), random.choice([None, 0, 1, 3])
        there = sum(w.inlet.count - w.taken for w in ways if edge in (None, w.inlet.edge))
        taken = box.take(edge, limit)
        assert sum(len(run[2]) for run in taken) == (there if limit is None else min(there, limit))
        for inlet, first, values in taken:
            way = ways[inlet.sender]
            assert first == way.taken
            assert values == [(way.number, first + n) for n in range(len(values))]
            way.taken += len(values)
        box.settle()
        while box.owed:
            inlet = box.owed.pop()
            credit = partial(ways[inlet.sender].outlet.credit, inlet.returned)
            net.send("box", inlet.sender, credit)

    def moves():
        found = [move for way in ways for move in way.moves()] + [receive] * bool(box.active)
        return {move: move for move in found}

    while net.step(moves()):
        assert set(box.active) == {way.inlet for way in ways if way.inlet.count > way.taken}
        assert box.open == sum(not inlet.ended for inlet in box.inlets)
        assert box.lacking == sum(not (inlet.ended or inlet.batches) for inlet in box.inlets)
        for way in ways:
            assert way.outlet.emitted - way.inlet.taken < way.capacity + way.largest
    for way in ways:
        assert (way.taken, way.inlet.taken, way.inlet.ended) == (MESSAGES, way.outlet.emitted, True)
        assert not prompt or way.outlet.returned == way.outlet.emitted


def mailbox(senders, limit=UNBOUNDED):
    box = Mailbox()
    for sender in range(senders):
        box.add(Inlet(sender, 0, "in", sender, 100, limit, False))
    return box


def test_senders_take_turns_under_a_limit():
    box = mailbox(3)
    for inlet in box.inlets:
        box.put(inlet, [inlet.sender] * 2, 20)
    assert [box.take(None, 1)[0][2] for _ in range(6)] == [[0], [1], [2]] * 2


def test_a_backlog_past_its_limit_is_refused_but_an_empty_inlet_admits_any_size():
    box = mailbox(1, limit=100)
    (inlet,) = box.inlets
    assert box.put(inlet, ["huge"], 10**9)
    assert not box.put(inlet, ["more"], 1)
    assert box.take(None, None) == [(inlet, 0, ["huge"])]
    assert box.put(inlet, ["more"], 1)


def test_messages_for_a_finished_receiver_are_dropped_and_counted():
    outlet = Outlet(0, 0, 10, Sender(), deque())
    assert outlet.push("sent", 50) and not outlet.push("too much", 1)
    assert (outlet.cut(), outlet.full) == ((["sent"], 50), True)
    outlet.close()
    outlet.credit(1)
    assert outlet.push("late", 50, anyway=True) and outlet.push("later", 50, anyway=True)
    assert (outlet.cut(), outlet.full, outlet.count, outlet.dropped) == (([], 0), False, 1, 2)
