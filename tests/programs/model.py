"""What a program must give, worked out with lists, in no time and on no node.

A record is its number and its trail: a signature from each stage that it has passed. So a result
says which record was lost or doubled, and where. Its number is its event time too.
"""

from collections import Counter, defaultdict

import attrs

from granules.plugin.topics import owner, portable

OLD = "old"
"""What an output that is appended to, or replaced, holds beforehand."""

KEYS = 5  # a stage that keeps records by key has `id % KEYS` for a record's key
LATENESS = 3
SIZE, STEP, GAP = 20, 10, 7  # of windows

BY_KEY = "until the end", "until a timer", "until the watermark"
WINDOWS = "tumbling", "sliding", "session"


@attrs.define
class Outcome:
    reports: Counter = attrs.Factory(Counter)
    written: Counter = attrs.Factory(Counter)  # stage and line
    taken: Counter = attrs.Factory(Counter)  # by stage, as its instances have counted
    failed: int | None = None  # the stage
    warned: set = attrs.Factory(set)  # stages that drop something, which must be logged
    work: int = 0


def numbers(number, stage):
    """Those of a stage's own input. With event time, they are as far out of order as is allowed."""
    ids = range(1000 * number, 1000 * number + stage.records) if stage.input else ()
    run = LATENESS + 1 if stage.timed else 1
    return sorted(ids, key=lambda id: (id // run, -id))


def is_bad(id):
    return id % 7 == 3


def has_fixed_places(stage):
    """Whether the instance that gets each record is settled by the program."""
    fixed = all(edge.route in ("key", "broadcast", "function") for edge in stage.edges)
    return fixed and not stage.input and not stage.loop and not stage.keeps


def is_keyed(stage):
    return stage.keeps in (*BY_KEY, *WINDOWS)


def has_time(program, number):
    """Whether a watermark may reach a stage before its inputs end."""
    stage = program[number]
    return stage.timed or any(has_time(program, edge.source) for edge in stage.edges)


def is_punctual(program, number):
    """Whether no record can come late to a stage, as none is kept while a watermark goes by."""

    def delays(sender):
        keeps = sender.keeps not in (None, "nothing", "until the watermark")
        return keeps or sender.hoards or sender.loop

    stage = program[number]
    if stage.input == "stream" and not stage.timed and has_time(program, number):
        return False  # such a stream holds no watermark back
    return all(
        is_punctual(program, edge.source)
        and not (delays(program[edge.source]) and has_time(program, edge.source))
        for edge in stage.edges
    )


def _windows(shape, ids):
    """The key, the start and the records of each."""
    found, latest = defaultdict(list), {}
    for id in sorted(ids):
        if shape == "session":
            start, last = latest.get(id % KEYS, (id, id))
            starts = [start if id - last < GAP else id]
            latest[id % KEYS] = starts[0], id
        else:
            step = STEP if shape == "sliding" else SIZE
            starts = range(id - id % step, id - SIZE, -step)
        for start in starts:
            found[id % KEYS, start].append(id)
    return [(*place, ids) for place, ids in found.items()]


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
        ids = [id for id, _, _ in arrived]
        if stage.keeps in BY_KEY:
            counts = Counter(id % KEYS for id in ids).items()
            outcome.reports.update((number, f"key {key} had {count}") for key, count in counts)
        elif stage.keeps in WINDOWS:
            outcome.reports.update((number, f"window {one}") for one in _windows(stage.keeps, ids))
        elif not stage.keeps:
            outcome.reports.update((number, f"end of {index}") for index in range(stage.instances))
        if stage.gang:
            outcome.reports[number, f"all took {len(arrived)}"] += stage.instances
    return outcome
