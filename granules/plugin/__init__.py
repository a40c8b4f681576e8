"""What a plugin is written against. Each class's docstring is its contract."""

from typing import TYPE_CHECKING, Any

import granules.plugin.topics as topics
from granules.plugin.broker import (
    Broker,
    Claim,
    Claimant,
    Keyed,
    Lease,
    Selection,
    Subscription,
    TopicDataset,
)
from granules.plugin.channels import Channel, Channels, Packed
from granules.plugin.dataset import Batch, Dataset, Feed, Partition, Reader, Replacement, Sink
from granules.plugin.launcher import Launcher, NodeHandle, NodeOrder, Place
from granules.plugin.observer import Event, Observer
from granules.plugin.options import check_options
from granules.plugin.transport import Arrival, Segment, Transport

if TYPE_CHECKING:
    from granules.plugin.atomic import replacing
    from granules.plugin.hooks import hookimpl
    from granules.plugin.registry import Plugins

__all__ = [
    "Arrival",
    "Batch",
    "Broker",
    "Channel",
    "Channels",
    "Claim",
    "Claimant",
    "Dataset",
    "Event",
    "Feed",
    "Keyed",
    "Launcher",
    "Lease",
    "NodeHandle",
    "NodeOrder",
    "Observer",
    "Packed",
    "Partition",
    "Place",
    "Plugins",
    "Reader",
    "Replacement",
    "Segment",
    "Selection",
    "Sink",
    "Subscription",
    "TopicDataset",
    "Transport",
    "check_options",
    "hookimpl",
    "replacing",
    "topics",
]


def __getattr__(name: str) -> Any:
    # Hooks are called in the host alone, so a node starts without importing pluggy.
    if name == "hookimpl":
        from granules.plugin.hooks import hookimpl

        return hookimpl
    if name == "Plugins":
        from granules.plugin.registry import Plugins

        return Plugins
    if name == "replacing":
        from granules.plugin.atomic import replacing

        return replacing
    raise AttributeError(f"module 'granules.plugin' has no attribute {name!r}")
