"""`--watch`: a live view of the running jobs, and at the end their tables and explanations."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from granules.plugin import Event, Observer
from granules_apps.commands import terminal

if TYPE_CHECKING:
    from rich.live import Live

    from granules import Job, JobStats

REFRESH = 0.25
LOG_EVERY = 10.0  # seconds between lines, off a terminal
MOST_TABLES = 5


class Watcher(Observer):
    """The view is up only while a job runs, so it is gone before the command prints its result."""

    def __init__(self) -> None:
        self.on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.lock = threading.Lock()
        self.closed = threading.Event()
        self.running: dict[str, Job] = {}
        self.longest: list[JobStats] = []
        self.count = 0
        self.live: Live | None = None

    def __enter__(self) -> Self:
        terminal.watched.set()
        threading.Thread(target=self._refresh, name="granules-watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.closed.set()
            self._hide()
            left = list(self.running.values())
        terminal.watched.clear()
        for job in left:
            self._keep(job, job.stats())
        for stats in sorted(self.longest, key=lambda stats: stats.submitted):
            print(f"\n{stats}\n\n{stats.explain()}", file=sys.stderr)
        if self.count > MOST_TABLES:
            terminal.note(f"These are the {MOST_TABLES} longest of {self.count:,} jobs.")

    def on_event(self, event: Event) -> None:
        if event.kind == "started":
            with self.lock:
                self.running[event.job] = event.detail
        elif event.kind == "ended":
            with self.lock:
                if all(job.done() for job in self.running.values()):
                    self._hide()
            self._keep(event.detail, event.detail.stats())

    def _keep(self, job: Job, stats: JobStats) -> None:
        with self.lock:
            if self.running.pop(job.id, None):
                self.count += 1
                ranked = sorted([*self.longest, stats], key=lambda stats: -stats.elapsed)
                self.longest = ranked[:MOST_TABLES]

    def _refresh(self) -> None:
        pause = least = REFRESH if self.on_terminal else LOG_EVERY
        while not self.closed.wait(pause):
            with self.lock:
                jobs = list(self.running.values())[:MOST_TABLES]
            start = time.monotonic()
            texts = [self._describe(job.stats()) for job in jobs]
            with self.lock:
                if not self.closed.is_set() and not all(job.done() for job in jobs):
                    self._show(texts)
            # Asking thousands of instances takes time from them, so then it is done less often.
            pause = min(max(least, 10 * (time.monotonic() - start)), LOG_EVERY)

    def _describe(self, stats: JobStats) -> tuple[str, str]:
        if self.on_terminal:
            return stats.explain(), str(stats)
        stages = stats.stages.values()
        shares = [d.share for s in stages for d in s.datasets.values() if d.share is not None]
        read = f", {min(shares):.0%} read" if shares else ""
        rounds = sum(stage.rounds for stage in stages)
        return stats.explain(), f"job {stats.id}: {stats.elapsed:.0f} s, {rounds:,} rounds{read}"

    def _show(self, texts: list[tuple[str, str]]) -> None:
        if not self.on_terminal:
            for sentence, line in texts:
                terminal.note(f"{line}. {sentence}")
            return

        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        parts = []
        for sentence, table in texts:  # the sentence is first, as a low window cuts off the end
            parts.append(Text(sentence, "bold", no_wrap=False, overflow="fold"))
            parts.append(Text(table, no_wrap=True, overflow="ellipsis"))
        if self.live is None:
            self.live = Live(
                console=Console(stderr=True, soft_wrap=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=_one_terminal(),  # then results scroll by above the view
            )
            self.live.start()
            self.live.console.show_cursor()  # a command that is killed could not bring it back
        self.live.update(Group(*parts), refresh=True)

    def _hide(self) -> None:
        if self.live is not None:
            self.live.update("")  # or stopping draws it whole, and scrolls its top out of reach
            self.live.stop()
            self.live = None


def _one_terminal() -> bool:
    with suppress(OSError, ValueError):
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    return False
