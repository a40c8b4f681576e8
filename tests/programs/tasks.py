"""Odd but legal tasks. They travel by value, as those of a user's script do."""

import os
import signal
import time
from random import random

import numpy as np

from granules import Task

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
        if habits.input == "rounds":
            for id in habits.numbers[ctx.index :: ctx.size][ctx.round : ctx.round + 1]:
                self.take(id, "")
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
            self.take(PARSE.get(habits.input, int)(row), "")
        for message in ctx.messages(limit=limit) if habits.edges or habits.loop else ():
            id, trail, serial, bulk = message.value
            sender = message.edge, message.sender
            if serial <= self.counts.get(sender, 0) or (bulk is not None and (bulk != id).any()):
                ctx.report((habits.number, f"{id} came out of turn, or damaged"))
            self.counts[sender] = serial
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
            self.hoard.append((id, trail)) if habits.hoards else self.pass_on(id, trail)

    def pass_on(self, id, trail):
        ctx, habits, line = self.ctx, self.habits, f"{id}{trail}"
        if habits.output and habits.writes:
            ctx.write("out", [line if habits.output == "text" else {"line": line}])
        else:
            ctx.report((habits.number, line))
        for name, keyed in habits.exits:
            ctx.emit(self.message(id, trail), key=id if keyed else None, to=name)

    def message(self, id, trail):
        bulk = np.full(30_000, id) if self.habits.bulky and id % 11 == 0 else None
        return id, trail, self.add("sent"), bulk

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
