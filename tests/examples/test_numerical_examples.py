import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from granules import Runtime, TaskError

EXAMPLES = Path(__file__).parents[2] / "examples"


def serial_heat(size, steps):
    u = np.zeros((size + 2, size + 2))
    u[0] = 1
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (np.diff(u, 2, axis=0)[:, 1:-1] + np.diff(u, 2, axis=1)[1:-1])
    return u[1:-1, 1:-1]


def direct_poisson(b):
    down, along = (2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1) for n in b.shape)
    matrix = np.kron(down, np.eye(len(along))) + np.kron(np.eye(len(down)), along)
    return np.linalg.solve(matrix, b.ravel()).reshape(b.shape)


def test_heat_matches_a_serial_solution_however_it_is_cut():
    heat = runpy.run_path(str(EXAMPLES / "heat.py"))["heat"]
    with Runtime(nodes=2) as rt:
        for size, steps, members in (17, 60, 1), (17, 60, 5), (3, 9, 8), (190, 130, 2):
            found = heat(rt, size, steps, members)
            np.testing.assert_allclose(found, serial_heat(size, steps), rtol=1e-10)


def test_conjugate_gradients_match_a_direct_solution_or_say_that_they_did_not_converge():
    solve = runpy.run_path(str(EXAMPLES / "cg.py"))["solve"]
    b = np.random.default_rng(0).normal(size=(13, 9))
    with Runtime(nodes=2) as rt:
        for members in 1, 4, 20:
            x, iterations = solve(rt, b, members=members)
            np.testing.assert_allclose(x, direct_poisson(b), atol=1e-8)
            assert 0 < iterations < b.size
        x, iterations = solve(rt, 0 * b)
        assert (x.any(), iterations) == (False, 0)
        with pytest.raises(TaskError, match="no convergence in 3"):
            solve(rt, b, most=3)


def test_both_run_as_scripts():
    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=EXAMPLES, text=True)

    assert run("heat.py", "9", "20") == f"mean temperature {serial_heat(9, 20).mean():.6f}\n"
    peak = direct_poisson(np.full((9, 9), 0.01)).max()
    assert run("cg.py", "9").startswith(f"peak {peak:.6f} after ")
