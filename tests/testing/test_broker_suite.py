import pytest

from granules import Stream
from granules.testing import BrokerSuite


class TestDefaultBroker(BrokerSuite):
    @pytest.fixture
    def streams(self):
        return None


@pytest.mark.parametrize(
    ("fault", "test"),
    [
        (lambda value, key: [(value, key)] * 2, "values_arrive_once_in_order_and_as_they_were"),
        (lambda value, key: [(value, None)], "instances_share_the_values_and_a_key_stays_with_one"),
        (lambda value, key: [(value, key)][:value], "each_subscriber_gets_what_follows_its_submit"),
    ],
    ids=["doubles", "ignores keys", "drops"],
)
def test_the_suite_catches_faulty_publishing(monkeypatch, fault, test):
    def publish(self, value, key=None, real=Stream.publish):
        for pair in fault(value, key):
            real(self, *pair)

    monkeypatch.setattr(Stream, "publish", publish)
    with pytest.raises(AssertionError, match=r"was published|key was split"):
        getattr(BrokerSuite(), f"test_{test}")(None)
