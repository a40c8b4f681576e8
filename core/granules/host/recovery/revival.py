"""Letting a service that was stopped go on, when it is submitted again.

A stop ends sources that would have gone on, and their end travels downstream. So the instances that
come back are those sources, and all that they feed, unless one had finished of its own accord.

A job whose input is all finite stays stopped: its tasks took the stop for the end of their input
and gave their totals, which would be counted again.
"""

from collections.abc import Mapping
from typing import Any

from granules.host.recovery.identity.outline import Outline


def revived(content: Mapping[str, Any]) -> dict[str, Any] | None:
    """The checkpoint as if no stop had come, or None if it has nothing to go on with."""
    records = content["instances"]
    able = {key: record["stopped"] for key, record in records.items() if record.get("stopped")}
    outline = Outline(content["graph"])
    for stage in outline.stages.values():
        members = {(stage.number, index) for index in range(stage.size)}
        if stage.gang and not members <= able.keys():
            able = {key: role for key, role in able.items() if key not in members}
    if "endless source" not in able.values():
        return None
    live, before = {key for key, role in able.items() if role != "receiver"}, 0
    while before < (before := len(live)):
        senders = {number for number, _ in live}
        for link, route in outline.routes.items():
            source, target = outline.stages[link.source].number, outline.stages[link.target]
            for index in range(target.size) if source in senders else ():
                fed = route != "same" or target.gang or (source, index) in live
                if fed and (target.number, index) in able:
                    live.add((target.number, index))
    instances = {
        key: record | {"over": False, "revived": True}
        if key in live or not record["over"]
        else record
        for key, record in records.items()
    }
    return {**content, "instances": instances, "stopped": (False, False)}
