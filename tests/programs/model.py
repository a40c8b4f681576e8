"""What a program must give, worked out with lists, in no time and on no node.

A record is its number and its trail: a signature from each stage that it has passed. So a result
says which record was lost or doubled, and where.
"""

from collections import Counter

import attrs

from granules.plugin.topics import owner, portable

OLD = "old"
"""What an output that is appended to, or replaced, holds beforehand."""


@attrs.define
class Outcome:
    reports: Counter = attrs.Factory(Counter)
    written: Counter = attrs.Factory(Counter)  # stage and line
    taken: Counter = attrs.Factory(Counter)  # by stage, as its instances have counted
    failed: int | None = None  # the stage
    warned: set = attrs.Factory(set)  # stages that drop something, which must be logged
    work: int = 0


def numbers(number, stage):
    """Those of a stage's own input."""
    return range(1000 * number, 1000 * number + stage.records) if stage.input else ()


def is_bad(id):
    return id % 7 == 3


def has_fixed_places(stage):
    """Whether the instance that gets each record is settled by the program."""
    fixed = all(edge.route in ("key", "broadcast", "function") for edge in stage.edges)
    return fixed and not stage.input and not stage.loop


def _places(edge, id, size):
    if edge.route == "broadcast":
        return range(size)
    return [owner(portable(id), size) if edge.route == "key" else id % size]


def expect(program, salt=""):
    outcome, passed = Outcome(), []
    for number, stage in enumerate(program):
        arrived = [(id, "", None) for id in numbers(number, stage)] + [
            (id, trail, index if has_fixed_places(stage) else None)
            for edge in stage.edges
            for id, trail in passed[edge.source]
            for index in _places(edge, id, stage.instances)
        ]
        outcome.work += len(arrived)
        bad = [record for record in arrived if is_bad(record[0])]
        if (stage.fatal == "raises" and bad) or (stage.fatal == "never reads" and arrived):
            outcome.failed = number
        if stage.raises == "on some records" and bad:
            arrived = [record for record in arrived if not is_bad(record[0])]
            outcome.warned.add(number)
        if stage.quota:
            shares = Counter(index for _, _, index in arrived).values()
            outcome.taken[number] = sum(min(share, stage.quota) for share in shares)
            outcome.warned |= {number} if outcome.taken[number] < len(arrived) else set()
            arrived = []
        outcome.taken[number] += len(arrived)
        passed.append([])
        for id, trail, index in arrived:
            laps = "o" * (id % 3 if stage.loop else 0)
            passed[-1].append((id, f"{trail}{laps}/{number}{salt}{'' if index is None else index}"))
        lines = [(number, f"{id}{trail}") for id, trail in passed[-1]]
        (outcome.written if stage.output and stage.writes else outcome.reports).update(lines)
        outcome.written[number, OLD] += stage.mode == "append"
        outcome.reports.update((number, f"end of {index}") for index in range(stage.instances))
        if stage.gang:
            outcome.reports[number, f"all took {len(arrived)}"] += stage.instances
    return outcome
