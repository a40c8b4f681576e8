"""A session's unacknowledged messages stand in for stored data, as every new reader gets them."""

from contextlib import closing
from itertools import count, islice

import pytest

from granules.testing import DatasetSuite, Sample
from granules_plugins.datasets.brokers.mqtt.dataset import MqttDataset


class Subscribed(MqttDataset):
    """The broker sends what it holds before it answers the subscription."""

    def open(self, partition, cursor, notify):
        feed = super().open(partition, cursor, notify)
        feed.wait_ready()
        return feed


class TestMqtt(DatasetSuite):
    @pytest.fixture
    def sample(self, broker):
        numbers = count()

        def build():
            return Subscribed("t", host="127.0.0.1", port=broker.port, client_id="suite")

        def append():
            broker.send(added := list(islice(numbers, 6)))
            return added

        with closing(build().open(build().partitions(1)[0], None, lambda: None)):
            return Sample(build, append() + append(), append=append)

    @pytest.mark.skip(reason="a session has one connection at a time")
    def test_readers_that_are_open_together_do_not_disturb_each_other(self):
        pass
