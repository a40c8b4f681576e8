from collections import Counter, deque
from functools import partial
from math import ceil, log2
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules.kernel.tiers import Tiered

SHAPES = st.lists(st.integers(1, 3), min_size=2, max_size=11)
SEEDS = st.integers(0, 2**32)


def machines(shape, random):
    parties = list(range(sum(shape)))
    random.shuffle(parties)
    return [sorted(parties.pop() for _ in range(count)) for count in shape]


def parties_of(groups, send):
    size = sum(map(len, groups))
    return [Tiered(me, groups, partial(send, me), lambda c: c[0] == "local") for me in range(size)]


@settings(max_examples=50)
@given(SHAPES, st.sampled_from([0, 0.2, 1]), SEEDS)
def test_no_step_ends_early_and_a_local_one_stays_on_its_machine(network, shape, density, seed):
    random = Random(seed)
    net, groups, size = network(random), machines(shape, random), sum(shape)
    home = {party: group for group in groups for party in group}
    calls = {}  # each machine makes its own number of local steps between the others
    for group in groups:
        steps = [
            call
            for n in range(3)
            for call in [*(("local", n, k) for k in range(random.randrange(3))), ("all", n)]
        ]
        calls.update({party: deque(steps) for party in group})
    entered, inside = {}, set()

    def company(me, call):
        return home[me] if call[0] == "local" else range(size)

    def leave(me, notes):
        if notes is not None:
            call = calls[me].popleft()
            assert all((p, call) in entered for p in company(me, call)), "a step ended early"
            assert sorted(note[1:] for note in notes) == [
                (p, call, p, entered[p, call].get(me)) for p in company(me, call)
            ]
            inside.remove(me)
        assert parties[me].inside == (me in inside)

    def send(me, to, note):
        assert to != me
        assert to in home[me] or (me, to) == (home[me][0], home[to][0])
        net.send(me, to, lambda: leave(to, parties[to].receive(note)))

    def enter(me):
        call = calls[me][0]
        parcels = {to: (me, to, call) for to in company(me, call) if random.random() < density}
        entered[me, call] = parcels
        inside.add(me)
        leave(me, parties[me].enter(call, me, parcels or None))

    parties = parties_of(groups, send)
    while net.step({p: partial(enter, p) for p in calls if calls[p] and p not in inside}):
        pass
    assert not any(calls.values())
    assert not any(party.awaited() for party in parties)


@given(SHAPES, st.lists(st.integers(0, 99), min_size=1, max_size=6), SEEDS)
def test_any_party_can_open_a_ballot_and_none_opens_without_a_reason(network, shape, news, seed):
    random = Random(seed)
    net, groups, size = network(random), machines(shape, random), sum(shape)
    votes, cast, ballots = [0] * size, [0] * size, [[] for _ in range(size)]

    def review(me, notes=None):
        party = parties[me]
        if notes:
            ballots[me].append(sum(note[3] for note in notes))
        if not party.inside and (votes[me] != cast[me] or party.awaited()):
            party.knock()
            cast[me] = votes[me]
            review(me, party.enter("ballot", cast[me], None))

    def send(me, to, note):
        net.send(me, to, lambda: review(to, parties[to].receive(note)))

    def change():
        me = pending.pop() % size
        votes[me] += 1
        review(me)

    parties, pending = parties_of(groups, send), list(news)
    while net.step({"change": change} if pending else None):
        assert len(ballots[0]) <= len(news)
    assert all(seen == ballots[0] for seen in ballots)
    assert ballots[0][-1] == len(news)
    assert not any(party.inside for party in parties)


@pytest.mark.parametrize(("count", "each"), [(2, 8), (8, 3), (9, 3), (64, 4), (512, 1)])
def test_frames_across_the_network_grow_as_log_m_for_each_machine(count, each):
    frames, across, done = deque(), Counter(), 0

    def send(me, to, note):
        across[me // each] += me // each != to // each
        frames.append((to, note))

    parties = parties_of([range(m * each, (m + 1) * each) for m in range(count)], send)
    for party in parties:
        party.enter("sync", None, None)
    while frames:
        to, note = frames.popleft()
        done += len(parties[to].receive(note) or ()) == count * each
    assert done == count * each
    assert set(across.values()) == {count - 1 if count <= 8 else ceil(log2(count))}
