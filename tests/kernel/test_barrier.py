from functools import partial, reduce
from operator import or_
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from granules.kernel.barrier import FEW, Barrier, goes_by, hops

STEPS = 4


@given(st.integers(1, 20), st.integers(0, 2**32))
def test_no_party_leaves_before_all_have_entered_and_each_gets_all_votes(network, size, seed):
    net = network(random := Random(seed))
    votes = [[1 << random.randrange(30) for _ in range(size)] for _ in range(STEPS)]
    entered, left, frames = [0] * size, [0] * size, [0] * size

    def leave(party, union):
        if union is not None:
            assert min(entered) > left[party] and union == reduce(or_, votes[left[party]])
            left[party] += 1

    def send(party, to, note):
        frames[party] += 1
        net.send(party, to, lambda: leave(to, barriers[to].receive(note)))

    def enter(party):
        entered[party] += 1
        leave(party, barriers[party].enter(votes[left[party]][party]))

    barriers = [Barrier(party, size, partial(send, party)) for party in range(size)]
    while net.step({p: partial(enter, p) for p in range(size) if left[p] == entered[p] < STEPS}):
        pass
    assert left == [STEPS] * size and not any(barrier.awaited() for barrier in barriers)
    assert frames == [STEPS * (size - 1 if size <= FEW else (size - 1).bit_length())] * size


@given(st.integers(1, 70))
def test_a_parcel_reaches_its_party_by_the_last_hop(size):
    for distance in range(size):
        for stride in (stride for strides in hops(size) for stride in strides):
            distance -= stride * goes_by(distance, stride, size)
        assert distance == 0
