"""A keyed fold on Bytewax, timed from its first batch to its last output."""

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


class _Source(DynamicSource, StatelessSourcePartition):
    """A process has one worker, so a source is its own only partition. The same goes for a sink."""

    def __init__(self, records):
        self.records, self.start = records, None

    def build(self, step_id, worker_index, worker_count):
        self.pairs = self.records(worker_index, worker_count)
        return self

    def next_batch(self):
        self.start = self.start or perf_counter()
        if not (batch := list(islice(self.pairs, BATCH))):
            raise StopIteration
        return batch


class _Sink(DynamicSink, StatelessSinkPartition):
    count = total = end = 0

    def build(self, step_id, worker_index, worker_count):
        return self

    def write_batch(self, items):
        self.count += len(items)
        self.total += sum([value for _, value in items])
        self.end = perf_counter()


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


def run(processes, records, step):
    """The seconds, and the count and sum of the outputs. `records(index, size)` gives pairs."""
    with ExitStack() as stack:
        ports = [socket.create_server(("127.0.0.1", 0)) for _ in range(processes)]
        addresses = ["{}:{}".format(*stack.enter_context(port).getsockname()) for port in ports]
    outcomes = FORK.Queue()

    def work(index):
        flow, source, sink = Dataflow("fold"), _Source(records), _Sink()
        op.output("out", step(op.input("in", flow, source)), sink)
        if processes > 1:
            cluster_main(flow, addresses, index)
        else:
            run_main(flow)
        outcomes.put((source.start, sink.end, sink.count, sink.total))

    workers = [FORK.Process(target=work, args=[index]) for index in range(processes)]
    for worker in workers:
        worker.start()
    starts, ends, counts, totals = zip(*(outcomes.get(timeout=100) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    return max(ends) - min(starts), sum(counts), sum(totals)
