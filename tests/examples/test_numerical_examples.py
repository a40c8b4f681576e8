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


def serial_diffusion(u, steps):
    for _ in range(steps):
        u = u + 0.1 * (sum(np.roll(u, way, axis) for axis in range(3) for way in (-1, 1)) - 6 * u)
    return u


def newton_fit(x, y):
    weights, ridge = np.zeros(x.shape[1]), 1e-3 * len(y)
    for _ in range(20):
        p = 1 / (1 + np.exp(-x @ weights))
        hessian = x.T * (p * (1 - p)) @ x + ridge * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, (p - y) @ x + ridge * weights)
    return weights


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


def test_diffusion_in_a_cube_matches_a_serial_solution_on_any_grid():
    diffuse = runpy.run_path(str(EXAMPLES / "halo.py"))["diffuse"]
    cube = np.random.default_rng(0).random((7, 6, 5))
    with Runtime(nodes=2) as rt:
        for members in 1, 2, 3, 11, 12, 27:
            np.testing.assert_allclose(diffuse(rt, cube, 9, members), serial_diffusion(cube, 9))


def test_summa_matches_numpy_on_any_grid():
    summa = runpy.run_path(str(EXAMPLES / "summa.py"))["summa"]
    rng = np.random.default_rng(0)
    with Runtime(nodes=2) as rt:
        for members, m, k, n in (1, 5, 4, 3), (4, 290, 301, 280), (6, 11, 13, 7), (9, 2, 1, 2):
            a, b = rng.integers(-9, 9, (m, k)), rng.integers(-9, 9, (k, n))
            np.testing.assert_array_equal(summa(rt, a, b, members), a @ b)


def test_the_optimiser_finds_the_weights_that_newtons_method_does():
    example = runpy.run_path(str(EXAMPLES / "fit.py"))
    x, y = example["sample"](500, [1, -2, 0.5])
    with Runtime(nodes=2) as rt:
        for members in 1, 3:
            found = example["fit"](rt, x, y, members)
            np.testing.assert_allclose(found, newton_fit(x, y), atol=1e-3)


def test_all_run_as_scripts():
    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=EXAMPLES, text=True)

    assert run("heat.py", "9", "20") == f"mean temperature {serial_heat(9, 20).mean():.6f}\n"
    peak = direct_poisson(np.full((9, 9), 0.01)).max()
    assert run("cg.py", "9").startswith(f"peak {peak:.6f} after ")
    assert run("halo.py", "6", "1") == "peak 0.400000 of 1.000000\n"
    a, b = np.random.default_rng(0).random((2, 9, 9))
    assert run("summa.py", "9") == f"trace {(a @ b).trace():.6f}\n"
    weights = [float(word) for word in run("fit.py", "20000").split()[1:]]
    np.testing.assert_allclose(weights, [1, -2, 0.5], atol=0.1)
