import pytest

from granules.testing import DatasetSuite, Sample


class KafkaSuite(DatasetSuite):
    def test_a_named_writer_is_told_what_it_has_flushed_before(self):
        pytest.skip("a Kafka sink keeps no count, and may repeat records")


class TestFinite(KafkaSuite):
    @pytest.fixture
    def sample(self, kafka):
        topic, blank = kafka.topic(2), kafka.topic(1)
        records = [
            r for n in (0, 1) for r in kafka.send(topic, n, [{"n": [n, i]} for i in range(4)])
        ]
        return Sample(
            lambda: kafka.build(topic, follow=False),
            records,
            blank=lambda: kafka.build(blank, follow=False),
        )

    def test_it_exists_once_it_has_been_written(self):
        pytest.skip("a topic without mode= is always an input")


class TestFollowed(KafkaSuite):
    """The suite expects one order for any number of instances, which only one partition has."""

    @pytest.fixture
    def sample(self, kafka):
        topic = kafka.topic(1)

        def append(size=3):
            return kafka.send(topic, 0, [{"n": next(kafka.numbers)} for _ in range(size)])

        return Sample(lambda: kafka.build(topic), append(5), append)


class TestSeveralFollowed:
    def test_positions_move_and_origins_go_least_time_first(self, kafka):
        topic, suite = kafka.topic(4), DatasetSuite()

        def append():
            return [r for n in range(4) for r in kafka.send(topic, n, [next(kafka.numbers)] * 3)]

        sample = Sample(lambda: kafka.build(topic), append(), append)
        suite.test_origins_are_announced_and_read_least_time_first(sample)
        suite.test_positions_move_to_any_number_of_instances(sample)
