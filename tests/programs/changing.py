"""Upgrading and rescaling a program as it runs, with kills meanwhile.

A gate stage reads a stream that is closed after the last change, so every change finds a job that
has not finished. No report is taken before the end, so the last job has them all.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import pytest

from granules import Checkpoint, CheckpointError, Graph, NodeLost, Runtime, Schedule, dataset

from . import tasks
from .programs import rescaled
from .running import PATIENCE, build, feed


def extra_reports(changes):
    """Those of the stages that are no part of the program."""
    added = [(f"added{n}", "ran") for n, one in enumerate(changes) if one.edit == "adds a stage"]
    made = [change for change in changes if change.edit != "is refused"]
    gate = [("gate", f"version {len(made)} took {len(changes)}")] * bool(changes)
    return Counter(added + gate)


def run(rt, program, folder, deployment):
    """Gives the last job once it has ended. Each host that is to be killed is another process."""
    changes, first = deployment.changes, 0
    for number, change in enumerate(changes):
        if change.kill == "the host":
            _run_elsewhere(program, folder, deployment, first, tasks.SALT)
            first = number + 1
    history = History(rt, program, folder, changes)
    try:
        history.play(first)
        (folder / "changed").touch()
        feed(rt, program, folder, len(changes), len(changes) + 1)
        history.gate.close()
        history.job.result(PATIENCE)
    finally:
        if history.job is not None:
            history.job.cancel()
    return history.job


def _run_elsewhere(program, folder, *rest):
    root = Path(__file__).parents[__name__.count(".")]
    script = f"import sys; sys.path.append({str(root)!r}); import {__name__} as m; m.main()"
    with open(folder / "host.log", "ab") as log:
        given = cloudpickle.dumps((program, folder, *rest))
        command = [sys.executable, "-P", "-c", script]  # the checkout must not hide a build
        done = subprocess.run(command, input=given, stderr=log, timeout=PATIENCE)
    assert done.returncode == -signal.SIGKILL, (folder / "host.log").read_text()


def main():
    program, folder, deployment, first, tasks.SALT = pickle.load(sys.stdin.buffer)
    with Runtime(deployment.nodes, transport=deployment.transport) as rt:
        History(rt, program, folder, deployment.changes).play(first)


class History:
    def __init__(self, rt, program, folder, changes):
        self.rt, self.program, self.folder, self.changes = rt, program, folder, changes
        self.job, self.gate = None, rt.stream(str(folder / "gate"))

    def play(self, first):
        """Submits the graph as it is before that change, and makes the changes from there on."""
        self.submit(first)
        for number, change in list(enumerate(self.changes))[first:]:
            feed(self.rt, self.program, self.folder, number, len(self.changes) + 1)
            self.gate.publish(number, timeout=PATIENCE)
            time.sleep(change.after)
            if change.edit == "is refused":  # now the gate surely has state that cannot be divided
                despite_losses(lambda: self.job.call("gate", "touch").result(PATIENCE))
            with self.killing(change):
                if change.by == "suspending":
                    self.job.suspend(PATIENCE)
                make = self.submit if change.by == "suspending" else self.update
                if change.edit != "is refused":
                    make(number + 1)
                    continue
                with pytest.raises(CheckpointError, match="gate"):
                    make(number + 1, gates=2)
                if change.by == "suspending":
                    self.submit(number + 1)

    def submit(self, made, gates=1):
        saving = Checkpoint(self.folder / "saved", 0.01, 10, upgrade=True, drop=self.dropped(made))
        graph = self.graph(made, gates)
        try:
            self.job = despite_losses(lambda: self.rt.submit(graph, checkpoint=saving))
        except CheckpointError as error:
            if "and try again" not in str(error):  # as a failed round has put stream values back
                raise
            self.submit(made - 1)
            time.sleep(0.01)
            self.job.suspend(PATIENCE)
            self.submit(made, gates)

    def update(self, made, gates=1):
        graph = self.graph(made, gates)
        despite_losses(lambda: self.job.update(graph, drop=self.dropped(made)))

    def dropped(self, made):
        """If the host was killed, the change may or may not have been stored."""
        last = self.changes[made - 1] if made else None
        return [f"spare{made - 1}"] if last and last.edit == "drops a stage" else []

    def graph(self, made, gates):
        """As it is once so many changes have been made."""
        graph, program, version, backwards = Graph(), self.program, 0, False
        for number, change in enumerate(self.changes):
            if number >= made:
                if change.edit == "drops a stage":
                    graph.add(tasks.Spare(), name=f"spare{number}", schedule=Schedule(every=0.01))
            elif change.edit != "is refused":
                version, backwards = version + 1, backwards != (change.edit == "reorders")
                program = program if change.size is None else rescaled(program, change.size)
                if change.edit == "adds a stage":
                    graph.add(tasks.Added(name := f"added{number}"), name=name)
        gate = (tasks.RenamedGate if version % 2 else tasks.Gate)(version)
        graph.add(gate, gates, name="gate", datasets={"in": dataset("stream", self.gate.topic)})
        changing = str(self.folder / "changed")
        return build(program, self.folder, graph, backwards, changing=changing, version=version)

    @contextmanager
    def killing(self, change):
        if change.kill is None:
            yield
            return
        victim = os.getpid() if change.kill == "the host" else despite_losses(self.a_node)
        timer = threading.Timer(change.kill_after, os.kill, [victim, signal.SIGKILL])
        timer.start()
        try:
            yield
        except BaseException:
            timer.cancel()  # a host must live to say what went wrong
            raise
        finally:
            timer.join()

    def a_node(self):
        job = self.rt.submit(lambda ctx: ctx.report(os.getpid()), placement=self.rt.nodes - 1)
        return job.result(PATIENCE)[0]


def despite_losses(action):
    deadline = time.monotonic() + PATIENCE / 4
    while True:
        try:
            return action()
        except NodeLost:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
