import io
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from granules import Calibration, DatasetError, Runtime
from granules_apps.matmul import matmul, plans, predict, tasks
from granules_apps.matmul.matrices import Problem
from granules_plugins.datasets.packing import pack, packing

GRANULES = [sys.executable, "-m", "granules_apps"]
SHAPES = [
    ((37, 11), (11, 23)),
    ((1, 5), (5, 300)),
    ((300, 1), (1, 2)),
    ((1, 9), (9, 1)),
    ((7,), (7, 4)),
    ((4, 7), (7,)),
    ((7,), (7,)),
    ((0, 3), (3, 4)),
    ((3, 0), (0, 4)),
    ((2 * tasks.STRIP + 9, 2), (2, 3)),
]
TYPES = [
    ("f4", "f4"),
    ("f4", "c16"),
    ("c8", "i2"),
    ("i1", "i1"),
    ("u8", "i8"),
    ("?", "?"),
    ("f2", "f2"),
    (">f8", ">i4"),
    ("g", "f4"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sample(shape, dtype="f8"):
    """Small whole numbers, whose sums are exact in any order."""
    real, imaginary = np.random.default_rng(shape).integers(-9, 10, (2, *shape))
    kind = np.dtype(dtype).kind
    return {"c": real + 1j * imaginary, "b": real > 7, "u": abs(real)}.get(kind, real).astype(dtype)


def check(rt, a, b, **options):
    expected = np.asarray(a @ b)
    np.testing.assert_array_equal(matmul(a, b, rt, **options), expected, strict=True)
    np.save("a.npy", a)
    np.save("b.npy", np.asfortranarray(b))
    matmul("a.npy", Path("b.npy"), rt, out="c.npy", **options)
    np.testing.assert_array_equal(np.load("c.npy"), expected, strict=True)
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "c.npy"]


def check_all(rt, **options):
    for left, right in SHAPES:
        check(rt, sample(left), sample(right), **options)
    for left, right in TYPES:
        check(rt, sample((9, 200), left), sample((200, 6), right), **options)


def run(*arguments):
    return subprocess.run([*GRANULES, "matmul", *arguments], capture_output=True)


def test_both_modes_give_what_numpy_gives_for_any_shape_and_type(monkeypatch):
    monkeypatch.setattr(plans, "PORTION_BYTES", 1)  # so that a map's rows come in several portions
    with Runtime(nodes=2) as rt:
        check_all(rt)
        check_all(rt, mode="stream")
        for mode in "bsp", "stream":
            seen = []
            matmul(sample((200, 3)), sample((3, 5)), rt, mode=mode, progress=seen.append)
            assert seen == sorted(seen) and seen[0] < seen[-1] == 100


def test_a_thousand_maps_each_wake_on_streams_of_their_own():
    a, b = sample((50, 4)), sample((4, 80))
    with Runtime(nodes=2) as rt:
        job = plans.StreamPlan(Problem(a, b), 1000, 2).submit(rt, None, lambda share: None)
        product = np.full((50, 80), np.nan)
        for tile in job:
            product[tile.row : tile.row + 2, tile.column : tile.column + 2] = tile.values
        (maps,) = job.stats().stages.values()
    assert np.array_equal(product, a @ b)
    assert len(maps.instances) == maps.datasets["rows"].records == 1000
    assert maps.datasets["columns"].records == 1000


def test_the_grid_never_has_more_maps_than_asked_for_or_an_empty_tile():
    assert np.prod(plans._grid(16_000, 16_000, 16_000)) == 16_000
    for m, n, maps in np.random.default_rng(0).choice([1, 2, 7, 100, 16_000], (100, 3)):
        high, wide = plans._grid(m, n, maps)
        assert 1 <= high <= m and 1 <= wide <= n and high * wide <= maps


@pytest.mark.posix("`granules node`")
def test_two_machines_multiply_without_the_files_and_calibrate_every_level():
    secret = os.urandom(32).hex()
    with ExitStack() as stack:
        servers = [
            subprocess.Popen(
                [*GRANULES, "node", "--listen", "127.0.0.1:0", "--nodes", nodes],
                env=os.environ | {"GRANULES_SECRET": secret},
                stdout=subprocess.PIPE,
                text=True,
            )
            for nodes in "21"
        ]
        for server in servers:
            stack.enter_context(server)
            stack.callback(server.terminate)
        addresses = [server.stdout.readline().split()[2].rstrip(",") for server in servers]
        rt = stack.enter_context(Runtime(nodes=addresses, secret=secret))
        check_all(rt)
        a, b = sample((150, 400)), sample((400, 100))
        check(rt, a, b)
        check(rt, a, b, mode="stream")
        calibration = rt.calibrate(passes=1)
        assert list(calibration.levels) == ["threads", "shared memory", "network"]
        assert Calibration.from_json(calibration.to_json()) == calibration
        assert predict(a, b, rt, calibration=calibration).communication > 0
        few, many = (
            predict(a, b, rt, mode="stream", maps=maps, calibration=calibration)
            for maps in (4, 4000)
        )
        assert few.startup < many.startup


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.ones((4, 2)), r"cannot multiply a.npy \(2, 3\) by b.npy \(4, 2\)"),
        (np.ones((3, 3, 3)), r"b.npy: has shape \(3, 3, 3\)"),
        (np.array(["x"] * 3), "b.npy: holds <U1"),
        (np.array([None] * 3), "b.npy: not a whole .npy file"),
        (b"1,2\n3,4\n", "b.npy: not a .npy file"),
        (b"PK\x03\x04", "b.npy: a zip"),
        (b"\x93NUMPY\x01", "b.npy: not a whole .npy file"),
        (None, "b.npy: no such file"),
    ],
)
def test_bad_input_is_named(content, message):
    np.save("a.npy", np.ones((2, 3)))
    if isinstance(content, bytes):
        Path("b.npy").write_bytes(content)
    elif content is not None:
        np.save("b.npy", content)
    with pytest.raises(DatasetError, match=message):
        matmul("a.npy", "b.npy", out="c.npy")
    assert not Path("c.npy").exists()


def test_an_interrupted_product_leaves_the_old_file_and_a_finished_one_may_replace_a_factor():
    def interrupt(percent):
        raise KeyboardInterrupt

    np.save("a.npy", a := sample((200, 200)))
    with Runtime(nodes=2, transport="inproc") as rt:
        for mode in "bsp", "stream":
            with pytest.raises(KeyboardInterrupt):
                matmul("a.npy", "a.npy", rt, out="a.npy", mode=mode, progress=interrupt)
        assert np.array_equal(np.load("a.npy"), a)
        with pytest.raises(DatasetError, match=r"no/c\.npy: cannot be written"):
            matmul(a, a, rt, out="no/c.npy")
        assert np.array_equal(matmul("a.npy", "a.npy", rt, out="a.npy"), a @ a)
    assert os.listdir() == ["a.npy"]


@pytest.mark.posix("/dev/stdout")
def test_the_command_multiplies_and_predicts_and_refuses_in_one_line():
    np.save("a.npy", a := sample((5, 3)))
    np.save("b.npy", b := sample((3, 4), "c8"))
    done = run("a.npy", "b.npy", "-o", "/dev/stdout", "--mode", "stream", "--maps", "6")
    assert np.array_equal(np.load(io.BytesIO(done.stdout)), a @ b)
    done = run("b.npy", "a.npy", "-o", "c.npy", "--transport", "inproc")
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"4 columns need as many rows, not 5" in done.stderr
    assert sorted(os.listdir()) == ["a.npy", "b.npy"]
    done = run("a.npy", "b.npy", "-o", "c.npy", "--predict", "--nodes", "1")
    assert re.fullmatch(rb"predicted [\d.]+ s: compute .*\nmeasured [\d.]+ s\n", done.stdout)
    assert np.array_equal(np.load("c.npy"), a @ b)


def test_factors_and_the_product_may_be_packed(tmp_path):
    a, saved = np.arange(6).reshape(2, 3), io.BytesIO()
    np.save(saved, a)
    (path := tmp_path / "a.npy.xz").write_bytes(pack(str(path), saved.getvalue()))
    with Runtime(nodes=2) as rt:
        assert np.array_equal(matmul(path, a.T, rt, out=tmp_path / "c.npy.zst"), a @ a.T)
    with packing("c.npy.zst").open(tmp_path / "c.npy.zst") as file:
        assert np.array_equal(np.load(file), a @ a.T)
