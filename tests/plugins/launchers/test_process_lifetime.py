import os

import psutil
import pytest


@pytest.mark.parametrize("no_signal", [False, True], ids=["as it is", "as on macOS"])
def test_a_node_that_is_busy_in_c_and_its_child_die_with_the_host(host, gone, tmp_path, no_signal):
    if no_signal:
        pytest.importorskip("fcntl")
        (tmp_path / "sitecustomize.py").write_text("import fcntl; vars(fcntl).pop('F_SETSIG', 0)")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    source = """
        import os, subprocess, sys
        from granules import Runtime
        def busy(ctx):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
            os.write(1, b"%d %d\\n" % (os.getpid(), child.pid))
            sum(range(10**11))
        Runtime(nodes=1).bsp(busy, size=1)
    """
    process = host(source, env={**os.environ, "PYTHONPATH": path})
    ours = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
    assert len(ours) == 2
    process.kill()
    gone(ours)


def test_a_frozen_program_without_the_hook_is_told_what_to_do(output):
    [line] = output("""
        import sys
        from granules import GranulesError, Runtime
        sys.frozen = True
        try:
            Runtime(nodes=1)
        except GranulesError as error:
            print(error)
    """)
    assert "frozen" in line and "freeze_support()" in line
