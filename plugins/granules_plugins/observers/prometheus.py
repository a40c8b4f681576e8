"""Jobs' counters as Prometheus metrics.

Running jobs are asked at each scrape, so nothing polls. What a job has done is added to totals by
the names of its stages, which outlive it; no label names a job or an instance.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Final, Self, TypeAlias

from granules import GranulesError
from granules.plugin import Event, Observer, hookimpl

try:
    import prometheus_client
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "the Prometheus observer needs prometheus-client: "
        'run `pip install ".[prometheus]"` in a clone of Granules'
    ) from error

if TYPE_CHECKING:
    from granules import Job, JobStats

OTHER: Final = "(other)"
LONGEST_LABEL: Final = 100

OF_STAGES: Final = {
    "rounds": ("rounds", "Rounds that have ended"),
    "round_failures": ("failures", "Exceptions that tasks raised"),
    "queued_seconds": ("queued", "Time that rounds waited for a thread"),
    "busy_seconds": ("busy", "Time in rounds"),
    "cpu_seconds": ("cpu", "Time computing in rounds"),
    "held_seconds": ("held", "Time held back by a full output"),
    "synced_seconds": ("synced", "Time in a gang's calls"),
    "messages_received": ("messages_in", "Messages taken from edges"),
    "messages_sent": ("messages_out", "Messages sent along edges"),
    "received_bytes": ("bytes_in", "Bytes taken from edges"),
    "sent_bytes": ("bytes_out", "Bytes sent along edges"),
    "reports": ("reports", "Values reported to the host"),
    "published": ("published", "Values published to streams"),
}
COUNTERS: Final = {
    **{name: (text, "stage") for name, (_, text) in OF_STAGES.items()},
    "records_read": ("Records read from datasets and streams", "stage"),
    "supersteps": ("Supersteps of gangs", "stage"),
    "jobs_ended": ("Jobs that have ended", "state"),
    "nodes_lost": ("Nodes that jobs have lost", None),
    "checkpoints": ("Checkpoints written", None),
}
GAUGES: Final = {
    "jobs_running": ("Jobs that have not ended", None),
    "instances": ("Instances that have not ended", "stage"),
    "backlog_messages": ("Values that wait on a stage's edges and streams", "stage"),
    "oldest_round_seconds": ("Age of the oldest running round", None),
    "checkpoint_age_seconds": ("The longest that a running job has had no checkpoint", None),
    "node_memory_bytes": ("Resident memory of the nodes that have running jobs", "node"),
}
EVENTS: Final = {"node lost": "nodes_lost", "checkpoint": "checkpoints"}

Values: TypeAlias = "Counter[tuple[str, str | None]]"
"""By metric and label."""


class PrometheusObserver(Observer):
    """Pass it as `submit(observer=)`, or for every job in `Runtime(plugins=[...])`.

    Stages beyond the first `most_stages` names that it meets are counted together.
    """

    def __init__(
        self,
        registry: prometheus_client.CollectorRegistry = prometheus_client.REGISTRY,
        most_stages: int = 100,
    ) -> None:
        self._registry, self._most_stages = registry, most_stages
        self._lock = threading.Lock()
        self._running: dict[str, tuple[Job, Values]] = {}  # with what each has added to the totals
        self._totals: Values = Counter({(name, None): 0 for name in EVENTS.values()})
        self._names: set[str] = set()
        self._servers: list[tuple[Any, threading.Thread]] = []
        self._closed = False
        registry.register(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def serve(self, port: int, address: str = "127.0.0.1") -> int:
        """Serves the registry over HTTP until `close`. Returns the port, which 0 leaves open."""
        try:
            server, thread = prometheus_client.start_http_server(port, address, self._registry)
        except (OSError, OverflowError) as error:
            raise GranulesError(f"metrics cannot be served at {address}:{port}: {error}") from error
        self._servers.append((server, thread))
        return server.server_port

    def close(self) -> None:
        """Stops its servers, and takes its metrics out of the registry."""
        while self._servers:
            server, thread = self._servers.pop()
            server.shutdown()
            server.server_close()
            thread.join()
        if not self._closed:
            self._closed = True
            self._registry.unregister(self)

    @hookimpl
    def granules_observers(self) -> list[Observer]:
        return [self]

    def on_event(self, event: Event) -> None:
        stats = event.detail.stats() if event.kind == "ended" else None
        with self._lock:
            if event.kind == "started":
                self._running.setdefault(event.job, (event.detail, Counter()))
            elif event.kind in EVENTS:
                self._totals[EVENTS[event.kind], None] += 1
            elif stats is not None and event.job in self._running:
                self._add(stats)
                self._totals["jobs_ended", stats.state] += 1
                del self._running[event.job]

    def describe(self) -> Iterator[Metric]:
        return _families(Counter())

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            jobs = [job for job, _ in self._running.values()]
        live = [job.stats() for job in jobs]
        now: Values = Counter()
        with self._lock:
            now["jobs_running", None] = len(self._running)
            for stats in live:
                if stats.id in self._running:  # or it has ended meanwhile, and been added whole
                    self._add(stats)
                    self._gauge(stats, now)
            now.update(self._totals)
        ages = {
            ("oldest_round_seconds", None): max((s.oldest_round for s in live), default=0),
            ("checkpoint_age_seconds", None): max((s.checkpoint_age or 0 for s in live), default=0),
        }
        return _families(dict([*now.items(), *ages.items()]))

    def _add(self, stats: JobStats) -> None:
        """A lost node takes its counters with it, but a total must never fall."""
        counts: Values = Counter()
        for name, stage in stats.stages.items():
            label = self._label(name)
            for metric, (field, _) in OF_STAGES.items():
                counts[metric, label] += getattr(stage, field)
            counts["records_read", label] += sum(d.records for d in stage.datasets.values())
            if stage.gang:
                counts["supersteps", label] += stage.gang.count
        added = self._running[stats.id][1]
        for key, count in counts.items():
            self._totals[key] += max(count - added[key], 0)
            added[key] = max(count, added[key])

    def _gauge(self, stats: JobStats, now: Values) -> None:
        for name, stage in stats.stages.items():
            label = self._label(name)
            now["instances", label] += sum(i.state != "terminate" for i in stage.instances)
            now["backlog_messages", label] += sum(d.backlog for d in stage.datasets.values())
        for edge in stats.edges:
            now["backlog_messages", self._label(edge.target)] += edge.backlog
        for node in stats.nodes:
            now["node_memory_bytes", str(node.node)] = node.memory

    def _label(self, name: str) -> str:
        name = name[:LONGEST_LABEL].encode(errors="backslashreplace").decode()
        if len(self._names) < self._most_stages:
            self._names.add(name)
        return name if name in self._names else OTHER


def _families(values: Mapping[tuple[str, str | None], float]) -> Iterator[Metric]:
    families = {
        name: kind(f"granules_{name}", text, labels=[label] if label else [])
        for kind, table in [(CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)]
        for name, (text, label) in table.items()
    }
    for (name, value), number in values.items():
        families[name].add_metric([] if value is None else [value], number)
    return iter(families.values())
