import tomllib
from pathlib import Path

import pytest

from granules_transports.ray.driver import room


@pytest.mark.parametrize(
    ("free", "needs", "count"),
    [
        ({"CPU": 3}, {"CPU": 2}, 1),
        ({"CPU": 8}, {"CPU": 1, "ssd": 1}, 0),
        ({"CPU": 8, "ssd": 0.3}, {"CPU": 1, "ssd": 0.1}, 3),
        ({"CPU": 8, "GPU": 2}, {"CPU": 1, "GPU": 0.6}, 2),
        ({"CPU": 8, "GPU": 1.5}, {"CPU": 1, "GPU": 0.5}, 3),
        ({"CPU": 8, "memory": 5e9}, {"CPU": 1, "memory": 2 << 30}, 2),
    ],
)
def test_a_machine_has_room_for_what_ray_would_place_there(free, needs, count):
    assert room(free, needs) == count


def test_the_extra_installs_what_ray_job_submit_needs():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ray"][0].startswith("ray[default]")
