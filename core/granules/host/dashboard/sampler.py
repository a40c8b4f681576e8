"""The one thread that asks the nodes, for all who watch, within a budget of processor time."""

import json
import logging
import threading
from collections import deque
from math import inf
from time import monotonic, thread_time, time
from typing import Any, Final

from granules.host.cluster.interrupts import Monitor
from granules.host.dashboard.budget import Budget
from granules.host.dashboard.jobs import Followed, clip
from granules.host.job import Job
from granules.host.jobs.looking import inquire
from granules.host.startup import Engine
from granules.model.version import VERSION
from granules.wire.protocol import orders

INTERVAL: Final = 1.0  # the least seconds between samples
SMALL: Final = 0.002  # processor time; what a job's counters take beyond it slows only them
CREDIT: Final = 10.0
"""Seconds of budget that may be spent ahead, to show at once a job that was just chosen."""

ENDED_CREDIT: Final = 120.0  # the same, for a job that has ended
PATIENCE: Final = 5.0  # seconds that a request waits for such a sample
MOST_ENDED: Final = 20  # jobs that are remembered, and as many again that failed
MOST_RUNNING: Final = 50  # in the list
MOST_NODES: Final = 64
HISTORY: Final = 60  # samples of a node's processor time


class Sampler:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._cluster = engine, engine.cluster
        self._news = Monitor()  # guards the fields; no node is asked while it is held
        self._jobs: dict[str, Followed] = {}  # in the order of their submission
        self._sweep_at = 4 * MOST_ENDED
        self._wanted: set[str] = set()  # jobs that were asked for since the last sample
        self._answers: dict[str, bytes] = {}  # by job, made since the last sample
        self._nodes: dict[int, _Node] = {}
        self._closed = self._urgent = self._failed = False
        self._last, self._samples, self._endings = -inf, Budget(), Budget()
        self._every, self._sampled = INTERVAL, 0.0
        self._thread = threading.Thread(target=self._run, name="granules-dashboard", daemon=True)

    def start(self) -> None:
        """It is called with the cluster's lock held."""
        for job in self._engine.runs.jobs.values():
            self._follow(job)
        self._engine.on_submitted.append(self._follow)
        self._thread.start()

    def close(self) -> None:
        with self._news:
            self._closed = True
            self._news.notify_all()
        self._thread.join()
        self._jobs.clear()

    def has_ended(self) -> bool:
        return self._cluster.closed

    def has_nodes(self) -> bool:
        return any(peer.address for peer in list(self._cluster.peers.values()))

    def status(self, id: str, fresh: bool = False) -> bytes | None:
        """As JSON, with one job in full: that one, or else the oldest that runs. None if closed."""
        with self._news:
            job = self._jobs.get(id) or self._default()
            id, now = job.id if job else "", monotonic()
            self._wanted.add(id)
            stale = now if fresh else now - 2 * self._every - INTERVAL
            if self._last < stale or (job and job.is_older_than(stale)):
                self._urgent = True
                self._news.notify_all()
                if self._samples.debt() < CREDIT:
                    self._news.wait_for(
                        lambda: self._closed or (self._last > now and id not in self._wanted),
                        PATIENCE,
                    )
            elif len(self._wanted) == 1:
                self._news.notify_all()
            if self._closed or self.has_ended():
                return None
            if id not in self._answers:
                self._answers[id] = json.dumps(self._status(job), separators=(",", ":")).encode()
            return self._answers[id]

    def _default(self) -> Followed | None:
        running = (job for job in self._jobs.values() if job.is_running())
        return next(running, None) or next(reversed(self._jobs.values()), None)

    def _status(self, job: Followed | None) -> dict[str, Any]:
        running = [one for one in self._jobs.values() if one.is_running()]
        ended = [one for one in reversed(self._jobs.values()) if not one.is_running()]
        up = {peer.number for peer in list(self._cluster.peers.values())}
        nodes = [node.describe(number in up) for number, node in sorted(self._nodes.items())]
        return {
            "version": VERSION,
            "sampled": self._sampled,
            "every": self._every,
            "nodes": nodes,
            "more_nodes": max(len(self._engine.places) - MOST_NODES, 0),
            "jobs": [one.heading() for one in running[:MOST_RUNNING] + ended[: 2 * MOST_ENDED]],
            "more_jobs": max(len(running) - MOST_RUNNING, 0),
            "job": job and job.describe(),
        }

    def _follow(self, job: Job) -> None:
        with self._news:
            if not any(one.job for one in reversed(self._jobs.values())):
                self._news.notify_all()
            self._jobs[job.id] = Followed(job)
            self._answers.clear()
            if len(self._jobs) > self._sweep_at:
                self._sweep()

    def _sweep(self) -> None:
        """Forgets the jobs that ended longest ago. Those that did well push out no failed one."""
        ended = sorted(
            (job for job in self._jobs.values() if not job.is_running()), key=Followed.end
        )
        for failed in False, True:
            for job in [job for job in ended if job.has_failed() == failed][:-MOST_ENDED]:
                del self._jobs[job.id]
        self._sweep_at = 2 * len(self._jobs) + MOST_ENDED

    def _run(self) -> None:
        while (work := self._await_turn()) is not None:
            watched, jobs = work
            began = thread_time()
            if watched:
                self._sample_nodes()
            cost = thread_time() - began + sum(self._sample(job, len(watched)) for job in jobs)
            with self._news:
                self._wanted -= watched
                self._answers.clear()
                if watched:
                    self._every = max(self._samples.spend(cost), INTERVAL)
                    self._last, self._sampled = monotonic(), time()
                self._news.notify_all()

    def _sample(self, job: Followed, watched: int) -> float:
        """Returns the processor time that no other budget pays for."""
        try:
            if not job.is_running():
                self._endings.spend(job.count())
                return 0.0
            if job.budget.debt():
                return job.record()
            cost = job.count()
            job.budget.spend(max(cost - SMALL, 0) * watched)
            return min(cost, SMALL) + job.record()
        except Exception:  # the other jobs must still be shown
            if not self._failed and not self.has_ended():
                logging.getLogger("granules").exception("the dashboard cannot show a job")
            self._failed = True
            if not job.is_running():
                job.release()
            return 0.0

    def _await_turn(self) -> tuple[set[str], list[Followed]] | None:
        """The jobs that were asked for, and those to sample. None once it is closed.

        A job that has ended is sampled once, watched or not, so that its data can be let go.
        """
        with self._news:
            earliest = monotonic() + 0.9 * INTERVAL  # a little sooner than a tab asks again
            while not self._closed:
                debt = self._samples.debt()
                pause = debt - CREDIT if self._urgent else max(debt, earliest - monotonic())
                if pause > 0:
                    self._news.wait(pause)
                    continue
                self._sweep()
                held = [job for job in self._jobs.values() if job.job]
                self._urgent, due = False, list(filter(self._is_due, held))
                if self._wanted or due:
                    return set(self._wanted), due
                self._news.wait(INTERVAL if held else None)
        return None

    def _is_due(self, job: Followed) -> bool:
        wanted = job.id in self._wanted
        return wanted if job.is_running() else self._endings.debt() <= ENDED_CREDIT * wanted

    def _sample_nodes(self) -> None:
        peers = [p for p in list(self._cluster.peers.values()) if p.address]
        peers = [peer for peer in peers if peer.number < MOST_NODES]
        answers, _ = inquire(self._cluster, [peer.rank for peer in peers], orders.Measure())
        with self._news:
            for peer in (peer for peer in peers if peer.rank in answers):
                node = self._nodes.setdefault(peer.number, _Node(peer.number))
                node.update(peer.settings.machine, *answers[peer.rank])


class _Node:
    def __init__(self, number: int) -> None:
        self.number, self.machine, self.pid, self.memory = number, "", 0, 0
        self.cpu = self.read_at = 0.0
        self.history: deque[float] = deque(maxlen=HISTORY)  # in cores

    def update(self, machine: str, pid: int, now: float, cpu: float, memory: int) -> None:
        if pid == self.pid and now > self.read_at:
            self.history.append(round((cpu - self.cpu) / (now - self.read_at), 3))
        self.machine, self.pid, self.memory, self.cpu, self.read_at = machine, pid, memory, cpu, now

    def describe(self, up: bool) -> dict[str, Any]:
        return {
            "node": self.number,
            "machine": clip(self.machine),
            "pid": self.pid,
            "lost": not up,
            "cpu": self.history[-1] if self.history else None,
            "memory": self.memory,
            "history": list(self.history),
        }
