"""The two ways in which a request to NATS fails: for now, or for good."""

from typing import Final

from granules import DatasetError

NO_STREAM: Final = 10059


class Transient(Exception):
    """A failure that may pass."""


class Refusal(DatasetError):
    """JetStream's own error."""

    code = 0
