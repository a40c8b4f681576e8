import pytest

from granules.testing import BrokerSuite


class TestNats(BrokerSuite):
    @pytest.fixture
    def streams(self, server, on):
        return on(server)
