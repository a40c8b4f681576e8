import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from granules import (
    Cancelled,
    Checkpoint,
    CheckpointError,
    Graph,
    Runtime,
    Schedule,
    Task,
    dataset,
)
from granules.model.task import Items

KEYS = 7


def send(ctx):
    for number in ctx.read("in", limit=5):
        ctx.emit(number, key=number % KEYS)
    time.sleep(0.001)


class Count(Task):
    """It takes its messages slowly, so that some always wait."""

    def setup(self, ctx):
        self.counts, self.me = ctx.state("counts", int), ctx.index

    def run(self, ctx):
        assert self.me == ctx.index
        for number in ctx.receive(limit=2):
            self.counts[number % KEYS] += 1
            ctx.write("out", [f"{number},{self.counts[number % KEYS]}"])
            ctx.report(number)
        time.sleep(0.002)


def counting(source, senders, counters, out="out.txt", mode="append", route="key", ends=True):
    graph = Graph()
    if not ends:  # or on a busy machine it could finish before the next upgrade
        graph.add(lambda ctx: None, name="stays", schedule=Schedule(on_data=True))
    graph.add(send, senders, datasets={"in": source})
    graph.add(Count(), counters, datasets={"out": dataset("text", out, mode=mode)})
    graph.connect("send", "Count", route=route)
    return graph


def check_counts(total, ordered=False):
    lines = [line for file in Path().glob("out*.txt") for line in file.read_text().split()]
    rows = sorted(tuple(map(int, line.split(","))) for line in lines)
    assert [number for number, _ in rows] == list(range(total))
    counts = [(number % KEYS, count) for number, count in rows]
    right = [(number % KEYS, number // KEYS + 1) for number in range(total)]
    assert counts == right if ordered else Counter(counts) == Counter(right)


def numbers(total):
    Path("in.jsonl").write_text("".join(f"{number}\n" for number in range(total)))
    return dataset("jsonl", "in.jsonl")


@pytest.mark.parametrize("source", ["file", "items"])
def test_state_messages_and_positions_follow_each_change_of_size(upgrade, source):
    data = numbers(600) if source == "file" else Items(range(600))
    out = ("out-{index}.txt", "replace") if source == "file" else ()
    job = upgrade.start(counting(data, 2, 4, *out, ends=False))
    for sizes in (3, 2), (1, 4), (2, 3):
        next(iter(job))
        job = upgrade(counting(data, *sizes, *out, ends=sizes == (2, 3)))
    job.result(30)
    check_counts(600)


def test_each_key_keeps_its_order(upgrade):
    job = upgrade.start(counting(data := numbers(400), 1, 3, ends=False))
    for size in 1, 4, 2:
        next(iter(job))
        job = upgrade(counting(data, 1, size, ends=size == 2))
    job.result(30)
    check_counts(400, ordered=True)


def test_the_share_of_an_instance_that_has_ended_is_not_read_again(upgrade, eventually):
    def graph(size):
        def read(ctx):
            if ctx.size != 2 or ctx.index == 0:
                for number in ctx.read("in"):
                    ctx.report(number)

        new = Graph()
        new.add(read, size, datasets={"in": data}, schedule=Schedule(on_data=True, every=0.05))
        return new

    data = numbers(10)
    job = upgrade.start(graph(2))
    eventually(lambda: job.stats().stages["read"].rounds > 4)
    upgrade(graph(2))
    assert sorted(upgrade(graph(3)).result(30)) == list(range(10))


class Timed(Task):
    def run(self, ctx):
        for key in ctx.read("in"):
            ctx.state("seen", list)[key].append(ctx.size)
            ctx.set_timer(key, watermark=10)
        for key in ctx.fired():
            ctx.report((key, ctx.state("seen")[key]))

    def peek(self):
        return 0


def subscribed(task, size, **options):
    graph = Graph()
    graph.add(task, size, name="main", datasets={"in": dataset("stream", "t")}, **options)
    return graph


def test_a_subscriber_changes_its_size_with_its_timers_and_loses_no_value(local, upgrade):
    upgrade.start(subscribed(Timed(), 2))
    for size in 5, 1, 3:
        local.stream("t").publish_many(range(20), key=lambda key: key)
        job = upgrade(subscribed(Timed(), size))
    assert job.call("main", "peek", index=2).result(30) == 0
    local.stream("t").close()
    assert sorted((key, len(seen)) for key, seen in job.result(30)) == [(k, 3) for k in range(20)]


class Sum(Task):
    def __init__(self):
        self.total = 0

    def run(self, ctx):
        self.total += sum(ctx.read("in"))
        if ctx.inputs_ended:
            ctx.report(self.total)

    def get(self):
        return self.total


class Careless(Sum):
    def upgraded(self, ctx, old):
        pass


class Merging(Sum):
    def upgraded(self, ctx, old):
        self.total += old["total"]


def test_other_state_is_refused_by_name_unless_upgraded_takes_it_in(local, upgrade, eventually):
    job = upgrade.start(subscribed(Sum(), 3))
    local.stream("t").publish_many(range(10))
    eventually(lambda: sum(job.call("main", "get", index=i).result(30) for i in range(3)) == 45)
    for task in Sum(), Careless():
        with pytest.raises(CheckpointError, match=r"'total' cannot be divided.*drop=\['main'\]"):
            upgrade(subscribed(task, 2))
    upgrade(subscribed(Merging(), 2))
    job = upgrade(subscribed(Merging(), 4))
    local.stream("t").close()
    assert sum(job.result(30)) == 45


def test_a_logged_call_follows_its_key(local, scene):
    class Busy(Task):
        def run(self, ctx):
            ctx.read("in")

        def setup(self, ctx):
            self.marks = ctx.state("marks")

        def mark(self, key):
            self.marks[key] = "marked"

        def get(self, key):
            return self.marks.get(key)

    def long_round(ctx):
        while not scene.notes("go on"):
            time.sleep(0.01)

    def graph(size):
        new = subscribed(Busy(), size)
        new.add(long_round)
        return new

    job = local.submit(graph(1), checkpoint=scene.checkpoint(3600))
    for key in range(6):
        job.call("main", "mark", key, key=key).result(30)
    job.cancel()
    scene.note("go on")
    with pytest.raises(Cancelled):
        job.result(30)
    assert (scene.saved / "calls").stat().st_size
    job = local.submit(graph(4), checkpoint=scene.checkpoint(upgrade=True))
    assert {job.call("main", "get", key, key=key).result(30) for key in range(6)} == {"marked"}


class Ledger(Task):
    schedule = Schedule(on_data=True)

    def run(self, ctx):
        pass

    def setup(self, ctx):
        self.entries = ctx.state("entries", list)

    def add(self, key, entry):
        self.entries[key].append(entry)
        return len(self.entries[key])


def test_calls_are_made_once_and_in_order_through_updates(rt, scene):
    def update():
        for size in 4, 1, 3:
            job.update(Ledger(), instances=size, timeout=30)

    job, answers = rt.submit(Ledger(), instances=2, checkpoint=scene.checkpoint()), []
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(update)
        while not updating.done():
            key = len(answers) % 5
            answers.append(job.call("Ledger", "add", key, "entry", key=key))
            time.sleep(0.001)
    updating.result()
    assert [one.result(30) for one in answers] == [n // 5 + 1 for n in range(len(answers))]


def burst(ctx):
    for number in range(6):
        ctx.emit(number, id=number)


class Idle(Task):
    schedule = Schedule(every=3600)

    def run(self, ctx):
        ctx.report(ctx.receive())


def waiting(route, size, again=False):
    graph = Graph()
    graph.add(burst, schedule=Schedule(every=0.01 if again else 3600, count=2, at_start=True))
    graph.add(Idle(), size)
    if route:
        graph.connect("burst", "Idle", route, name="way")
    return graph


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr("granules.host.recovery.upgrade.trial.DRAIN", 0.01)


@pytest.mark.parametrize(("route", "copies"), [("spread", 1), ("broadcast", 3)])
def test_messages_without_keys_move_and_their_ids_still_count(upgrade, hasty, route, copies):
    job = upgrade.start(waiting(route, 2))
    while not job.stats().stages["burst"].rounds:
        time.sleep(0.01)
    with pytest.raises(CheckpointError, match=r"edge 'way'.*cannot be moved.*drop=\['way'\]"):
        upgrade(waiting("key", 3))
    with pytest.raises(CheckpointError, match=r"edge 'way' is gone, and \d+ messages wait"):
        upgrade(waiting(None, 2))
    job = upgrade(waiting(route, 3, again=True))
    job.stop()
    taken = Counter(number for batch in job.result(30) for number in batch)
    assert taken == dict.fromkeys(range(6), copies)


def add_up(ctx):
    counts = ctx.state("counts", int)
    for key in ctx.read("in"):
        counts[key] += 1
    total = ctx.allreduce(sum(counts.values()))
    if ctx.inputs_ended and not ctx.index:
        ctx.report((ctx.size, total))


def test_a_gang_changes_its_size_between_rounds(local, upgrade):
    upgrade.start(subscribed(add_up, 2, gang=True))
    local.stream("t").publish_many(range(9), key=lambda key: key)
    upgrade.job.checkpoint(30)
    job = upgrade(subscribed(add_up, 3, gang=True))
    local.stream("t").publish_many(range(9), key=lambda key: key)
    local.stream("t").close()
    assert job.result(30) == [(3, 18)]


def test_a_gang_that_was_saved_inside_a_round_keeps_its_size(upgrade):
    def loop(ctx):
        step = ctx.restore(0)
        while True:
            ctx.checkpoint(step := step + 1)
            ctx.report(step)
            time.sleep(0.005)

    def graph(size, more=False):
        new = Graph()
        new.add(loop, size, gang=True)
        if more:
            new.add(lambda ctx: ctx.report("new"))
        return new

    next(iter(upgrade.start(graph(2))))
    with pytest.raises(CheckpointError, match="'loop' was saved inside a round"):
        upgrade(graph(3))
    job = upgrade(graph(2, more=True))
    assert "new" in iter(job)
    job.cancel()


def host(senders, counters, place, call):
    """Upgrades the job in the current folder, and is killed at a call of a method."""
    from granules.host.recovery import commit, recorder, store

    owner = {"write": store.Store, "commit": commit.Committer, "conclude": recorder.Recorder}[place]
    method, calls = getattr(owner, place), iter(range(1, 1000))

    def fatal(*args):
        if next(calls) == call:
            os.kill(os.getpid(), 9)
        return method(*args)

    setattr(owner, place, fatal)
    with Runtime(1, transport="inproc") as rt:
        data = dataset("jsonl", "in.jsonl")
        graph = counting(data, senders, counters, "out-{index}.txt", ends=False)
        rt.submit(graph, checkpoint=Checkpoint("saved", 0.01, upgrade=True)).result()


def test_hosts_that_are_killed_before_and_during_upgrades_write_each_row_once(
    local, scene, monkeypatch
):
    monkeypatch.chdir(scene.folder)
    data = numbers(1000)
    for life in "2 4 commit 4", "1 2 write 1", "3 3 conclude 1", "1 2 commit 3":
        killed = subprocess.run([sys.executable, __file__, *life.split()], timeout=60)
        assert killed.returncode == (9 if os.name == "nt" else -9)
    graph = counting(data, 2, 4, "out-{index}.txt")
    local.submit(graph, checkpoint=scene.checkpoint(upgrade=True)).result(30)
    check_counts(1000)


if __name__ == "__main__":
    host(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))


def test_messages_that_were_dropped_before_a_rescale_are_still_counted(rt, scene, caplog):
    def forward(ctx):
        for value in ctx.read("in"):
            ctx.emit(value)
            ctx.report(value)

    def graph(size):
        made = Graph()
        source = made.add(forward, size, datasets={"in": dataset("stream", "t")})
        made.connect(source, made.add(lambda ctx: ctx.finish(), schedule=Schedule(count=1)))
        return made

    job = rt.submit(graph(1), checkpoint=scene.checkpoint())
    rt.stream("t").publish_many(range(50))
    assert len([value for _, value in zip(range(50), job, strict=False)]) == 50
    job.update(graph(2))
    rt.stream("t").close()
    job.result()
    assert "without taking 50 of the messages" in caplog.text
