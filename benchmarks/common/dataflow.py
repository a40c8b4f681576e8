"""A keyed step on Bytewax, timed from its first batch to its last output."""

import socket
from contextlib import ExitStack
from itertools import islice
from time import perf_counter

import bytewax.operators as op
from bytewax._bytewax import cluster_main, run_main
from bytewax.dataflow import Dataflow
from bytewax.inputs import DynamicSource, StatelessSourcePartition
from bytewax.outputs import DynamicSink, StatelessSinkPartition

from benchmarks.common.warm import FORK

BATCH = 10_000


class _Source(DynamicSource):
    def __init__(self, records, batch):
        self.records, self.batch, self.starts = records, batch, []

    def build(self, step_id, worker_index, worker_count):
        return _Partition(self.records(worker_index, worker_count), self.batch, self.starts)


class _Partition(StatelessSourcePartition):
    def __init__(self, pairs, batch, starts):
        self.pairs, self.batch, self.starts = pairs, batch, starts

    def next_batch(self):
        self.starts.append(perf_counter())
        if not (batch := list(islice(self.pairs, self.batch))):
            raise StopIteration
        return batch


class _Sink(DynamicSink, StatelessSinkPartition):
    """A process's workers share it. It notes the time, count and sum of each batch."""

    def __init__(self, total):
        self.total, self.batches = total, []

    def build(self, step_id, worker_index, worker_count):
        return self

    def write_batch(self, items):
        total = self.total(items)
        self.batches.append((perf_counter(), len(items), total))


def _sum(items):
    return sum([value for _, value in items])


def folding(fold, final=False):
    """A step on `stateful_batch`, Bytewax's fastest operator.

    `fold(state, values)` changes a key's [count, sum] and returns its outputs. With `final`, the
    sum is an output too, when the input ends.
    """

    class Fold(op.StatefulBatchLogic):
        def __init__(self, _resumed):
            self.state = [0, 0]

        def on_batch(self, values):
            return fold(self.state, values), self.RETAIN

        def on_eof(self):
            return self.state[1:] if final else [], self.DISCARD

        def snapshot(self):
            return self.state.copy()

    return lambda stream: op.stateful_batch("fold", stream, Fold)


def mapping(step):
    """A step on `stateful_map`, which takes one record at a time."""
    return lambda stream: op.stateful_map("map", stream, step)


def run(processes, records, step, workers=1, batch=BATCH, total=_sum):
    """The seconds, and the count and `total` of the outputs. `records(index, size)` gives pairs.

    `workers` is the number of threads in each process.
    """
    with ExitStack() as stack:
        ports = [socket.create_server(("127.0.0.1", 0)) for _ in range(processes)]
        addresses = ["{}:{}".format(*stack.enter_context(port).getsockname()) for port in ports]
    outcomes = FORK.Queue()

    def work(index):
        flow, source, sink = Dataflow("fold"), _Source(records, batch), _Sink(total)
        op.output("out", step(op.input("in", flow, source)), sink)
        if processes > 1 or workers > 1:
            peers = addresses if processes > 1 else []
            cluster_main(flow, peers, index, worker_count_per_proc=workers)
        else:
            run_main(flow)
        ends, counts, totals = zip((0, 0, 0), *sink.batches, strict=True)
        outcomes.put((min(source.starts), max(ends), sum(counts), sum(totals)))

    children = [FORK.Process(target=work, args=[index]) for index in range(processes)]
    for child in children:
        child.start()
    starts, ends, counts, totals = zip(*(outcomes.get(timeout=100) for _ in children), strict=True)
    for child in children:
        child.join()
    return max(ends) - min(starts), sum(counts), sum(totals)
