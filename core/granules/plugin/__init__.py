"""What a plugin is written against. Each class's docstring is its contract."""

from granules.late import late_names

TYPE_CHECKING = False  # as in `granules`
if TYPE_CHECKING:
    import granules.plugin.topics as topics
    from granules.plugin.atomic import replacing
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
    from granules.plugin.dataset import (
        Batch,
        Dataset,
        Feed,
        Partition,
        Position,
        Reader,
        Replacement,
        Sink,
    )
    from granules.plugin.hooks import hookimpl
    from granules.plugin.launcher import Launcher, NodeHandle, NodeOrder, Place
    from granules.plugin.observer import Event, Observer
    from granules.plugin.options import check_options
    from granules.plugin.registry import Plugins
    from granules.plugin.transport import Arrival, Segment, Transport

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
    "Position",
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


_HOMES = {
    "plugin.atomic": "replacing",
    "plugin.broker": "Broker Claim Claimant Keyed Lease Selection Subscription TopicDataset",
    "plugin.channels": "Channel Channels Packed",
    "plugin.dataset": "Batch Dataset Feed Partition Position Reader Replacement Sink",
    "plugin.hooks": "hookimpl",
    "plugin.launcher": "Launcher NodeHandle NodeOrder Place",
    "plugin.observer": "Event Observer",
    "plugin.options": "check_options",
    "plugin.registry": "Plugins",
    "plugin.transport": "Arrival Segment Transport",
}
if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = late_names(globals(), _HOMES)


def __dir__() -> list[str]:
    return __all__
