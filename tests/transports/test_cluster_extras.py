import subprocess
import sys

import pytest

from granules import GranulesError, Runtime
from granules_transports.ray import RayLauncher


@pytest.mark.usefixtures("as_installed")
def test_without_the_extras_nothing_is_broken_and_each_names_its_command():
    source = """
import sys
sys.modules["ray"] = sys.modules["mpi4py"] = None
from granules import GranulesError, Runtime
from granules_apps.commands.group import granules

for name in "ray", "mpi":
    try:
        Runtime(launcher=name)
    except GranulesError as error:
        print(error)
granules(["plugins"], standalone_mode=False)
sys.stdout.flush()
granules(["mpi", "script.py"])
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    ray, mpi, *listing = done.stdout.splitlines()
    assert 'pip install ".[ray]"' in ray and 'pip install ".[mpi]"' in mpi
    rows = [line.split()[:2] for line in listing]
    assert ["launcher", "ray"] in rows and ["transport", "mpi"] in rows
    assert "broken" not in done.stdout
    assert (done.returncode, done.stderr) == (1, f"Error: {mpi}\n")


def test_the_mpi_transport_outside_a_job_says_how_to_start_one():
    with pytest.raises(GranulesError, match=r"mpiexec -n 5 granules mpi|pip install"):
        Runtime(transport="mpi")


def test_the_address_that_would_start_a_ray_cluster_is_refused():
    with pytest.raises(GranulesError, match=r"would start a cluster|pip install"):
        Runtime(launcher=RayLauncher("local"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("cpus = 2", "has no kind"),
        ('kind = "ray"\nadress = "a:1"', "did you mean 'address'"),
        ('kind = "ray"\ncpus = 0.5', "cpus must be a whole number"),
        ('kind = "ray"\nresources = { disk = "big" }', "disk must be a number"),
        ('kind = "ray"\nresources = { CPU = 2 }', "give CPU as cpus="),
    ],
)
def test_a_launchers_table_is_checked_when_the_file_is_read(tmp_path, table, message):
    (tmp_path / "granules.toml").write_text(f"[launcher]\n{table}\n")
    with pytest.raises(GranulesError, match=rf"\[launcher\]: .*{message}"):
        Runtime.from_config(tmp_path / "granules.toml")
