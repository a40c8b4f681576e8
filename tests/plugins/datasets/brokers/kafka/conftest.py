import ctypes
import importlib.metadata
import json
import re
from contextlib import closing
from itertools import count

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from granules import Runtime, dataset
from granules_plugins.datasets.brokers.kafka import fetcher, monitor
from granules_plugins.datasets.brokers.kafka.dataset import KafkaDataset

QUICK = {"fetch.wait.max.ms": 10, "reconnect.backoff.max.ms": 100, "linger.ms": 0}


class Mock:
    """librdkafka's mock cluster on loopback. Only its C interface can stop a broker."""

    def __init__(self):
        files = importlib.metadata.files("confluent-kafka")
        found = next(file for file in files if re.match("librdkafka[-.]", file.name))
        self.library = c = ctypes.CDLL(str(found.locate()))
        c.rd_kafka_conf_new.restype = c.rd_kafka_new.restype = ctypes.c_void_p
        c.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        c.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings = ctypes.c_void_p(c.rd_kafka_conf_new())
        c.rd_kafka_conf_set(settings, b"log_level", b"0", None, ctypes.c_size_t(0))
        self.owner = ctypes.c_void_p(c.rd_kafka_new(0, settings, None, ctypes.c_size_t(0)))
        self.cluster = ctypes.c_void_p(c.rd_kafka_mock_cluster_new(self.owner, 1))
        self.servers = self.call("cluster_bootstraps").decode()
        self.settings = {"bootstrap.servers": self.servers, "log_level": 0, **QUICK}
        self.producer, self.numbers = Producer(self.settings), count()

    def call(self, name, *args):
        args = [one.encode() if isinstance(one, str) else one for one in args]
        return getattr(self.library, f"rd_kafka_mock_{name}")(self.cluster, *args)

    def topic(self, partitions):
        name = f"topic{next(self.numbers)}"
        assert self.call("topic_create", name, partitions, 1) == 0
        return name

    def widen(self, topic, partitions):
        """The mock cannot add partitions, so the topic is made anew, and empty."""
        assert self.call("topic_delete", topic) == 0
        assert self.call("topic_create", topic, partitions, 1) == 0
        self.producer = Producer(self.settings)

    def send(self, topic, partition, values, **options):
        self.producer.list_topics(topic, 10)
        for value in values:
            data = value if isinstance(value, bytes | None) else json.dumps(value)
            self.producer.produce(topic, data, partition=partition, **options)
        assert self.producer.flush(20) == 0
        return list(values)

    def committed(self, topic, partitions, group="granules"):
        with closing(Consumer(self.settings | {"group.id": group})) as consumer:
            asked = [TopicPartition(topic, number) for number in range(partitions)]
            return [one.offset for one in consumer.committed(asked, 10)]

    def spec(self, topic, config=(), **options):
        return dataset("kafka", topic, servers=self.servers, config=QUICK | dict(config), **options)

    def build(self, topic, **options):
        return KafkaDataset(topic, **self.spec(topic, **options).options)

    def close(self):
        del self.producer
        self.call("cluster_destroy")
        self.library.rd_kafka_destroy(self.owner)


@pytest.fixture
def kafka(monkeypatch):
    monkeypatch.setattr(fetcher, "POLL", 0.005)
    monkeypatch.setattr(monitor, "PERIOD", 0.05)
    with closing(Mock()) as mock:
        yield mock


@pytest.fixture
def local(kafka):
    with Runtime(nodes=2, transport="inproc") as runtime:
        yield runtime
