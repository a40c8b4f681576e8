"""Graphs: stages, and the edges between them."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias

import attrs

from granules.kernel.schedule import Schedule, seconds
from granules.model.context import Context
from granules.model.errors import GraphError, unknown
from granules.model.task import DatasetSpec, Items, Task

Work: TypeAlias = "Task | Callable[[Context], object]"
Route: TypeAlias = Literal["spread", "key", "broadcast", "same"] | Callable[[Any, int], int]
OnError: TypeAlias = Literal["fail", "continue"]
Bindings: TypeAlias = Mapping[str, DatasetSpec | Items | None]
Placement: TypeAlias = int | str | Sequence[int | str] | None

ROUTES = ("spread", "key", "broadcast", "same")
MOST_INSTANCES = 1_000_000
_ON_ERROR = {"skip": "continue", "ignore": "continue", "raise": "fail"}

# A label is Mermaid, Markdown and HTML at once, so only what is inert in all three stays as it is.
_ACTIVE = re.compile(r"[^\w -]|^[ -]|(?<![^\W_])_|_(?![^\W_])")


def whole_number(what: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, or an error that says what is wrong with it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise GraphError(f"{what} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise GraphError(f"{what} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise GraphError(f"{what} must be at most {most:,}, not {number:,}")
    return number


@attrs.frozen(eq=False, repr=False)
class Stage:
    """Some copies of one task, which are its instances. `Graph.add` makes it.

    Attributes:
        name: Its name, which is unique in the graph.
        task: The object or function that each instance is a copy of.
        instances: The number of copies.
        schedule: When its rounds are due. None means on data if it has inputs, and otherwise once.
        datasets: Its datasets, by name. None stands for one that the runtime binds.
        gang: Whether the instances are a gang.
        on_error: Whether an exception in a round fails the job.
        placement: The nodes or machines that it is confined to, if any.
        timeout: The most seconds that one round, setup or teardown may take, if there is a limit.
    """

    name: str
    task: Work
    instances: int
    schedule: Schedule | None
    datasets: Bindings
    gang: bool
    on_error: OnError
    placement: tuple[int | str, ...] | None
    timeout: float | None = None

    def __repr__(self) -> str:
        return f"<Stage {self.name!r} x{self.instances}>"


@attrs.frozen(eq=False, repr=False)
class Edge:
    """Carries messages from one stage to another. `Graph.connect` makes it.

    Attributes:
        name: Its name, for `ctx.emit(to=)` and `ctx.receive(edge=)`.
        source: The stage that sends.
        target: The stage that receives.
        route: How the receiving instance is chosen.
        feedback: Whether it closes a loop.
        capacity: The bytes that may wait for each sender and receiver, or None for the default.
    """

    name: str
    source: Stage
    target: Stage
    route: Route
    feedback: bool
    capacity: int | None

    def __repr__(self) -> str:
        return f"<Edge {self.name!r} from {self.source.name!r} to {self.target.name!r}>"


class Graph:
    """Stages wired together. It can be changed until it is submitted, and submitted many times."""

    def __init__(self) -> None:
        self._stages: dict[str, Stage] = {}
        self._edges: dict[Edge, None] = {}
        self._ends: set[tuple[Stage, str, str]] = set()  # a stage, "from" or "to", an edge's name
        self._stage_numbers: dict[str, int] = {}  # the last that each default name was given
        self._edge_numbers: dict[tuple[Stage, Stage], dict[str, int]] = {}
        self._frozen = False

    @property
    def stages(self) -> list[Stage]:
        """The stages, in the order in which they were added."""
        return list(self._stages.values())

    @property
    def edges(self) -> list[Edge]:
        """The edges, in the order in which they were made."""
        return list(self._edges)

    def stage(self, stage: Stage | str) -> Stage:
        """The stage of that name, or the one given if it belongs to this graph."""
        if isinstance(stage, str):
            if stage not in self._stages:
                raise GraphError(unknown("stage", stage, self._stages))
            return self._stages[stage]
        if not isinstance(stage, Stage) or self._stages.get(stage.name) is not stage:
            raise GraphError(f"{stage!r} is no stage of this graph: pass what graph.add returned")
        return stage

    def add(
        self,
        task: Work,
        instances: int = 1,
        *,
        name: str | None = None,
        schedule: Schedule | None = None,
        datasets: Bindings | Sequence[str] | None = None,
        gang: bool = False,
        on_error: OnError = "fail",
        placement: Placement = None,
        timeout: float | timedelta | None = None,
    ) -> Stage:
        """Adds a stage, and returns it.

        Args:
            task: A `Task` object, or a function of `ctx`.
            instances: How many copies of it run.
            name: The stage's name. By default it is that of the task's class or function.
            schedule: Replaces the task's own schedule.
            datasets: Names for `ctx.read` and `ctx.write`, each with a `dataset(...)`. A list of
                names leaves them for `Runtime(datasets=)` to bind.
            gang: Makes the instances a gang, whose members run their rounds together and can use
                the collectives.
            on_error: With `"fail"`, an exception in a round fails the job. With `"continue"`, it is
                counted and logged, and the instance goes on. A gang cannot continue.
            placement: A node's number, a machine's address, or a list of those to spread the
                instances over. By default they are placed evenly, neighbours together, and small
                stages on the idlest nodes.
            timeout: The longest that one round may take, and also the task's `setup`, `restored`,
                `upgraded` and `teardown`. One that takes longer fails the job, whatever
                `on_error` says.
        """
        self._check_open()
        _check_task(task)
        if name is None:
            name = getattr(task, "__name__", type(task).__name__)
            name = _unused(name, self._stages.__contains__, self._stage_numbers)
        elif not isinstance(name, str) or name in self._stages:
            raise GraphError(f"a stage's name must be a string of its own, not {name!r}")
        name = str.__str__(name)  # frames carry only built-in types, which a StrEnum is not
        if schedule is None:
            schedule = getattr(task, "schedule", None)
        if not isinstance(schedule, Schedule | None):
            raise GraphError(f"the schedule of {name!r} must be a Schedule, not {schedule!r}")
        if on_error not in ("fail", "continue"):
            raise GraphError(unknown("on_error", on_error, ("fail", "continue"), _ON_ERROR))
        if gang and on_error == "continue":
            raise GraphError(
                "a gang cannot have on_error='continue': its other members would wait for the "
                "one that failed. Catch the exception inside the round"
            )
        instances = whole_number("instances", instances, most=MOST_INSTANCES)
        limit = None if timeout is None else seconds(timeout)
        if limit == 0:
            raise GraphError("timeout must be more than 0 seconds, or None for no limit")
        stage = self._stages[name] = Stage(
            name,
            task,
            instances,
            schedule,
            _bindings(datasets),
            gang,
            on_error,
            _nodes(placement),
            limit,
        )
        return stage

    def connect(
        self,
        a: Stage | str,
        b: Stage | str,
        route: Route = "spread",
        *,
        feedback: bool = False,
        name: str | None = None,
        capacity: int | None = None,
    ) -> Edge:
        """Adds an edge that carries what `a` emits to `b`, and returns it.

        | Route | A message goes to |
        | --- | --- |
        | `"spread"` | the instance with least waiting. It must have no key. |
        | `"key"` | the instance that its key belongs to. It must have one. |
        | `"broadcast"` | every instance. |
        | `"same"` | the instance with the sender's index. |
        | `fn(key, size)` | the index that the function returns. |

        Args:
            a: The stage that sends, or its name.
            b: The stage that receives, or its name.
            route: How the receiving instance is chosen, as in the table.
            feedback: Marks the edge that closes a loop. Its senders never wait for room.
            name: The edge's name. By default it is made from the stages', as in `"a->b"`.
            capacity: The bytes that may wait for each sender and receiver before `emit` waits. With
                1 and `"spread"`, a free instance takes the next message.
        """
        self._check_open()
        source, target = self.stage(a), self.stage(b)
        if not callable(route) and route not in ROUTES:
            raise GraphError(unknown("route", route, ROUTES))
        if route == "same" and source.instances != target.instances:
            raise GraphError(
                f"route='same' needs stages of one size, but {source.name!r} has "
                f"{source.instances} instances and {target.name!r} has {target.instances}"
            )

        def taken(name: str) -> bool:
            return (source, "from", name) in self._ends or (target, "to", name) in self._ends

        if name is None:
            numbers = self._edge_numbers.setdefault((source, target), {})
            name = _unused(f"{source.name}->{target.name}", taken, numbers)
        elif not isinstance(name, str) or taken(name):
            raise GraphError(
                f"an edge's name must be a string that no other edge from {source.name!r} or "
                f"to {target.name!r} has, not {name!r}"
            )
        if capacity is not None:
            capacity = whole_number("capacity", capacity)
        edge = Edge(name, source, target, route, feedback, capacity)
        self._edges[edge] = None
        self._ends |= _ends(edge)
        return edge

    def disconnect(self, edge: Edge) -> None:
        """Removes an edge."""
        self._check_open()
        if not isinstance(edge, Edge) or edge not in self._edges:
            raise GraphError(f"{edge!r} is no edge of this graph: pass one of graph.edges")
        del self._edges[edge]
        self._ends -= _ends(edge)
        self._edge_numbers.clear()  # its name is free again

    def mermaid(self) -> str:
        """A picture of the graph, as the text of a Mermaid flowchart."""
        return _flowchart(self)

    def freeze(self) -> None:
        """Refuses all further changes. Submitting the graph does this."""
        self._frozen = True

    def _check_open(self) -> None:
        if self._frozen:
            raise GraphError("this graph has been submitted and cannot change: build a new one")


def _check_task(task: object) -> None:
    if isinstance(task, type):
        raise GraphError(f"pass an object, {task.__name__}(), and not the class")
    if not isinstance(task, Task) and not callable(task):
        raise GraphError(f"a task is a Task or a function of ctx, not {type(task).__name__}")
    for body in (task.setup, task.run, task.teardown) if isinstance(task, Task) else (task,):
        check_plain(body)


def check_plain(body: Any) -> None:
    """Refuses a function whose body would not run when it is called."""
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(body) for test in lazy):
        raise GraphError(
            f"{getattr(body, '__qualname__', body)} is async or a generator, so calling it "
            "would run nothing: make it a plain function"
        )


def _ends(edge: Edge) -> set[tuple[Stage, str, str]]:
    return {(edge.source, "from", edge.name), (edge.target, "to", edge.name)}


def _unused(name: str, taken: Callable[[str], bool], numbers: dict[str, int]) -> str:
    """The first free one of `name`, `name-2` and so on. `numbers` spares it those it has tried."""
    number = numbers.get(name, 1)
    while taken(candidate := name if number == 1 else f"{name}-{number}"):
        number += 1
    numbers[name] = number
    return candidate


def _bindings(datasets: Bindings | Sequence[str] | None) -> Bindings:
    if isinstance(datasets, list | tuple) and all(isinstance(name, str) for name in datasets):
        return dict.fromkeys(datasets)
    if not isinstance(datasets, Mapping | None):
        raise GraphError("datasets must map names to datasets: {'name': dataset(...)}")
    for name, spec in (datasets or {}).items():
        if not isinstance(spec, DatasetSpec | Items | None):
            raise GraphError(f"dataset {name!r} must come from dataset(kind, ...), not {spec!r}")
    return dict(datasets or {})


def _nodes(placement: Placement) -> tuple[int | str, ...] | None:
    if placement is None:
        return None
    nodes = (
        [placement]
        if isinstance(placement, str) or not isinstance(placement, Sequence)
        else placement
    )
    if not nodes:
        raise GraphError("placement names no node")
    return tuple(
        node if isinstance(node, str) else whole_number("a node in placement", node, least=0)
        for node in nodes
    )


def _flowchart(graph: Graph) -> str:
    ids = {stage: f"s{number}" for number, stage in enumerate(graph.stages)}
    lines = []
    for stage, id in ids.items():
        label = _text(stage.name) + (f" x{stage.instances}" if stage.instances > 1 else "")
        lines.append(f'{id}[["{label} (gang)"]]' if stage.gang else f'{id}["{label}"]')
        for number, (name, spec) in enumerate(stage.datasets.items()):
            kind = f" ({_text(spec.kind)})" if isinstance(spec, DatasetSpec) else ""
            # It has no arrow, as whether it is read or written may be settled only at submit.
            lines.append(f'{id}d{number}[("{_text(name)}{kind}")] --- {id}')
    for edge in graph.edges:
        label = edge.route if isinstance(edge.route, str) else "function"
        if not edge.name.startswith(f"{edge.source.name}->{edge.target.name}"):
            label = f"{_text(edge.name)} ({label})"
        arrow = "-.->" if edge.feedback else "-->"
        lines.append(f'{ids[edge.source]} {arrow}|"{label}"| {ids[edge.target]}')
    return "\n    ".join(["flowchart LR", *lines])


def _text(name: str) -> str:
    return _ACTIVE.sub(lambda match: f"#{ord(match[0])};", name or " ")
