import inspect
from datetime import timedelta
from functools import reduce
from itertools import product
from math import inf
from operator import or_

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules.kernel.credit import UNBOUNDED, Inlet
from granules.kernel.life import Life
from granules.kernel.schedule import Schedule
from granules.kernel.state import ACTIVATED, DORMANT, INITIALIZE, TERMINATE
from granules.kernel.votes import RUN, STOP, TRIGGER, VERDICT, WAIT

AXES = {
    "count": [None, 0, 1, 4],
    "every": [None, 2, 5],
    "on_data": [False, True, "all"],
    "at_start": [False, True],
    "delay": [0, 3],
    "missed": ["coalesce", "skip", "all"],
}
schedules = st.builds(Schedule, **{axis: st.sampled_from(of) for axis, of in AXES.items()})


class Model:
    """The promises about schedules, with lists and whole seconds."""

    def __init__(self, schedule, senders):
        self.queues = [[] for _ in range(senders)]
        self.ended = [False] * senders
        self.news = True
        self.done = self.stopped = self.held = self.extra = False
        self.again = False  # it left its data when no more could come
        self.adopt(schedule, 0)

    def adopt(self, schedule, now):
        self.schedule, self.rounds, self.opens = schedule, 0, now + schedule.delay
        self.idle_ticks = 0
        first = now + (schedule.delay or schedule.every or 0)
        self.ticks = list(range(int(first), 2000, int(schedule.every))) if schedule.every else []
        self.extra |= schedule.at_start
        self.done |= schedule.count == 0
        if self.stopped:
            self.stop()

    def stop(self):
        self.stopped, self.news, self.ticks, self.opens = True, True, [], 0
        self.done |= not (self.queues or self.schedule.on_data)

    def facts(self, now):
        whole = self.schedule.on_data == "all"
        driven = bool(self.schedule.on_data) or self.stopped
        data = driven and any(self.queues) and (self.news or whole or self.again)
        waits = any(self.queues) and bool(self.ticks) and self.idle_ticks < 10
        empty = [not q and not ended for q, ended in zip(self.queues, self.ended, strict=True)]
        return {
            "done": self.done,
            "held": self.held or now < self.opens,
            "timer": bool(self.ticks) and self.ticks[0] <= now,
            "ready": self.extra or not (driven or self.schedule.every),
            "data": data,
            "lacks": whole and any(empty),
            "goes on": not driven or data or waits or self.extra or not all(self.ended),
        }

    def skip_ticks(self, now):
        self.ticks = [tick for tick in self.ticks if tick > now]


def judge(members):
    """The verdict and the trigger for the facts of one instance, or of a gang's members."""
    holds = {fact: any(facts[fact] for facts in members) for fact in members[0]}
    data = holds["data"] and not holds["lacks"]
    due = holds["timer"] or holds["ready"] or data or not holds["goes on"]
    verdict = STOP if holds["done"] else RUN if due and not holds["held"] else WAIT
    return verdict, (holds["timer"], data), holds


class Member:
    """A real life beside its model."""

    def __init__(self, schedule, senders):
        self.life, self.model = Life(schedule, True), Model(schedule, senders)
        self.inlets = [Inlet(n, 0, "in", n, UNBOUNDED) for n in range(senders)]
        for inlet in self.inlets:
            self.life.box.add(inlet)
        self.life.set_up()
        self.life.start(0)
        self.serial = 0
        self.next = None

    def hear(self, event, sender):
        life, model = self.life, self.model
        if event in ("message", "end") and model.ended[sender : sender + 1] == [False]:
            model.news = True
            if event == "end":
                life.box.end(self.inlets[sender])
                model.ended[sender] = True
            else:
                self.serial += 1
                life.box.put(self.inlets[sender], [self.serial], 10)
                model.queues[sender].append(self.serial)
        elif event == "hold":
            model.held = not model.held
            life.hold(model.held)
        elif event == "wake":
            life.wake()
            model.extra = True
        elif event == "stop":
            life.stop()
            model.stop()

    def begin(self, votes, holds, now, reads):
        life, model = self.life, self.model
        life.order(votes)
        assert life.next(now) == RUN and life.begin(now)
        assert life.last == (not holds["goes on"])
        model.news = model.extra = False
        if holds["timer"] and model.ticks:
            del model.ticks[0]
            if model.schedule.missed != "all":
                model.skip_ticks(now)
        whole = model.schedule.on_data == "all"
        most = int(not holds["lacks"]) if whole else UNBOUNDED * reads
        expected = [(n, queue[:most]) for n, queue in enumerate(model.queues) if queue[:most]]
        model.queues = [queue[most:] for queue in model.queues]
        model.news = bool(expected)
        self.took, self.ticked = bool(expected), holds["timer"]
        if reads or whole:
            taken = [(inlet.sender, values) for inlet, _, values in life.box.take(None, None)]
            assert (taken if whole else sorted(taken)) == expected

    def end(self, now, last, outcome):
        life, model = self.life, self.model
        if self.took:
            model.again, model.idle_ticks = False, 0
        elif any(model.queues) and (model.schedule.on_data or model.stopped):
            starved = all(model.ended)
            model.again = starved and not model.ticks and bool(model.schedule.on_data)
            model.idle_ticks += starved and self.ticked
        if outcome == "finish":
            life.finish()
            model.done = True
        if isinstance(outcome, Schedule):
            life.reschedule(outcome)
            model.done |= last and (bool(outcome.on_data) or model.stopped)
            model.adopt(outcome, now)
        else:
            model.rounds += 1
            model.done |= last or model.rounds == model.schedule.count
            if model.schedule.missed == "skip":
                model.skip_ticks(now)
        life.end(now)


def play(schedule, senders, size, script):
    """Checks every verdict against the model. Returns when the rounds began."""
    members = [Member(schedule, senders) for _ in range(size)]
    now, began, last = 0, [], False
    for pause, event, who, reads, outcome in script:
        now += pause
        for member in members if event == "stop" else [members[who % size]]:
            member.hear(event, who // size % max(senders, 1))
        if members[0].life.state is ACTIVATED:
            for member in members:
                assert not member.life.takes_data()
            if event is None:
                for member in members:
                    mine = outcome != "finish" or member is members[who % size]
                    member.end(now, last, outcome if mine else None)
            continue
        votes = reduce(or_, [member.life.votes(now) for member in members])
        verdict, trigger, holds = judge([member.model.facts(now) for member in members])
        assert VERDICT[votes] == verdict
        if verdict == STOP:
            break
        if verdict == RUN:
            assert TRIGGER[votes] == trigger
            assert {member.life.round for member in members} == {len(began)}
            began.append(now)
            last = not holds["goes on"]
            for member in members:
                member.begin(votes, holds, now, reads)
        else:
            for member in members:  # a node sleeps until the alarm, so it must not be late
                model = member.model
                changes = model.opens if now < model.opens else min(model.ticks, default=inf)
                assert member.life.alarm == changes
    return began


def random_script(random, steps, changes):
    events = {None: 40, "message": 20, "end": 2, "hold": 3, "wake": 1, "stop": 0.5 * changes}
    script = []
    for event in random.choices(list(events), list(events.values()), k=steps):
        other = Schedule(**{axis: random.choice(of) for axis, of in AXES.items()})
        (outcome,) = random.choices([None, other, "finish"], [30, 6 * changes, changes])
        pause = random.choice([0, 0, 0, 1, 1, 2, 7])
        script.append((pause, event, random.randrange(12), random.random() < 0.8, outcome))
    return script


randoms = st.randoms(use_true_random=True)


@settings(max_examples=4)
@given(randoms)
def test_every_combination_of_axes_follows_the_model(random):
    scripts = [random_script(random, 50, changes=False) for _ in range(10)]
    rounds = 0
    for values in product(*AXES.values()):
        schedule = Schedule(**dict(zip(AXES, values, strict=True)))
        began = play(schedule, random.randrange(3), 1, random.choice(scripts))
        assert schedule.count is None or len(began) <= schedule.count
        assert all(time >= schedule.delay for time in began)
        rounds += len(began)
    assert rounds > 100


@settings(max_examples=300)
@given(schedules, st.integers(0, 3), randoms)
def test_rescheduling_finish_and_stop_follow_the_model(schedule, senders, random):
    play(schedule, senders, 1, random_script(random, 80, changes=True))


@settings(max_examples=300)
@given(schedules, st.integers(0, 2), st.integers(2, 4), randoms)
def test_a_gang_runs_if_one_is_due_and_waits_if_one_lacks(schedule, senders, size, random):
    play(schedule, senders, size, random_script(random, 80, changes=True))


@pytest.mark.parametrize(
    ("missed", "expected"),
    [("coalesce", [2, 9, 10]), ("skip", [2, 10]), ("all", [2, 9, 9, 9, 10])],
)
def test_ticks_missed_in_a_long_round_give_one_round_none_or_one_each(missed, expected):
    script = [(pause, None, 0, True, None) for pause in [2, 7, *[0] * 8, 1, 0, 0, 1]]
    assert play(Schedule(every=2, missed=missed), 0, 1, script) == expected


LEGAL = {
    (INITIALIZE, "set_up"): DORMANT,
    (INITIALIZE, "terminate"): TERMINATE,
    (DORMANT, "next"): ACTIVATED,
    (DORMANT, "terminate"): TERMINATE,
    (ACTIVATED, "end"): DORMANT,
}


FIELDS = [n for n, field in vars(Life).items() if inspect.isdatadescriptor(field) and n[0] != "_"]


@given(st.lists(st.sampled_from(["set_up", "next", "end", "terminate"])))
def test_an_illegal_event_changes_nothing(events):
    life = Life(Schedule(), False)
    life.start(0)
    assert "state" in FIELDS
    for event in ["end", *events]:
        before = [getattr(life, name) for name in FIELDS]
        call, args = getattr(life, event), [1.0] if event in ("next", "end") else []
        if after := LEGAL.get((life.state, event)):
            call(*args)
            assert life.state == after
        else:
            with pytest.raises(KeyError):
                call(*args)
            assert [getattr(life, name) for name in FIELDS] == before


def test_times_may_be_timedeltas():
    given = Schedule(every=timedelta(minutes=1), delay=timedelta(milliseconds=500))
    assert given == Schedule(every=60, delay=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"count": -1},
        {"count": 1.5},
        {"count": True},
        {"every": 0},
        {"every": inf},
        {"every": "5"},
        {"delay": -1},
        {"delay": float("nan")},
        {"on_data": "any"},
        {"missed": "drop"},
    ],
)
def test_a_senseless_schedule_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"must be|a time is"):
        Schedule(**options)


@pytest.mark.parametrize("asked", [False, True])
def test_a_checkpoint_keeps_whether_a_last_round_is_needed(asked):
    life, resumed = Life(None, inputs=True), Life(None, inputs=True)
    life.start(0)
    life.spend()
    if asked:
        life.has_ended()
    resumed.restore(life.save(0))
    resumed.start(0)
    assert VERDICT[resumed.votes(0)] == VERDICT[life.votes(0)] == (RUN if asked else STOP)
