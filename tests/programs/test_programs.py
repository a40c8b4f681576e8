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

from .programs import INPUTS, Edge, Stage, draw, smaller
from .running import check

QUICK = [*range(9, 24), 49]  # which have the rare habits too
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
        try:
            check(runtimes[key], program, folder, deployment, lambda: caplog.text)
        except Exception as error:
            return error
        shutil.rmtree(folder)
        return None

    with ExitStack() as stack:
        yield find


def shrink(program, deployment, error, fault):
    """The smallest program found that still goes wrong. A hang costs too long to try again."""
    untried = smaller(program)
    for _ in range(0 if isinstance(error, TimeoutError) else MOST_TRIES):
        if (candidate := next(untried, None)) is None:
            break
        victim = deployment.victim and min(deployment.victim, len(candidate) - 1)
        if found := fault(candidate, moved := attrs.evolve(deployment, victim=victim)):
            program, deployment, error, untried = candidate, moved, found, smaller(candidate)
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
    stages = [stage for seed in range(400) for stage in draw(seed)[0]]
    assert {stage.input for stage in stages} == {None, *INPUTS}
    for kind, values in (Stage, stages), (Edge, [edge for one in stages for edge in one.edges]):
        for field in filter(lambda field: field.metadata, attrs.fields(kind)):
            seen = {getattr(value, field.name) for value in values}
            assert seen == {field.default, *field.metadata["choices"]}, field.name


def test_the_quick_programs_have_the_rare_habits():
    stages = [stage for seed in QUICK for stage in draw(seed)[0]]
    for name in "loads", "quota", "fatal", "gang", "skips", "raises":
        assert any(getattr(stage, name) for stage in stages), name
    assert any(stage.loop == "on a later tick" for stage in stages)
