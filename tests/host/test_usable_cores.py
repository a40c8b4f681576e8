import os

import pytest

from granules.plugin.system.linux import quotas


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [0.5]),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, [2]),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("", {}, []),
    ],
    ids=["no quota", "v2", "nested", "container", "v1", "v1 without quota", "no cgroups"],
)
def test_quotas_are_read_at_every_level_of_the_cgroup(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(quotas(tmp_path / "membership", tmp_path)) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_affinity_caps_the_default_number_of_nodes(output):
    assert output("""
        import os
        from granules import Runtime

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with Runtime() as rt:
            print(rt.nodes, rt.cores)
    """) == ["1 1"]
