import os
import re
import shutil
import subprocess
import sys

import pytest

from granules.plugin import Segment

UNSHARE = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
MISSING = [["memfd_create"], ["memfd_create", "posix_fallocate"]]


@pytest.mark.parametrize("missing", MISSING, ids=["conda-forge", "macOS"])
def test_a_segment_in_a_file_is_zeroed_and_has_its_blocks(monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name, raising=False)
    segment = Segment.create(size := (3 << 20) + 1)
    assert segment[:] == bytes(size) and os.fstat(segment.fd).st_blocks * 512 >= size


@pytest.mark.parametrize("missing", MISSING, ids=["conda-forge", "macOS"])
def test_a_small_tmpdir_refuses_a_share_by_name_and_large_values_still_travel(tmp_path, missing):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("a mount namespace cannot be made here")
    script = f"""
import os, numpy, granules
for name in {missing}:
    vars(os).pop(name, None)
large = numpy.ones(2_000_000)
with granules.Runtime(nodes=1) as rt:
    try:
        rt.share(large)
    except OSError as error:
        print(error)
    print(rt.bsp(lambda ctx, values: float(values.sum()), large, size=1))
"""
    shell = 'mount -t tmpfs -o size=8m none "$TMPDIR" && exec "$@"'
    command = [*UNSHARE, "sh", "-c", shell, "sh", sys.executable, "-c", script]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    refusal, total = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert re.search(r"16,000,\d+ bytes of shared memory", refusal) and "set TMPDIR" in refusal
    assert total == "[2000000.0]"
