"""A job as the page shows it. Every list and text has a cap, and no list goes by instance."""

import reprlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime
from itertools import islice
from math import inf
from time import monotonic, thread_time, time
from typing import Any, Final

from granules.diagnostics.view import JobStats
from granules.host.dashboard.budget import Budget
from granules.host.dashboard.timeline import Timeline
from granules.host.job import Job, run_of
from granules.host.jobs.run import Run
from granules.model.errors import GranulesError
from granules.model.graph import Stage
from granules.model.stats import RoundStack, StageStats
from granules.model.task import DatasetSpec
from granules.wire.protocol.plan import JobPlan, StagePlan

LONGEST_NAME: Final = 120
LONGEST_TEXT: Final = 4000
MOST_STAGES: Final = 40
MOST_EDGES: Final = 80
MOST_DATASETS: Final = 4  # of a stage
MOST_ITEMS: Final = 12  # of metadata, stacks and errors
MOST_EVENTS: Final = 6
SECOND_COUNT: Final = 5.0  # the most seconds until it, as current rates need two counts
SCAN: Final = 1e-7  # the time that a node takes to see whether one instance is in a round
DATES: Final = (1e8, 1e11)  # watermarks in this range are taken for seconds since the epoch


def clip(text: str, most: int = LONGEST_NAME) -> str:
    """It keeps both ends, as a traceback says most in its last lines."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 + 1 :]}"


class Followed:
    """It holds its `job` until it has sampled the end, and from then on only what is shown."""

    def __init__(self, job: Job) -> None:
        self.id = job.id
        self.job: Job | None = job
        self._heading: dict[str, Any] = {}
        self._detail: dict[str, Any] = {}
        self._totals: dict[Hashable, float] = {}  # at the last sample, for rates
        self._elapsed, self._sampled, self._attempt = 0.0, -inf, -1
        self._timeline, self.budget = Timeline(), Budget(first=SECOND_COUNT)
        run_of(job).audience.history = deque(maxlen=MOST_EVENTS)

    def is_running(self) -> bool:
        return (job := self.job) is not None and not job.done()

    def has_failed(self) -> bool:
        return (job.state if (job := self.job) else self._heading["state"]) == "failed"

    def end(self) -> float:
        return float((run_of(job).ended if (job := self.job) else self._heading["ended"]) or inf)

    def is_older_than(self, moment: float) -> bool:
        """Whether its sample is from before then, or from before its end."""
        return self.job is not None and (self._sampled < moment or not self.is_running())

    def heading(self) -> dict[str, Any]:
        """What the host knows without asking a node."""
        if (job := self.job) is None:
            return self._heading
        run, stages = run_of(job), job.graph.stages
        started = run.started or run.submitted
        return {
            "id": job.id,
            "name": clip(", ".join(stage.name for stage in stages[:MOST_ITEMS])),
            "state": job.state,
            "started": started,
            "ended": run.ended,
            "elapsed": max((run.ended or time()) - started, 0),
            "instances": sum(stage.instances for stage in stages),
        }

    def describe(self) -> dict[str, Any]:
        return {"metadata": [], **self.heading(), **self._detail}

    def record(self) -> float:
        """Brings its timeline up to date, and returns the processor time that this took."""
        if (job := self.job) is None:
            return 0.0
        began, run = thread_time(), run_of(job)
        names = [clip(name) for name in _names(run.plan)]
        self._detail = self._detail | {"timeline": self._timeline.sample(run, names)}
        self._sampled = monotonic()
        return thread_time() - began + SCAN * run.load.total()

    def count(self) -> float:
        """Brings all else up to date, and returns the processor time of the host and the nodes."""
        if (job := self.job) is None:
            return 0.0
        began, run, graph, stats = thread_time(), run_of(job), job.graph, job.stats()
        ended, plan = stats.state != "running", run.plan
        if not (list(stats.stages) == [s.name for s in graph.stages] == _names(plan)):
            return 0.0  # an update is under way
        with run.cluster.lock:
            nodes, events = run.lookout.latest | run.totals, list(run.audience.history or ())
        stacks = [] if ended else _grouped(job.stacks())
        verdict = stats.bottleneck
        self._detail = self._detail | {
            "counted": time(),
            "metadata": [[_text(k), _text(v)] for k, v in islice(job.metadata.items(), MOST_ITEMS)],
            "explanation": clip(verdict.text, LONGEST_TEXT),
            **self._graph(graph.stages, plan, stats, verdict.stage, verdict.edge),
            "checkpoints": plan.checkpointed
            and {"count": stats.checkpoints, "age": None if ended else stats.checkpoint_age},
            "events": [
                {"time": when, "text": clip(_event(kind, detail), 4 * LONGEST_NAME)}
                for when, kind, detail in reversed(events)
            ],
            "errors": _errors(run, stats, list(nodes.values())),
            "stacks": stacks[:MOST_ITEMS],
            "more_stacks": max(len(stacks) - MOST_ITEMS, 0),
        }
        if ended:
            self.record()
            self.release()
            return thread_time() - began
        return thread_time() - began + float(sum(node["cost"] for node in nodes.values()))

    def release(self) -> None:
        """Lets go of the job, and so of its graph, its data and its unread reports."""
        self._heading, self._totals, self._timeline = self.heading(), {}, Timeline()
        self.job = None

    def _graph(
        self,
        stages: Sequence[Stage],
        plan: JobPlan,
        stats: JobStats,
        slow_stage: str | None,
        slow_edge: str | None,
    ) -> dict[str, Any]:
        """Rates are since the last sample or, for a job that has ended, over all its time."""
        whole = stats.state != "running"
        afresh = whole or plan.id != self._attempt  # a recovery or an update resets the counters
        before, self._totals, self._attempt = {} if afresh else self._totals, {}, plan.id
        seconds, self._elapsed = stats.elapsed - (0 if whole else self._elapsed), stats.elapsed

        def rate(key: Hashable, total: float) -> float:
            self._totals[key] = total
            return float(f"{max(total - before.get(key, 0), 0) / max(seconds, 1e-6):.4g}")

        first = 0  # of too many stages, those around the bottleneck are shown
        if slow_stage in stats.stages:
            first = _names(plan).index(slow_stage) - MOST_STAGES // 2
            first = max(min(first, len(stages) - MOST_STAGES), 0)
        shown = range(first, min(first + MOST_STAGES, len(stages)))
        # Edges of different stages may share a name.
        named = [n for n, edge in enumerate(stats.edges) if edge.name == slow_edge]
        blamed = max(
            named,
            key=lambda n: (stats.edges[n].target == slow_stage, stats.edges[n].full),
            default=None,
        )
        edges = [
            {
                "name": clip(edge.name),
                "source": edge.source - first,
                "target": edge.target - first,
                "feedback": edge.feedback,
                "route": edge.route if isinstance(edge.route, str) else "custom",
                "sent": counts.sent,
                "rate": rate((number, "sent"), counts.sent),
                "byte_rate": rate((number, "bytes"), counts.bytes),
                "backlog": counts.backlog,
                "bottleneck": number == blamed,
            }
            for number, (edge, counts) in enumerate(zip(plan.edges, stats.edges, strict=False))
            if edge.source in shown and edge.target in shown
        ][:MOST_EDGES]
        return {
            "stages": [
                _stage(stages[n], plan.stages[n], stats.stages[stages[n].name], rate)
                | {"bottleneck": stages[n].name == slow_stage}
                for n in shown
            ],
            "edges": edges,
            "more_stages": len(stages) - len(shown),
            "more_edges": len(plan.edges) - len(edges),
        }


def _names(plan: JobPlan) -> list[str]:
    return [stage.name for stage in plan.stages]


def _stage(
    stage: Stage, plan: StagePlan, stats: StageStats, rate: Callable[[Hashable, float], float]
) -> dict[str, Any]:
    name, steps, datasets = stage.name, stats.gang.count if stats.gang else 0, []
    for label, data in islice(plan.datasets.items(), MOST_DATASETS):
        spec, read = stage.datasets.get(label), stats.datasets.get(label)
        datasets.append(
            {
                "name": clip(label),
                # A dataset's arguments stay out, as they may hold a password.
                "kind": clip(spec.kind) if isinstance(spec, DatasetSpec) else clip(label),
                "output": data.listing.mode != "read",
                "records": read.records if read else 0,
                "rate": rate((name, "records", label), read.records if read else 0),
                "share": read.share if read else None,
                "backlog": read.backlog if read else 0,
            }
        )
    return {
        "name": clip(name),
        "instances": stage.instances,
        "gang": stage.gang,
        "rounds": (rounds := stats.rounds),
        "rate": rate((name, "rounds"), rounds),
        "supersteps": steps,
        "step_rate": rate((name, "steps"), steps),
        "working": min(rate((name, "work"), stats.work) / stage.instances, 1),
        "held": min(rate((name, "held"), stats.held) / stage.instances, 1),
        "failures": stats.failures,
        "watermark": None if stats.watermark is None else _moment(stats.watermark),
        "datasets": datasets,
    }


def _moment(seconds: float) -> str:
    if DATES[0] < seconds < DATES[1]:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return {inf: "the end", -inf: "none yet"}.get(seconds, f"{seconds:,.10g}")


def _text(value: object) -> str:
    return clip(value if isinstance(value, str) else reprlib.repr(value))


def _event(kind: str, detail: object) -> str:
    if kind == "checkpoint":
        return f"checkpoint {detail}"
    return f"{kind} from checkpoint {detail}" if isinstance(detail, int) else f"{kind}: {detail}"


def _errors(run: Run, stats: JobStats, nodes: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """The job's own error, and the first of each stage that went on after one."""
    found: list[tuple[str, str]] = []
    if isinstance(error := run.error, GranulesError):
        found.append((f"{type(error).__name__}: {error}", getattr(error, "traceback", "")))
    elif error is not None:
        found.append((error[0], error[4]))
    first = {stage: text for node in nodes for stage, _, _, text, _ in node["tallies"] if text}
    for number, (name, stage) in enumerate(stats.stages.items()):
        if (count := stage.failures) and (number in first or error is None):
            found.append((f"{count:,} failed in {name}, which went on", first.get(number, "")))
    return [
        {"title": clip(title, 4 * LONGEST_NAME), "text": clip(text, LONGEST_TEXT)}
        for title, text in found[:MOST_ITEMS]
    ]


def _grouped(stacks: Sequence[RoundStack]) -> list[dict[str, Any]]:
    """The oldest of each stage's rounds at one line. Those that wait for others come last."""
    counts = Counter((stack.stage, stack.line) for stack in stacks)
    oldest = {(stack.stage, stack.line): stack for stack in reversed(stacks)}
    return [
        {
            "where": clip(f"{stack.stage or '?'}[{'?' if stack.index is None else stack.index}]"),
            "age": stack.age,
            "others": counts[stack.stage, stack.line] - 1,
            "text": clip(str(stack), LONGEST_TEXT),
        }
        for stack in sorted(oldest.values(), key=lambda one: (bool(one.waits), -one.age))
    ]
