"""The node's log and the host's list of segments, driven together."""

import pickle
import random

import pytest

from granules.host.recovery.keyed import divide, edited
from granules.model.keys import index_of
from granules.node.keyed import log as logs
from granules.node.keyed.log import Log, Table

NAME = "state", "s"


class Blobs:
    def put(self, data):
        return data


class Holder:
    def __init__(self, stored=()):
        self.log, self.stored = Log(), list(stored)
        values = self.log.load(self.stored, 0, pickle.loads).get(NAME, ({},))[0]
        self.table = Table(values, None, {})

    def change(self, key, value):
        self.table.changed[key] = None
        if value is None:
            self.table.values.pop(key, None)
        else:
            self.table.values[key] = value

    def save(self, whole=False):
        edit = self.log.save({NAME: self.table}, 0, whole, pickle.dumps)
        self.table.changed.clear()
        self.stored = edited(self.stored, edit, Blobs())
        return sum(map(len, edit[2]))

    def size(self):
        return sum(len(data) for data, _ in self.stored)


@pytest.mark.parametrize("seed", range(25))
def test_any_changes_checkpoints_and_rescales_give_the_state_back(seed, monkeypatch):
    monkeypatch.setattr(logs, "SMALL", 64)
    monkeypatch.setattr(logs, "SMALL_KEYS", 4)
    draw, model, holders = random.Random(seed), {}, [Holder()]
    for step in range(120):
        for _ in range(draw.choice([0, 1, 2, 5, 60])):
            key, value = draw.randrange(150), draw.choice([None, step, step])
            holders[index_of(key, len(holders))].change(key, value)
            model[key] = value
        for holder in holders:
            holder.save(whole=draw.random() < 0.01)
        stored = [holder.stored for holder in holders]
        size = draw.randint(1, 5) if draw.random() < 0.1 else len(holders)
        again = [Holder(log) for log in divide(stored, size)]
        for index, holder in enumerate(again):
            own = {k: v for k, v in model.items() if v is not None and index_of(k, size) == index}
            assert holder.table.values == own
        holders = again if size != len(holders) or draw.random() < 0.05 else holders


@pytest.mark.parametrize("changes", [1, 200])
def test_a_checkpoint_writes_a_small_share_and_the_log_stays_short(changes, monkeypatch):
    monkeypatch.setattr(logs, "SMALL", 4096)
    monkeypatch.setattr(logs, "SMALL_KEYS", 64)
    draw, holder = random.Random(1), Holder()
    for key in range(20_000):
        holder.change(key, draw.randbytes(40))
    whole = holder.save()
    for _ in range(600):
        for key in draw.sample(range(20_000), changes):
            holder.change(key, draw.randbytes(40))
        assert holder.save() < whole * 0.05
        assert holder.size() < whole * 4.5
        assert len(holder.stored) < logs.MOST_SEGMENTS


def test_one_large_value_that_keeps_changing_does_not_fill_the_disk():
    draw, holder = random.Random(1), Holder()
    for key in range(20_000):
        holder.change(key, key)
    for _ in range(60):
        holder.change("hot", draw.randbytes(500_000))
        holder.save()
        assert holder.size() < 8_000_000
