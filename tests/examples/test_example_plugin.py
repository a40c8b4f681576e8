import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[2] / "examples/plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    options = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder
    subprocess.run([sys.executable, "-m", "pip", "install", *options, PACKAGE], check=True)
    return folder


@pytest.fixture
def python(site, tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-B", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(site)},
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_a_job_runs_on_the_installed_transport_and_dataset(python, tmp_path):
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        for n in range(10):
            archive.writestr(f"{n}.txt", "to be or not to be")
    script = """if True:
        from operator import add
        from granules import Runtime, dataset

        with Runtime(nodes=2, transport="loopback") as rt:
            words = lambda member: [(word, 1) for word in member[1].decode().split()]
            counts = rt.map_reduce(words, add, dataset("zip", "books.zip"), maps=3, reducers=2)
            shared = rt.share(range(100_000))
            print(counts["be"], *rt.bsp(lambda ctx: ctx.allreduce(shared[-1]), size=2))
    """
    assert python("-c", script) == "20 199998 199998\n"


def test_granules_plugins_lists_it_and_names_a_broken_one(python, tmp_path):
    info = tmp_path / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[granules]\na = quits\nb = granules_example\n")
    (tmp_path / "quits.py").write_text("raise SystemExit('no licence')")
    lines = [line.split() for line in python("-m", "granules_apps", "plugins").splitlines()]
    assert ["transport", "loopback", "granules_example"] in lines
    assert ["dataset", "zip", "granules_example"] in lines
    assert ["transport", "shm", "granules_transports.hooks"] in lines
    assert [" ".join(line) for line in lines if line[0] == "broken:"] == [
        "broken: quits: SystemExit: no licence"
    ]


def test_it_passes_the_conformance_suites(python):
    report = python("-m", "pytest", "-v", "-p", "no:cacheprovider", PACKAGE / "test_conformance.py")
    assert "TestLoopback::test_a_killed_peer" in report and "TestZip::" in report
