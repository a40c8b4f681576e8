"""Running commands through reapers: one for a task, or several for this process."""

from __future__ import annotations

import marshal
import os
import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import NamedTuple

from granules import GranulesError
from granules_apps.execute.template import fill

REAPER = os.path.join(os.path.dirname(__file__), "reaper.py")


class Outcome(NamedTuple):
    """The last attempt at a file. `failure` says what went wrong, and is None after a success."""

    file: str
    failure: str | None
    attempts: int
    stdout: bytes
    stderr: bytes


class Command(NamedTuple):
    words: list[str]
    folder: str
    timeout: float | None
    retries: int

    def is_final(self, outcome: Outcome) -> bool:
        return not outcome.failure or outcome.attempts > self.retries


class Runner:
    """Runs a command on one file at a time. It can be polled for the outcome."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.running: tuple[str, int] | None = None
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", REAPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._reaper.stdin is not None and self._reaper.stdout is not None
        self._requests, self._answers = self._reaper.stdin, self._reaper.stdout

    def fileno(self) -> int:
        return self._answers.fileno()

    def start(self, file: str, attempt: int) -> None:
        words, folder, timeout, _ = self.command
        self.running = file, attempt
        with suppress(BrokenPipeError):  # which `outcome` reports
            marshal.dump((fill(words, file), folder, timeout), self._requests)
            self._requests.flush()

    def outcome(self) -> Outcome:
        assert self.running is not None
        (file, attempt), self.running = self.running, None
        try:
            failure, stdout, stderr = marshal.load(self._answers)
        except EOFError:
            raise GranulesError(f"{file}: the process that ran its command died") from None
        return Outcome(file, failure or None, attempt, stdout, stderr)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._reaper:  # closes its pipes, and waits for it
            pass


def run_here(
    command: Command, files: list[str], jobs: int, finished: Callable[[Outcome], object]
) -> dict[str, str]:
    """Runs `jobs` commands at once, with no nodes. Returns the failures, in the files' order."""
    waiting, poller = iter(files), select.poll()
    busy: dict[int, Runner] = {}
    failures = {}
    with ExitStack() as runners:
        for first in islice(waiting, jobs):
            runner = runners.enter_context(closing(Runner(command)))
            runner.start(first, 1)
            poller.register(runner, select.POLLIN)
            busy[runner.fileno()] = runner
        while busy:
            for ready, _ in poller.poll():
                outcome = busy[ready].outcome()
                if not command.is_final(outcome):
                    busy[ready].start(outcome.file, outcome.attempts + 1)
                    continue
                if (file := next(waiting, None)) is None:
                    poller.unregister(busy.pop(ready))
                else:
                    busy[ready].start(file, 1)
                if outcome.failure:
                    failures[outcome.file] = outcome.failure
                finished(outcome)
    return {file: failures[file] for file in files if file in failures}
