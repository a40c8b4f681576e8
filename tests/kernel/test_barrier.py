from collections import Counter, deque
from functools import partial
from math import ceil, log2
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules.kernel.barrier import Barrier, Dissemination, barrier


def supersteps(net, kind, size, steps, density):
    """Parties enter whenever they like. Every exit is checked."""
    parcels = [
        [
            {to: (step, party, to) for to in range(size) if net.random.random() < density}
            for party in range(size)
        ]
        for step in range(steps)
    ]
    entered, left = [0] * size, [0] * size

    def leave(me, notes):
        if notes is not None:
            step = left[me]
            assert min(entered) > step, "a superstep ended early"
            assert sorted(notes) == [
                (step, party, f"call {party}", (step, party), parcels[step][party].get(me))
                for party in range(size)
            ]
            left[me] += 1
        assert parties[me].inside == (entered[me] > left[me])

    def send(me, to, note):
        assert to != me
        net.send(me, to, lambda: leave(to, parties[to].receive(note)))

    def enter(me):
        step = entered[me]
        entered[me] += 1
        leave(me, parties[me].enter(f"call {me}", (step, me), parcels[step][me] or None))

    parties = [kind(me, size, partial(send, me)) for me in range(size)]
    while net.step({p: partial(enter, p) for p in range(size) if entered[p] == left[p] < steps}):
        pass
    assert left == [steps] * size
    assert not any(party.inbox or party.early for party in parties)


@pytest.mark.parametrize("kind", [Barrier, Dissemination])
@settings(max_examples=80)
@given(st.integers(1, 13), st.sampled_from([0, 0.1, 0.5, 1]), st.integers(0, 2**32))
def test_no_step_ends_early_and_parcels_arrive_in_theirs(network, kind, size, density, seed):
    supersteps(network(Random(seed)), kind, size, 4, density)


def test_a_barrier_that_does_not_wait_for_parcels_is_caught(network):
    class Hasty(Dissemination):
        def _tell(self):
            self.notices = []
            super()._tell()

    with pytest.raises(AssertionError):
        supersteps(network(Random(0)), Hasty, 9, 4, 0.5)


@pytest.mark.parametrize("kind", [Barrier, Dissemination])
@given(st.integers(2, 20), st.integers(0, 19), st.integers(0, 2**32))
def test_one_party_that_enters_draws_in_all_that_watch_their_inbox(
    network, kind, size, first, seed
):
    net, done = network(Random(seed)), []

    def receive(me, note):
        party = parties[me]
        notes = party.receive(note)
        if notes is None and party.inbox and not party.inside:
            notes = party.enter("ballot", me, None)
        if notes:
            done.append(me)

    def send(me, to, note):
        net.send(me, to, partial(receive, to, note))

    parties = [kind(me, size, partial(send, me)) for me in range(size)]
    parties[first % size].enter("ballot", first, None)
    while net.step():
        pass
    assert sorted(done) == list(range(size))


@pytest.mark.parametrize("size", [2, 8, 9, 16, 33, 100, 256, 1024])
def test_frames_per_node_grow_as_log_p(size):
    frames, sent, done = deque(), Counter(), 0

    def send(me, to, note):
        sent[me] += 1
        frames.append((to, note))

    parties = [barrier(me, size, partial(send, me)) for me in range(size)]
    for party in parties:
        party.enter("sync", None, None)
    while frames:
        to, note = frames.popleft()
        done += len(parties[to].receive(note) or ()) == size
    assert done == size
    assert set(sent.values()) == {size - 1 if size <= 8 else ceil(log2(size))}
