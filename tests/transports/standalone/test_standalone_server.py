"""A server's life, who may use it, and the code that travels to it."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from granules import GranulesError, NodeLost, Runtime, Schedule

OTHER = "Zt0c1Vq8mWb3xYk7LrE5uHn2JfA9sDg4PoiC6"
WEAK = ["hunter2", "a" * 64, "0123456789" * 5]


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module()


@pytest.fixture(autouse=True)
def no_secret_around(monkeypatch):
    for name in "GRANULES_SECRET", "GRANULES_SECRET_FILE":
        monkeypatch.delenv(name, raising=False)


def test_a_server_says_when_it_is_ready_and_sigterm_ends_it_with_its_nodes(serve, connect):
    server = serve(nodes=2, listen="0")
    assert re.fullmatch(r"ready on 127\.0\.0\.1:\d+, with 2 nodes for each host\n", server.ready)
    with connect(server) as rt:
        job = rt.submit(lambda ctx: None, instances=2, schedule=Schedule(every=3600))
        nodes = server.nodes()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert [node.is_running() for node in nodes] == [False, False]
        with pytest.raises(NodeLost, match=server.address):
            job.result(30)
    assert "Traceback" not in server.log.read_text()


def test_a_server_outlives_its_hosts_and_keeps_nothing_of_them(server, connect, eventually):
    def mark(ctx):
        seen, os.environ["MARK"] = os.environ.get("MARK"), "set"
        return seen

    held = server.system.num_fds(), server.system.num_threads()
    for _ in range(2):
        with connect(server) as rt:
            assert rt.bsp(mark, size=1) + rt.bsp(mark, size=1) == [None, "set"]
        eventually(lambda: not server.nodes())
    eventually(lambda: (server.system.num_fds(), server.system.num_threads()) == held)


def test_two_hosts_at_once_have_nodes_of_their_own(server, connect):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(connect, [server, server])
    with first, second:
        pids = [rt.bsp(lambda ctx: os.getpid(), size=1) for rt in (first, second)]
        assert pids[0] != pids[1]
        first.close()
        assert second.bsp(lambda ctx: os.getpid(), size=1) == pids[1]


def test_a_killed_host_leaves_no_node_though_a_fork_of_it_lives_on(server, python, eventually):
    source = f"""
        import os, sys, granules
        rt = granules.Runtime([{server.address!r}])
        rt.submit(lambda ctx: sum(range(10**15)))
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
        os._exit(0)
    """
    host = python("-c", textwrap.dedent(source))
    assert host.stdout.readline() == "forked\n"
    assert server.nodes()
    host.kill()
    eventually(lambda: not server.nodes())


def test_a_closed_port_is_named(server, secret):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(NodeLost, match=f"{address} cannot be reached: Connection refused"):
            Runtime([server.address, address], secret=secret)


def test_one_server_given_twice_is_refused(server, connect):
    with pytest.raises(GranulesError, match="are the same server"):
        connect(server, server)


def test_another_secret_is_named_and_not_shown(server):
    with pytest.raises(GranulesError, match=f"{server.address} has another secret") as caught:
        Runtime([server.address], secret=OTHER)
    assert OTHER not in str(caught.value)


@pytest.mark.parametrize("given", [None, *WEAK])
def test_a_host_needs_a_strong_secret(server, given):
    with pytest.raises(GranulesError, match=r"(is weak|need a secret).*`granules secret`"):
        Runtime([server.address], secret=given)


@pytest.mark.parametrize("given", ["", WEAK[0]])
@pytest.mark.usefixtures("as_installed")
def test_a_server_needs_a_strong_secret(given):
    command = [sys.executable, "-m", "granules_apps", "node", "--listen", "127.0.0.1:0"]
    env = {**os.environ, "GRANULES_SECRET": given}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (1, "")
    assert "`granules secret`" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_new_secret_goes_to_a_private_file_that_is_never_overwritten(printed, python, tmp_path):
    command, file = ["-m", "granules_apps", "secret", "-o", "secret"], tmp_path / "secret"
    assert printed(*command) == []
    made = file.read_text()
    assert (len(made.strip()), file.stat().st_mode & 0o777) == (43, 0o600)
    assert "exists" in python(*command).communicate()[1]
    assert file.read_text() == made


def test_the_secret_is_in_no_command_line_log_or_node(server, secret, tmp_path, caplog):
    (tmp_path / "secret").write_text(secret + "\n")
    caplog.set_level(1)
    with Runtime([server.address], secret=tmp_path / "secret") as rt:
        (pid,) = rt.bsp(lambda ctx: os.getpid(), size=1)
        node = psutil.Process(pid)
        seen = [server.system.cmdline(), node.cmdline(), node.environ(), server.ready]
    assert "has connected" in server.log.read_text()
    assert secret not in repr([seen, server.log.read_text(), caplog.text])


@pytest.mark.parametrize("what", ["Python", "Granules", "numpy"])
def test_another_version_is_named_beside_this_one(serve, connect, what):
    patch = f"from granules_transports.versions import *\nversions()[{what!r}] = '2.7'"
    server = serve(prelude=patch)
    with pytest.raises(GranulesError, match=rf"{server.address} runs {what} 2\.7, and this host ."):
        connect(server)
    assert not server.nodes()


def test_a_script_and_the_modules_beside_it_travel(server, printed, tmp_path):
    files = {
        "helper.py": "def double(x):\n    return 2 * x",
        "lazy.py": "VALUE = 3",
        "shapes/__init__.py": "from .point import Point",
        "shapes/point.py": "class Point:\n    x = 5",
        "shapes/deep/__init__.py": "",
        "shapes/deep/late.py": "from ..point import Point\nVALUE = Point.x + 2",
        "plain/early.py": "VALUE = 11",
        "plain/late.py": "VALUE = 13",
        "broken.py": "def fail():\n    raise ValueError('from the source')",
        "main.py": f"""
            import helper, shapes, plain.early
            from granules import Runtime, Task, TaskError

            class Mine(Task):
                point = shapes.Point()

                def run(self, ctx):
                    import lazy, plain.late as later
                    from shapes.deep import late
                    ctx.report((helper.double(1), lazy.VALUE, self.point.x, late.VALUE))
                    ctx.report((plain.early.VALUE, later.VALUE))
                    ctx.report(type(self.point) is shapes.Point)

            with Runtime([{server.address!r}], threads=1) as rt:
                print(*rt.submit(Mine()).result())
                print(rt.executor().submit(helper.double, 4).result())
                try:
                    rt.submit(lambda ctx: __import__("broken").fail()).result()
                except TaskError as error:
                    print(error.stage is not None and repr(error.__cause__))
        """,
    }
    for name, source in files.items():
        (tmp_path / "app" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "app" / name).write_text(textwrap.dedent(source))
    lines = printed("app/main.py")
    assert lines == ["(2, 3, 5, 7) (11, 13) True", "8", "ValueError('from the source')"]


@pytest.mark.parametrize("when", ["loaded", "run"])
def test_a_package_that_a_node_lacks_is_named_with_the_node(
    server, connect, tmp_path, monkeypatch, when
):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "only_here.py").write_text("def work(ctx): pass")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    work = __import__("only_here").work if when == "loaded" else lambda ctx: __import__("only_here")
    try:
        with connect(server) as rt, pytest.raises(GranulesError) as caught:
            rt.submit(work).result()
    finally:
        sys.modules.pop("only_here", None)
    assert re.search(f"node 0 at {server.address}.*No module named 'only_here'", str(caught.value))


def test_a_remote_node_gets_neither_the_hosts_variables_nor_its_memory(
    server, connect, monkeypatch
):
    with connect(server) as rt:
        monkeypatch.setenv("HOSTS_SECRET", "kept")
        shared = rt.share({"rows": np.arange(5)})
        found = rt.bsp(lambda ctx: (os.getenv("HOSTS_SECRET"), shared["rows"].sum()), size=1)
        assert found == [(None, 10)]
        with pytest.raises(GranulesError, match="host's machine"):
            rt.share(np.zeros(3), writable=True)
