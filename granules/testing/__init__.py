"""Conformance suites, which check a plugin against the contracts in `granules.plugin`.

Each is a base class for pytest. Subclass it under a name that starts with `Test`, and supply what
its docstring asks for. Importing this package does not need pytest.
"""

from granules.testing.datasets import DatasetSuite, Sample
from granules.testing.transports import TransportSuite

__all__ = ["DatasetSuite", "Sample", "TransportSuite"]
