"""Odd but legal tasks. They travel by value, as those of a user's script do."""

import os
import signal
import time
from math import inf
from random import random

import numpy as np

from granules import Task, epoch_seconds

SALT = ""
"""A global that goes into every signature, and that is changed once the job is submitted."""

PARSE = {
    "csv": lambda row: int(row["id"]),
    "jsonl": lambda row: row["id"],
    "sqlite": lambda row: row["id"],
}


def make_task(habits):
    """`habits` has the fields of a `Stage`, and those that `running.build` adds."""
    if habits.loads:
        return lambda ctx: load_once(ctx, habits)
    if habits.keeps:
        return (
            Divisible(habits) if habits.state == "attributes" else lambda ctx: by_key(ctx, habits)
        )

    class InAttributes(Task):
        def __init__(self):
            self.counts, self.hoard, self.later = {}, [], []

        def run(self, ctx):
            Round(ctx, habits, self.counts, self.hoard, self.later).run()

    class InClassBody(Task):
        counts, hoard, later = {}, [], []
        run = InAttributes.run

    counts, hoard, later = {}, [], []
    return {
        "attributes": InAttributes(),
        "class body": InClassBody(),
        "closure": lambda ctx: Round(ctx, habits, counts, hoard, later).run(),
    }[habits.state]


class Divisible(Task):
    def __init__(self, habits):
        self.habits = habits

    def run(self, ctx):
        by_key(ctx, self.habits)


def by_key(ctx, habits):
    KeyedRound(ctx, habits, {}, [], []).run()


def collect(records, message):
    return [*records, message[:2]]


def load_once(ctx, habits):
    round = Round(ctx, habits, {}, [], [])
    for row in ctx.load("in"):
        round.take(PARSE.get(habits.input, int)(row), "")
    round.end()


class Round:
    def __init__(self, ctx, habits, counts, hoard, later):
        self.ctx, self.habits = ctx, habits
        self.counts, self.hoard, self.later = counts, hoard, later

    def run(self):
        ctx, habits, before = self.ctx, self.habits, self.counts.get("taken", 0)
        self.die_if_due(last=False)
        if habits.changing and not os.path.exists(habits.changing):
            time.sleep(0.004)  # so that changes find the job half done
        if ctx.size != habits.instances:
            ctx.report((habits.number, f"it has {ctx.size} instances"))
        if habits.input == "rounds":
            for id in habits.numbers[ctx.index :: ctx.size][ctx.round : ctx.round + 1]:
                self.take(id, "")
                if habits.timed:
                    ctx.advance_watermark(id - habits.lateness)
            if ctx.round == habits.records:
                self.end()
            return
        if habits.raises == "in its first round" and not ctx.round and not ctx.inputs_ended:
            raise ConnectionError("not yet")
        if not self.skips():
            self.read()
        while self.later and ctx.trigger.timer:
            ctx.emit(self.later.pop(0), to="loop")
        if habits.gang:
            self.add("by all", ctx.allreduce(self.counts.get("taken", 0) - before))
        if ctx.inputs_ended or self.counts.get("taken", 0) == habits.quota:
            self.end()
            if habits.quota or habits.schedule == "ticks":
                ctx.finish()

    def skips(self):
        number, skips = self.ctx.round, self.habits.skips
        rules = {"the first": number == 0, "the first five": number < 5, "every other": number % 2}
        return rules.get(skips) or self.habits.fatal == "never reads"

    def read(self):
        ctx, habits, limit = self.ctx, self.habits, self.habits.limit
        if habits.quota:
            limit = min(limit or habits.quota, habits.quota - self.counts.get("taken", 0))
        for row in ctx.read("in", limit) if habits.input else ():
            self.arrive(PARSE.get(habits.input, int)(row), "")
        for message in ctx.messages(limit=limit) if habits.edges or habits.loop else ():
            self.receive(message)

    def receive(self, message):
        id, trail, serial, bulk = message.value
        if (serial and not self.is_in_turn(message, serial)) or (
            bulk is not None and (bulk != id).any()
        ):
            self.ctx.report((self.habits.number, f"{id} came out of turn, or damaged"))
        (self.take if message.edge == "loop" else self.arrive)(id, trail)

    def is_in_turn(self, message, serial):
        sender = message.edge, message.sender
        before, self.counts[sender] = self.counts.get(sender, 0), serial
        return before < serial

    def arrive(self, id, trail):
        if self.habits.punctual and id < self.ctx.watermark:
            self.ctx.report((self.habits.number, f"{id} came late, at {self.ctx.watermark}"))
        self.take(id, trail)

    def take(self, id, trail):
        ctx, habits = self.ctx, self.habits
        if id in habits.bad:
            raise ValueError(f"bad record {id}")
        if habits.loop and len(trail) - len(trail.rstrip("o")) < id % 3:
            if habits.loop == "at once":
                ctx.emit(self.message(id, f"{trail}o"), to="loop")
            else:
                self.later.append(self.message(id, f"{trail}o"))
            return
        self.add("taken")
        if not habits.quota:
            trail += f"/{habits.number}{SALT}{ctx.index if habits.fixed_places else ''}"
            self.keep(id, trail)

    def keep(self, id, trail):
        self.hoard.append((id, trail)) if self.habits.hoards else self.pass_on(id, trail)

    def pass_on(self, id, trail):
        ctx, habits, line = self.ctx, self.habits, f"{id}{trail}"
        if habits.output and habits.writes:
            ctx.write("out", [line if habits.output == "text" else {"line": line}])
        else:
            ctx.report((habits.number, line))
        for name, keys in habits.exits:
            ctx.emit(self.message(id, trail), key=keys and id % keys, to=name)

    def message(self, id, trail):
        bulk = np.full(30_000, id) if self.habits.bulky and id % 11 == 0 else None
        return id, trail, None if self.habits.keeps else self.add("sent"), bulk

    def end(self):
        ctx, number = self.ctx, self.habits.number
        while self.hoard:
            self.pass_on(*self.hoard.pop(0))
        self.die_if_due(last=True)
        ctx.report((number, f"end of {ctx.index}"))
        ctx.report((number, self.counts.get("taken", 0)))
        ctx.report((number, random()))
        if self.habits.gang:
            ctx.report((number, f"all took {self.counts['by all']}"))

    def add(self, name, amount=1):
        self.counts[name] = self.counts.get(name, 0) + amount
        return self.counts[name]

    def die_if_due(self, last):
        """Until the kill every round dawdles, so that checkpoints find the job half done."""
        kill = self.habits.kill
        if kill is None or os.path.exists(kill.mark):
            return
        time.sleep(0.003)
        if kill.victim == self.habits.number and self.ctx.index == 0:
            saved = [name[11:] for name in os.listdir(kill.folder) if name[:11] == "checkpoint-"]
            if last or any(n.isdigit() and int(n) >= kill.checkpoints for n in saved):
                os.mkdir(kill.mark)
                os.kill(os.getpid(), signal.SIGKILL)


class KeyedRound(Round):
    """Its `counts` last for one round. All that it remembers is in keyed state and timers."""

    def run(self):
        ctx = self.ctx
        self.kept, self.had = ctx.state("kept", list), ctx.state("had", int, ttl=3600)
        for key in ctx.fired():
            self.release(key, ctx.watermark if self.habits.keeps == "until the watermark" else inf)
        super().run()

    def receive(self, message):
        if not self.habits.windows:
            super().receive(message)
            return
        window, habits = message.value, self.habits
        start, ids = round(epoch_seconds(window.start)), sorted(id for id, _ in window.value)
        late = " came late" * window.late
        self.ctx.report((habits.number, f"window {(window.key, start, ids)}{late}"))
        for id, trail in window.value:
            if habits.keeps != "sliding" or id - start < habits.step:
                self.take(id, trail)

    def is_in_turn(self, message, serial):
        if self.habits.keeps == "nothing":
            return True
        serials = self.ctx.state("serials", dict)[message.key]
        sender = message.edge, message.sender
        before, serials[sender] = serials.get(sender, 0), serial
        return before < serial

    def keep(self, id, trail):
        key, keeps = id % self.habits.keys, self.habits.keeps
        if not keeps.startswith("until"):
            self.pass_on(id, trail)
            return
        self.had[key] += 1
        self.kept[key].append((id, trail))
        if keeps == "until the watermark":
            self.ctx.set_timer(key, watermark=min(self.kept[key])[0])
        elif keeps == "until a timer" and len(self.kept[key]) == 1:
            self.ctx.set_timer(key, after=0.01 * key)

    def release(self, key, until):
        """A timer that fires twice, or away from its state, finds no records."""
        records = self.kept.pop(key, [])
        if not any(id <= until for id, _ in records):
            self.ctx.report((self.habits.number, f"the timer of {key} fired for nothing"))
        for id, trail in records:
            self.pass_on(id, trail) if id <= until else self.kept[key].append((id, trail))
        if key in self.kept:
            self.ctx.set_timer(key, watermark=min(self.kept[key])[0])

    def end(self):
        for key in list(self.kept) if self.habits.keeps == "until the end" else ():
            self.release(key, inf)
        self.die_if_due(last=True)
        for key, count in self.had.items():
            self.ctx.report((self.habits.number, f"key {key} had {count}"))


class Gate(Task):
    """An upgrade must give it the new `version`, which it never alters, and keep the rest."""

    def __init__(self, version):
        self.version, self.taken, self.touched = version, 0, False

    def run(self, ctx):
        self.taken += len(ctx.read("in"))
        if ctx.inputs_ended:
            ctx.report(("gate", f"version {self.version} took {self.taken}"))

    def touch(self):
        self.touched = True


class RenamedGate(Gate):
    pass


class Added(Task):
    def __init__(self, name):
        self.name = name

    def run(self, ctx):
        ctx.report((self.name, "ran"))


class Spare(Task):
    """It has state, and never ends unless it is dropped."""

    def run(self, ctx):
        self.rounds = ctx.round
