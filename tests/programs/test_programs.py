"""Drawn programs account for every record, and give one result however they are deployed.

GRANULES_PROGRAMS is the number of seeds, or a range of them such as `17:18`.
"""

import os
import shutil
from contextlib import ExitStack
from itertools import count

import attrs
import pytest

from granules import Runtime

from . import changing, running, tasks
from .model import BY_KEY, WINDOWS, expect
from .programs import INPUTS, Change, Edge, Stage, draw, fewer_changes, smaller

QUICK = [14, 34, 49, 51, 90, 150, 291, 507, 539, 579]  # which have the rare habits too
ASKED = os.environ.get("GRANULES_PROGRAMS")
SEEDS = range(*map(int, ASKED.split(":"))) if ASKED else QUICK
AT_ONCE = 50
MOST_TRIES = 100


@pytest.fixture
def fault(tmp_path, caplog):
    """Runs a program, and gives what was wrong, if anything. Runtimes serve one after another."""
    runtimes, folders = {}, count()

    def find(program, deployment):
        if (key := (deployment.nodes, deployment.transport)) not in runtimes:
            runtimes[key] = stack.enter_context(Runtime(key[0], transport=key[1]))
        (folder := tmp_path / str(next(folders))).mkdir()
        caplog.clear()
        tasks.SALT = f"s{folder.name}-"
        expected = expect(program, tasks.SALT)
        expected.reports += changing.extra_reports(deployment.changes)
        running.lay_out(program, folder)
        try:
            run = changing.run if deployment.changes else running.run
            job = run(runtimes[key], program, folder, deployment)
            log = caplog.text + "".join(file.read_text() for file in folder.glob("*.log"))
            running.check(job, program, folder, deployment, expected, log)
        except Exception as error:
            return error
        shutil.rmtree(folder)
        return None

    with ExitStack() as stack:
        yield find


def shrink(program, deployment, error, fault):
    """The smallest program found that still goes wrong. A hang costs too long to try again."""

    def candidates():
        yield from ((program, plainer) for plainer in fewer_changes(deployment))
        for less in smaller(program):
            victim = deployment.victim and min(deployment.victim, len(less) - 1)
            yield less, attrs.evolve(deployment, victim=victim)

    untried = candidates()
    for _ in range(0 if isinstance(error, TimeoutError) else MOST_TRIES):
        if (candidate := next(untried, None)) is None:
            break
        if found := fault(*candidate):
            (program, deployment), error, untried = candidate, found, candidates()
    return program, deployment, error


@pytest.mark.timeout(900)
@pytest.mark.parametrize("first", range(0, len(SEEDS), AT_ONCE))
def test_a_program_gives_what_the_model_does_on_every_deployment(first, fault):
    for seed in SEEDS[first : first + AT_ONCE]:
        program, deployments = draw(seed)
        for deployment in deployments:
            if error := fault(program, deployment):
                program, deployment, error = shrink(program, deployment, error, fault)
                stages = "".join(f"\n  {stage}" for stage in program)
                raise AssertionError(f"seed {seed}: {error!r}\n{deployment}{stages}") from error


def test_every_habit_is_drawn():
    drawn = list(map(draw, range(200)))
    stages = [stage for program, _ in drawn for stage in program]
    assert {stage.input for stage in stages} == {None, *INPUTS}
    edges = [edge for stage in stages for edge in stage.edges]
    changes = [change for _, deployments in drawn for change in deployments[-1].changes]
    for kind, values in (Stage, stages), (Edge, edges), (Change, changes):
        for field in filter(lambda field: field.metadata, attrs.fields(kind)):
            seen = {getattr(value, field.name) for value in values}
            assert seen == {field.default, *field.metadata["choices"]}, field.name


def test_the_quick_programs_have_the_rare_habits():
    stages = [stage for seed in QUICK for stage in draw(seed)[0]]
    for name in "loads", "quota", "fatal", "gang", "skips", "raises":
        assert any(getattr(stage, name) for stage in stages), name
    assert any(stage.loop == "on a later tick" for stage in stages)
    assert {stage.keeps for stage in stages} == {None, "nothing", *BY_KEY, *WINDOWS}
    changes = [change for seed in QUICK for change in draw(seed)[1][-1].changes]
    assert len({(change.by, change.kill) for change in changes}) == 2 * 3
