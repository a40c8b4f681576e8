"""Streams on a broker plugin: the rules of topics and keys, which are the built-in streams' own."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from granules.model.errors import GraphError
from granules.plugin.broker import Broker, Selection
from granules.wire.keys import Digest, digest_of, index_of
from granules.wire.streams import StreamPlan, check_topic, is_pattern, matcher

_PLAIN = re.compile("[!-~]{1,200}").fullmatch


def build(cls: Any, options: Mapping[str, Any]) -> Broker:
    if isinstance(cls, str):
        import pkgutil

        cls = pkgutil.resolve_name(cls)
    broker: Broker = cls(**options)
    return broker


def check_publishable(topic: str) -> None:
    if is_pattern(check_topic(topic)):
        raise GraphError(f"{topic!r} is a pattern, and only a topic can be published to")


def portable(key: Any) -> str | int | None:
    """A key that any broker can carry, and that goes to the same instance."""
    if key is None or (type(key) is str and _PLAIN(key)):
        return key
    return digest_of(key)


def select(plan: StreamPlan, index: int, size: int) -> Selection:
    own, pattern = plan.topic.replace("{index}", str(index)), matcher(plan.topic)
    shared = size > 1 and not pattern.groups

    @lru_cache(4096)
    def fits(topic: str) -> bool:
        found = pattern.fullmatch(topic)
        return found is not None and (not pattern.groups or int(found["index"]) == index)

    def takes(topic: str, key: str | int | None, number: int) -> bool:
        if not shared:
            return fits(topic)
        chooser = number if key is None else key if isinstance(key, str) else Digest(key)
        return fits(topic) and index_of(chooser, size) == index

    def ends_with(topic: str) -> bool:
        if is_pattern(topic):
            return bool(matcher(topic.replace("{index}", "*")).fullmatch(plan.topic))
        return "*" not in own and topic == own

    return Selection(own, takes, ends_with, plan.topics)
