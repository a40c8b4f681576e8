import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from granules import Runtime

SECRET = secrets.token_urlsafe(32)


class Server:
    """A `granules node` that is ready. It knows nothing of the tests' folders."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        self.ready = process.stdout.readline()
        assert self.ready.startswith("ready on "), log.read_text()
        self.address = self.ready.split()[2].rstrip(",")
        host, port = self.address.rsplit(":", 1)
        self.where = host, int(port)
        self.system = psutil.Process(process.pid)

    def nodes(self):
        return self.system.children()


@contextmanager
def serving(folders, nodes=1, listen="127.0.0.1:0", prefix=(), prelude=""):
    log = folders.mktemp("server") / "log"
    source = f"{prelude}\nfrom granules_apps.cli import main\nmain()"
    options = ["node", "--listen", listen, "--nodes", str(nodes)]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*prefix, sys.executable, "-c", source, *options],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            cwd=log.parent,
            env={**os.environ, "GRANULES_SECRET": SECRET},
        ) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()  # its nodes' lifelines end them


@pytest.fixture(scope="session")
def secret():
    return SECRET


@pytest.fixture
def serve(tmp_path_factory):
    """Starts a server for one test."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(tmp_path_factory, **options))


@pytest.fixture(scope="module")
def serve_module(tmp_path_factory):
    """Starts a server for all the tests of a module."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(tmp_path_factory, **options))


@pytest.fixture(scope="session")
def connect():
    def runtime(*servers, **options):
        return Runtime([server.address for server in servers], secret=SECRET, **options)

    return runtime


@pytest.fixture
def python(tmp_path):
    """Starts Python with the secret in its environment, and ends it after the test."""
    with ExitStack() as stack:

        def start(*arguments, prefix=(), cwd=tmp_path):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            env = {**os.environ, "GRANULES_SECRET": SECRET}
            command = [*prefix, sys.executable, "-u", *map(str, arguments)]
            process = subprocess.Popen(command, text=True, cwd=cwd, env=env, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def printed(python):
    """Runs Python, which must succeed, and returns its lines."""

    def run(*arguments, **options):
        process = python(*arguments, **options)
        out, errors = process.communicate(timeout=100)
        assert process.returncode == 0, errors
        return out.splitlines()

    return run
