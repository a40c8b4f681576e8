"""Consuming a Kafka topic of JSON, on the client's mock cluster. Both sides decode by msgspec."""

from functools import cache
from importlib.util import find_spec
from time import perf_counter
from uuid import uuid4

from benchmarks.common import warm
from benchmarks.contenders import main
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

PARTITIONS = 4  # of each topic that the mock makes
MOST = 400_000  # messages, since it keeps about 4 MB of a partition


def workloads(size):
    if not find_spec("confluent_kafka"):
        return
    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("confluent-kafka", __name__, "bare", most=1.25),
    ]
    n = min(size.of(MOST), MOST)
    rows = [
        Row(name, {"n": n, "follow": follow}, group=EXTRA, rehearsal="kafka")
        for name, follow in (("followed", True), ("to the end", False))
    ]
    yield Workload("kafka", "Consuming Kafka, for each message", {}, contenders, rows=rows)
    ours, title = [Contender("Granules", __name__, "idle")], "An idle subscription to Kafka"
    yield Workload("kafka-idle", title, {"seconds": 10}, ours, "cores", 0.01, repeats=1)


@cache
def _cluster():
    from confluent_kafka import Producer

    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    broker = producer.list_topics(timeout=10).brokers[1]
    return producer, f"{broker.host}:{broker.port}"


def _topic(n):
    (producer, servers), topic = _cluster(), uuid4().hex
    producer.list_topics(topic, 10)
    for i in range(n):
        producer.produce(topic, b'{"s":"s%d","v":%d}' % (i % 100, i), partition=i % PARTITIONS)
        if i % 40_000 == 39_999:
            producer.flush()
    producer.flush()
    return topic, servers


def granules(n, follow):
    from granules import Task, dataset

    class Sum(Task):
        seen = total = 0

        def run(self, ctx):
            if records := ctx.read("in"):
                self.seen += len(records)
                self.total += sum(record["v"] for record in records)
                if self.seen == n:
                    ctx.report(self.total)

    rt, (topic, servers) = warm.runtime(), _topic(n)
    start = perf_counter()
    job = rt.submit(Sum(), datasets={"in": dataset("kafka", topic, servers=servers, follow=follow)})
    total, seconds = next(iter(job)), perf_counter() - start
    job.stop()
    job.result()
    return seconds / n, total


def bare(n, follow):
    from confluent_kafka import Consumer, TopicPartition
    from msgspec.json import Decoder

    (topic, servers), decode = _topic(n), Decoder().decode
    start, seen, total = perf_counter(), 0, 0
    settings = {"bootstrap.servers": servers, "group.id": topic, "fetch.queue.backoff.ms": 10}
    consumer = Consumer(settings | {"reconnect.backoff.ms": 20})
    consumer.assign([TopicPartition(topic, number, 0) for number in range(PARTITIONS)])
    while seen < n:
        messages = consumer.consume(min(2000, n - seen), 1)
        records = [decode(message.value()) for message in messages if not message.error()]
        seen += len(records)
        total += sum(record["v"] for record in records)
    seconds = perf_counter() - start
    consumer.close()
    return seconds / n, total


def idle(seconds):
    """The mock's own thread is counted too."""
    from benchmarks.common.usage import idle_cores
    from granules import dataset

    topic, servers = _topic(0)
    datasets = {"in": dataset("kafka", topic, servers=servers)}
    job = warm.runtime().submit(lambda ctx: ctx.read("in"), datasets=datasets)
    return idle_cores(job, seconds), None


if __name__ == "__main__":
    main(globals())
