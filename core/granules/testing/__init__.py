"""Virtual time for tests of tasks, and suites that check a plugin against its contract.

Each suite is a base class for pytest. Subclass it under a name that starts with `Test`, and supply
what its docstring asks for. Importing this package does not need pytest.
"""

from granules.testing.brokers import BrokerSuite
from granules.testing.datasets import DatasetSuite, Sample
from granules.testing.transports import TransportSuite
from granules.testing.virtual import VirtualRuntime

__all__ = ["BrokerSuite", "DatasetSuite", "Sample", "TransportSuite", "VirtualRuntime"]
