import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
@pytest.mark.timeout(600)
def test_nodes_are_placed_replaced_and_released_on_a_cluster_of_two_raylets(isolated):
    done = isolated(sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("under_ray.py"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
