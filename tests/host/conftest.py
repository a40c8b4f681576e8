import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest


@pytest.fixture
def host(tmp_path):
    """Starts a script as a host in a session of its own, and ends it after the test."""
    started = []

    def start(source, *, inline=False, prefix=(), env=None):
        source = textwrap.dedent(source)
        script = tmp_path / "script.py"
        script.write_text(source)
        process = subprocess.Popen(
            [*prefix, sys.executable, "-u", *(["-c", source] if inline else [script])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env=env,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def output(host):
    """Runs a script, which must succeed and write no error, and returns its lines."""

    def run(source, **options):
        process = host(source, **options)
        out, errors = process.communicate(timeout=100)
        assert (process.returncode, errors) == (0, "")
        return out.splitlines()

    return run


@pytest.fixture
def gone(eventually):
    """Waits until processes have ended, and kills those that never do."""

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    def wait(processes):
        try:
            return eventually(lambda: not any(map(alive, processes)))
        finally:
            for process in filter(alive, processes):
                process.kill()

    return wait
