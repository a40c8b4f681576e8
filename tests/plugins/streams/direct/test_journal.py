import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from granules.plugin import Position
from granules.plugin.topics import StreamCursor, owner
from granules_plugins.streams.dataset import StreamDataset
from granules_plugins.streams.direct.entries import split_number, with_key
from granules_plugins.streams.direct.journal import Journal
from granules_plugins.streams.direct.records import encode_record


class Wires:
    """Channels that end in lists."""

    def __init__(self):
        self.lock, self.sent, self.failures = threading.RLock(), {}, []

    def open(self, rank, name, capacity):
        self.sent[name[1]] = inbox = []
        return SimpleNamespace(
            put=inbox.append, put_all=inbox.extend, close=inbox.clear, full=False
        )

    def pack(self, value):
        return *split_number(value), ()

    def tell(self, rank, note):
        self.failures.append(note[2])


class Stage:
    """A journal, and the cursors of its instances. A new host opens it at each `resume`."""

    def __init__(self, path, size):
        self.path, self.dataset, self.journal = str(path), StreamDataset("t"), None
        self.resume([None] * size)

    def resume(self, cursors):
        if self.journal:
            self.journal.close()
        self.wires, self.cursors = Wires(), list(map(StreamCursor.of, cursors))
        self.journal = Journal(self.wires, self.path, "t", len(cursors))
        self.journal.sync()
        for index, (position, earlier, _) in enumerate(self.cursors):
            self.journal.line(index).replay((0, index, 1), position or 0, earlier)

    def publish(self, value, key, home):
        self.journal.line(home).put((with_key(b"%d" % value, key), 0, ()))

    def take(self, index, count):
        taken, self.wires.sent[index][:count] = self.wires.sent[index][:count], []
        if taken:
            self.cursors[index] = self.cursors[index]._replace(position=taken[-1][0])
        return [int(data) for _, data, _ in taken]

    def commit(self, index):
        self.journal.line(index).commit(self.cursors[index].position or 0)

    def saved(self):
        return [cursor.stored() for cursor in self.cursors]

    def rescaled(self, size):
        pairs = zip(self.dataset.partitions(len(self.cursors)), self.saved(), strict=True)
        moved = self.dataset.rescale([Position(*pair, False) for pair in pairs], size)
        return [position.cursor for position in moved]


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    stage = Stage(tmp_path / "journal", 2)
    yield stage
    stage.journal.close()


@pytest.mark.parametrize("seed", range(20))
def test_each_value_reaches_its_keys_owner_once_and_in_order_whatever_the_sizes(stage, seed):
    rng, keys, got = random.Random(seed), [], []

    def take(most):
        for index in range(size := len(stage.cursors)):
            values = stage.take(index, most())
            assert all(keys[v] is None or owner(keys[v], size) == index for v in values)
            got.extend(values)

    for _ in range(25):
        for _ in range(rng.randrange(12)):
            keys.append(rng.choice([None, "a", "b", "c", 5, 2**63]))
            stage.publish(len(keys) - 1, keys[-1], rng.randrange(5))
        take(lambda: rng.randrange(4))
        for index in range(len(stage.cursors)):
            if rng.random() < 0.6:  # a crash may come before the host hears of it
                stage.commit(index)
        stage.journal.torn = rng.random() < 0.5
        stage.journal.sync()
        before = stage.saved()
        stage.resume(stage.rescaled(rng.randint(1, 5)))
        if rng.random() < 0.3:  # the upgrade is refused
            stage.resume(before)
        assert stage.wires.failures == []
    take(lambda: len(keys))
    assert sorted(got) == list(range(len(keys)))
    for key in set(keys) - {None}:
        assert (own := [value for value in got if keys[value] == key]) == sorted(own)
    for index in range(len(stage.cursors)):
        stage.commit(index)
    assert stage.journal.backlog == 0


def test_a_checkpoint_from_before_a_change_of_size_cannot_miss_values_silently(stage):
    for value in range(6):
        stage.publish(value, None, value % 2)
    before = stage.saved()
    stage.resume(stage.rescaled(1))
    assert stage.take(0, 4) == [0, 1, 2, 3]
    stage.commit(0)
    stage.journal.torn = True
    stage.journal.sync()
    stage.resume(before)
    assert (
        stage.wires.failures == ["the stream's values since this checkpoint are no longer kept"] * 2
    )


def test_a_write_that_a_crash_cuts_short_has_counted_each_value_that_it_left(stage):
    stage.journal.add([(0, (with_key(b"%d" % n, None), 0, ()), ("job", n)) for n in (1, 2, 3)])
    whole, seen = Path(stage.path).read_bytes(), set()
    for length in range(len(whole) + 1):
        stage.journal.close()
        stage.journal = None
        Path(stage.path).write_bytes(whole[:length])
        stage.resume([None, None])
        seen.add(count := stage.journal.writers.get("job", 0))
        assert stage.take(0, 9) == [1, 2, 3][:count]
    assert seen == {0, 1, 2, 3}


def test_a_journal_of_format_2_changes_its_size_once_its_values_are_taken(stage):
    records = [("first", 1, 7), ("value", 1, b"1"), ("value", 0, b"2"), ("value", 1, b"3")]
    Path(stage.path).write_bytes(b"".join(map(encode_record, records)))
    stage.resume([None, 8])
    earlier = StreamCursor.of(stage.rescaled(3)[0]).earlier
    assert "without their keys" in str(stage.journal.refusal(3, earlier))
    assert [stage.take(0, 9), stage.take(1, 9)] == [[2], [3]]
    stage.publish(4, "a", 0)
    stage.resume(stage.rescaled(1))
    assert (stage.take(0, 9), stage.wires.failures) == ([4], [])
    stage.commit(0)
    assert stage.journal.backlog == 0
