import os
import subprocess
import sys
import threading
import time

import pytest

from granules.plugin import Batch, Dataset, Partition, Reader, Sink
from granules.testing import DatasetSuite, Sample, TransportSuite
from granules_transports.inproc import InprocTransport


def test_importing_the_suites_does_not_need_pytest():
    script = "import sys; sys.modules['pytest'] = None; import granules.testing"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


class Truncates(InprocTransport):
    def send(self, rank, frame, buffers=()):
        super().send(rank, frame[: 1 << 24], buffers)


class Reorders(InprocTransport):
    def poll(self):
        return super().poll()[::-1]


class LimitsBuffers(InprocTransport):
    def send(self, rank, frame, buffers=()):
        super().send(rank, frame, buffers[:1024])


class CopiesLate(InprocTransport):
    later = ()

    def send(self, rank, frame, buffers=()):
        self.later = [*self.later, (rank, frame, buffers)]

    def poll(self):
        later, self.later = self.later, ()
        for message in later:
            super().send(*message)
        return super().poll()


class GivesBytes(InprocTransport):
    def poll(self):
        return [(rank, frame, list(map(bytes, parts))) for rank, frame, parts in super().poll()]


class ReusesMemory(InprocTransport):
    def __init__(self, rank):
        super().__init__(rank)
        self.memory = memoryview(bytearray(1 << 20))

    def poll(self):
        arrivals = super().poll()
        for _, _, parts in arrivals:
            for number, part in enumerate(parts):
                self.memory[: len(part)] = part
                parts[number] = self.memory[: len(part)]
        return arrivals


class CopiesSegments(InprocTransport):
    def send(self, rank, frame, buffers=()):
        super().send(rank, frame, list(map(bytes, buffers)))


class WaitsForRoom(InprocTransport):
    def send(self, rank, frame, buffers=()):
        super().send(rank, frame, buffers)
        while (peer := self._links[rank]) and len(peer._inbox) > 1000:
            time.sleep(0.01)


class Spins(InprocTransport):
    def wait(self, timeout):
        pass


class ForgetsEarlyWakes(InprocTransport):
    def wait(self, timeout):
        self._bell.acquire(blocking=False)
        super().wait(timeout)


class SleepsThroughFrames(InprocTransport):
    def _deliver(self, arrival):
        self._inbox.append(arrival)


class HidesLoss(InprocTransport):
    def poll(self):
        return [arrival for arrival in super().poll() if arrival[1] is not None]


class RepeatsLoss(InprocTransport):
    def poll(self):
        arrivals = super().poll()
        return [*arrivals, *(arrival for arrival in arrivals if arrival[1] is None)]


class KeepsAFile(InprocTransport):
    def __init__(self, rank):
        super().__init__(rank)
        self.fd = os.open(os.devnull, os.O_RDONLY)

    def __del__(self):
        os.close(self.fd)


def check_named(suite, words):
    (name,) = [name for name in dir(suite) if name.startswith("test_") and words in name]
    return getattr(suite, name)


@pytest.mark.parametrize(
    ("faulty", "check", "complaint"),
    [
        (Truncates, "frames_of_any_size", "damaged"),
        (Reorders, "own_order", "out of order"),
        (LimitsBuffers, "thousands", "not as they were"),
        (CopiesLate, "captured", "not as they were"),
        (GivesBytes, "writable", "read-only"),
        (ReusesMemory, "kept_buffers", "overwritten"),
        (CopiesSegments, "claim_a_board", "arrives as a copy"),
        (WaitsForRoom, "never_waits", "send waited"),
        (Spins, "idle_wait", "does not sleep"),
        (ForgetsEarlyWakes, "next_wait", "was lost"),
        (SleepsThroughFrames, "sleep_between", "did not end a wait"),
        (SleepsThroughFrames, "another_sends", "did not get"),
        (SleepsThroughFrames, "ends_a_wait", "did not end the wait"),
        (HidesLoss, "when_it_closes", "not reported"),
        (RepeatsLoss, "when_it_closes", "twice"),
        (KeepsAFile, "close_frees", "left these behind"),
    ],
)
def test_the_transport_suite_catches(faulty, check, complaint):
    hangs = any(word in complaint for word in ("waited", "lost", "did not", "reported", "behind"))

    class Suite(TransportSuite):
        transport = faulty
        patience = 0.4 if hangs else 30

    suite = Suite()
    suite.setup_method()
    try:
        with pytest.raises(AssertionError, match=complaint):
            check_named(suite, check)()
    finally:
        suite.teardown_method()


class Log(Dataset):
    """Followed and writable lists, with at most one named fault."""

    follow = True

    def __init__(self, shelves, listeners, marks, fault):
        self.shelves, self.listeners, self.marks, self.fault = shelves, listeners, marks, fault

    def partitions(self, instances):
        numbers = range(len(self.shelves) - (self.fault == "drops a partition" and instances > 3))
        detail = threading.Lock() if self.fault == "holds a lock" else None
        same = self.fault == "repeats a name"
        versions = {"has no version": None, "has a random version": os.urandom(8)}
        version = versions.get(self.fault, repr(self.shelves))
        return [Partition("log" if same else f"log {n}", 1, (n, detail), version) for n in numbers]

    def open(self, partition, cursor, notify):
        start = 0 if self.fault == "ignores the cursor" else cursor or 0
        return LogReader(self, self.shelves[partition.detail[0]], start, notify)

    def join(self, batches):
        return super().join(batches[::-1] if self.fault == "joins backwards" else batches)

    def sink(self, index, instances, writer=None):
        return LogSink(self.shelves[index], self.marks, writer, self.fault)


class LogReader(Reader):
    def __init__(self, log, shelf, at, notify):
        self.log, self.shelf, self.at, self.notify = log, shelf, at, notify
        if log.fault != "never notifies":
            log.listeners.append(notify)

    def read(self, limit):
        fault = self.log.fault
        if fault == "waits":
            time.sleep(1)
        most = 4 if limit is None or fault == "ignores the limit" else limit
        records = self.shelf[self.at : self.at + most]
        self.at += len(records)
        cursor = bytes(10_000) if fault == "has a huge cursor" else self.at
        return Batch(records, cursor, self.at < len(self.shelf) or fault == "never ends")

    def close(self):
        if self.log.fault not in ("never notifies", "notifies after close"):
            self.log.listeners.remove(self.notify)


class LogSink(Sink):
    def __init__(self, shelf, marks, writer, fault):
        self.shelf, self.marks, self.writer, self.fault = shelf, marks, writer, fault
        self.pending = []
        self.done = 0 if fault == "forgets its writer" else marks.count(writer)

    def write(self, records):
        self.pending += records if self.fault == "keeps references" else map(dict, records)

    def flush(self):
        if self.fault != "never flushes":
            self.close()

    def close(self):
        self.shelf += self.pending
        self.marks += [self.writer] * len(self.pending)
        self.pending = []


def log_sample(fault=None):
    records = [{"n": n} for n in range(20)]
    shelves, output, listeners, marks = [records[:9], records[9:]], [[], []], [], []

    def append():
        added = [{"n": 100 + len(shelves[0])}, {"n": 200 + len(shelves[1])}]
        for shelf, record in zip(shelves, added, strict=True):
            shelf.append(record)
        for notify in listeners:
            notify()
        return added

    return Sample(
        lambda: Log(shelves, listeners, [], fault),
        records,
        append=append,
        blank=lambda: Log(output, [], marks, fault),
        rewrite=shelves[0].reverse,
    )


class TestASoundLog(DatasetSuite):
    @pytest.fixture
    def sample(self):
        return log_sample()


@pytest.mark.parametrize(
    ("fault", "check", "complaint"),
    [
        ("repeats a name", "unique_names", "share a name"),
        ("holds a lock", "unique_names", "cannot be pickled"),
        ("has a random version", "versions_stay", "listings"),
        ("has no version", "version_changes", "the data changed"),
        ("forgets its writer", "named_writer", "flushed 1"),
        ("drops a partition", "read_once", "with 7 instance.*9 records, not 20"),
        ("ignores the limit", "its_limit", r"read\(1\) gave 4"),
        ("ignores the cursor", "any_cursor", "reopened at"),
        ("ignores the cursor", "while_closed", "reopened after"),
        ("has a huge cursor", "are_small", "a cursor takes"),
        ("joins backwards", "join", "after join"),
        ("waits", "read_once", "read waits"),
        ("never ends", "read_once", "never stops|read waits"),
        ("never notifies", "notifies", "no notify|read waits"),
        ("notifies after close", "follows_close", "after close"),
        ("keeps references", "a_sink", "is missing"),
        ("never flushes", "a_sink", "after flush"),
    ],
)
def test_the_dataset_suite_catches(fault, check, complaint):
    class Suite(DatasetSuite):
        patience = 0.4 if "waits" in complaint else 30

    with pytest.raises(AssertionError, match=complaint):
        check_named(Suite(), check)(log_sample(fault))
