"""Whole programs as plain values: drawing one from a seed, and making one smaller.

To add a habit, give `Stage` a `drawn` field whose default is the plain case. Then act on
it in `tasks.py`, say what it does in `model.py`, and rule out in `is_legal` what cannot go with it.
"""

from random import Random

import attrs
from attrs import evolve

from .model import BY_KEY, WINDOWS, expect, is_keyed, is_punctual

MOST_RECORDS = 900


def drawn(default, chance, *choices):
    """A field that has, by that chance, one of the choices in place of its default."""
    return attrs.field(default=default, metadata={"chance": chance, "choices": choices})


class Drawn:
    __slots__ = ()

    def __repr__(self):
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.oddities())})"

    def oddities(self):
        fields = attrs.fields(type(self))
        return [(f.name, value) for f in fields if (value := getattr(self, f.name)) != f.default]

    @classmethod
    def draw(cls, rng, **given):
        fields = [
            f for f in attrs.fields(cls) if f.metadata and rng.random() < f.metadata["chance"]
        ]
        return cls(**{f.name: rng.choice(f.metadata["choices"]) for f in fields} | given)


@attrs.frozen(repr=False)
class Edge(Drawn):
    source: int
    route: str = drawn("spread", 0.75, "key", "broadcast", "same", "function")
    capacity: int | None = drawn(None, 0.3, 1, 2000)


@attrs.frozen(repr=False)
class Stage(Drawn):
    """It takes records from its edges and its input, signs each, and passes them on."""

    edges: tuple[Edge, ...] = ()
    input: str | None = None
    records: int = drawn(5, 0.8, 0, 1, 23, 60, 150)
    instances: int = drawn(1, 0.65, 2, 3)
    schedule: str | None = drawn(None, 0.5, "data", "data and ticks", "ticks", "late", "all")
    limit: int | None = drawn(None, 0.5, 1, 3, 20)
    skips: str | None = drawn(None, 0.3, "the first", "the first five", "every other")
    raises: str | None = drawn(None, 0.2, "on some records", "in its first round")
    state: str = drawn("attributes", 0.5, "class body", "closure")
    hoards: bool = drawn(False, 0.25, True)
    """It passes nothing on before its last round."""
    loop: str | None = drawn(None, 0.12, *["at once"] * 6, "on a later tick")
    gang: bool = drawn(False, 0.15, True)
    loads: bool = drawn(False, 0.2, True)
    """It is a function that takes its input with `ctx.load`, and never looks for the end."""
    quota: int | None = drawn(None, 0.15, 1, 10)
    """Each instance finishes when it has had that many."""
    fatal: str | None = drawn(None, 0.025, "raises", "raises", "never reads")
    bulky: bool = drawn(False, 0.1, True)
    output: str | None = drawn(None, 0.35, "text", "csv", "jsonl", "sqlite")
    mode: str | None = drawn(None, 0.6, "append", "replace")
    writes: bool = drawn(True, 0.2, False)
    keeps: str | None = drawn(None, 0.2, *["nothing"] * 6, *BY_KEY, *WINDOWS)
    """It has no state but records that it keeps by key, so its size may change."""
    timed: bool = drawn(False, 0.6, True)
    """Its input has event time."""


INPUTS = "text", "packed", "folder", "csv", "jsonl", "sqlite", "npy", "stream", "rounds"


@attrs.frozen(repr=False)
class Change(Drawn):
    """An upgrade of the running job. Each gives every task a new starting value."""

    after: float = drawn(0, 0.8, 0.005, 0.02, 0.05)
    """Seconds since the job began, or was last changed."""
    by: str = drawn("update", 0.4, "suspending")
    size: int | None = drawn(None, 0.85, 0, 1, 2, 3)
    """A stage that can be rescaled goes to `1 + (size + its number) % 4` instances."""
    edit: str | None = drawn(None, 0.5, "adds a stage", "drops a stage", "reorders", "is refused")
    kill: str | None = drawn(None, 0.45, "a node", "a node", "the host")
    kill_after: float = drawn(0, 0.9, 0.002, 0.005, 0.01, 0.02, 0.04)
    """Seconds since the change began."""


@attrs.frozen(repr=False)
class Deployment(Drawn):
    nodes: int = drawn(1, 0.7, 2, 3)
    transport: str = drawn("shm", 0.6, "tcp", "inproc")
    checkpoint: bool = False
    victim: int | None = None
    """The stage whose node is killed: after that many `checkpoints`, or else in its last round."""
    checkpoints: int = 0
    changes: tuple[Change, ...] = ()


def is_legal(program):
    for number, stage in enumerate(program):
        senders = [program[edge.source] for edge in stage.edges]
        routes = {edge.route for edge in stage.edges}
        followed = any(edge.source == number for other in program for edge in other.edges)
        plain = Stage(input=stage.input, records=stage.records, instances=stage.instances)
        wrong = [
            not stage.edges and not stage.input,
            any(
                edge.route == "same" and sender.instances != stage.instances
                for edge, sender in zip(stage.edges, senders, strict=True)
            ),
            stage.gang and stage.raises,
            stage.fatal and (stage.raises or stage.quota or stage.loop),
            stage.fatal == "never reads" and stage.schedule in ("ticks", "data and ticks"),
            stage.schedule == "all" and (stage.input or stage.loop),
            # Such a round uses up its messages, whether or not it takes them or fails.
            stage.schedule == "all"
            and (stage.skips or stage.raises or stage.fatal == "never reads"),
            stage.schedule == "ticks" and stage.loop,
            stage.loop == "on a later tick" and (stage.schedule != "data and ticks" or stage.skips),
            # Nothing can tell how far a loop over an array had got, so it fails as a whole.
            stage.input == "npy"
            and stage.raises == "on some records"
            and (stage.limit or stage.schedule in ("ticks", "data and ticks")),
            stage.input == "rounds"
            and stage != evolve(plain, state=stage.state, timed=stage.timed),
            stage.loads and (stage != evolve(plain, loads=True) or stage.input == "stream"),
            # Which records come first is a matter of timing, so only their number can be known.
            stage.quota
            and (followed or stage.input or not routes <= {"key", "broadcast", "function"}),
            stage.quota and (stage.gang or stage.loop or stage.output or stage.raises),
            not stage.output and (stage.mode or not stage.writes),
            stage.timed and not stage.input,
            stage.keeps and (stage.hoards or stage.quota or stage.fatal or stage.gang),
            stage.keeps and (stage.loop == "on a later tick" or stage.schedule == "ticks"),
            is_keyed(stage) and (routes - {"key"} or stage.loop),
            is_keyed(stage) and (stage.input not in (None, "stream") or stage.schedule == "all"),
            stage.keeps in WINDOWS and (stage.input or stage.raises == "on some records"),
            stage.keeps in (*WINDOWS, "until the watermark") and not is_punctual(program, number),
        ]
        if any(wrong):
            return False
    outcome = expect(program)
    all_bad = any(program[n].raises and not outcome.taken[n] for n in outcome.warned)
    if all_bad and any(stage.mode == "replace" for stage in program):  # which may fail the job
        return False
    return sum(bool(stage.fatal) for stage in program) <= 1 and outcome.work <= MOST_RECORDS


def draw_program(rng):
    """Two in five are services, in which most stages can be rescaled and have work enough."""
    program, service = (), rng.random() < 0.4
    for number in range(rng.randint(1 + service, 5)):
        while True:
            sources = rng.sample(range(number), min(number, rng.choice([0, 1, 1, 1, 1, 2, 2])))
            edges = tuple(Edge.draw(rng, source=source) for source in sources)
            kind = rng.choice(INPUTS) if not edges or rng.random() < 0.1 else None
            wanted = Stage.draw(rng, edges=edges, input=kind)
            if service and rng.random() < 0.8:
                keeps = rng.choice([*BY_KEY, *WINDOWS] if edges else ["nothing"] * 12 + [*BY_KEY])
                wanted = evolve(wanted, keeps=keeps, records=rng.choice([60, 150]), timed=True)
            if legal := _make_legal(program, wanted, rng):
                break
        program = legal
    return program


def _make_legal(program, wanted, rng):
    """Adds a stage with as many of the wanted habits as go together, so that rare ones survive."""
    if wanted.loop == "on a later tick":
        wanted = evolve(wanted, schedule="data and ticks")
    if is_keyed(wanted):
        edges = tuple(evolve(edge, route="key") for edge in wanted.edges)
        wanted = evolve(wanted, edges=edges, input=wanted.input and "stream")
    stage = Stage(wanted.edges, wanted.input, wanted.records, wanted.instances, keeps=wanted.keeps)
    if not is_legal((*program, stage)):
        return None
    habits = wanted.oddities()
    for name, value in rng.sample(habits, len(habits)) * 2:
        if is_legal((*program, odder := evolve(stage, **{name: value}))):
            stage = odder
    return (*program, stage)


def draw(seed):
    """A program, and its deployments: plain, with a checkpoint, with a kill, and with changes."""
    program = draw_program(rng := Random(seed))
    kill = {"victim": rng.randrange(len(program)), "checkpoints": rng.randint(0, 4)}
    changes = tuple(Change.draw(rng) for _ in range(rng.randint(1, 3)))
    apart = {"transport": rng.choice(["shm", "tcp"])}  # so that a node has a process to kill
    killing = apart if any(change.kill for change in changes) else {}
    return program, [
        Deployment.draw(rng),
        Deployment.draw(rng, checkpoint=True),
        Deployment.draw(rng, checkpoint=True, **apart, **kill),
        Deployment.draw(rng, checkpoint=True, changes=changes, **killing),
    ][: 3 if any(stage.fatal for stage in program) else 4]


def rescaled(program, size):
    """It gives the same answer, so a stage stays as it is if an edge depends on its size."""
    fixed = {number for number, stage in enumerate(program) if not stage.keeps}
    for number, stage in enumerate(program):
        for edge in stage.edges:
            if edge.route == "same" or stage.schedule == "all":
                fixed |= {edge.source, number}
            elif edge.route == "broadcast":
                fixed.add(number)
    return tuple(
        stage if number in fixed else evolve(stage, instances=1 + (size + number) % 4)
        for number, stage in enumerate(program)
    )


def fewer_changes(deployment):
    """The deployments that lack one change of this one, or one habit of a change."""
    changes = deployment.changes
    for at, change in enumerate(changes):
        for instead in [()] * (len(changes) > 1) + [(one,) for one in _plainer(change)]:
            yield evolve(deployment, changes=(*changes[:at], *instead, *changes[at + 1 :]))


def smaller(program):
    """The legal programs that lack one stage, edge or habit of this one."""
    found = [_without(program, number) for number in range(len(program)) if len(program) > 1]
    for number, stage in enumerate(program):
        stages = list(_plainer(stage))
        for at, edge in enumerate(stage.edges):
            for instead in [(), *((one,) for one in _plainer(edge))]:
                edges = (*stage.edges[:at], *instead, *stage.edges[at + 1 :])
                stages.append(evolve(stage, edges=edges))
        found += [(*program[:number], one, *program[number + 1 :]) for one in stages]
    return filter(is_legal, found)


def _plainer(value):
    for field in attrs.fields(type(value)):
        if field.metadata and getattr(value, field.name) != field.default:
            yield evolve(value, **{field.name: field.default})


def _without(program, gone):
    def keep(stage):
        edges = [edge for edge in stage.edges if edge.source != gone]
        edges = tuple(evolve(edge, source=edge.source - (edge.source > gone)) for edge in edges)
        return evolve(stage, edges=edges, input=stage.input or (None if edges else "text"))

    return tuple(keep(stage) for number, stage in enumerate(program) if number != gone)
