import socket
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from granules import GranulesError, Runtime, Schedule


def granules(*arguments):
    command = [sys.executable, "-m", "granules_apps", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_only_the_token_and_a_name_of_loopback_open_the_page(rt, get, capfd):
    address = rt.dashboard()
    url = urlsplit(address)
    root = f"http://{url.netloc}"
    assert (url.hostname, rt.dashboard()) == ("127.0.0.1", address)
    code, headers, _ = get(address)
    assert (code, headers["Referrer-Policy"]) == (200, "no-referrer")
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")
    for path in "/", "/status.json", "/page.js", f"{url.path[:-2]}/status.json", "/%C3%A9/":
        assert get(root + path)[0] == 403
    for name in "example.com", "localhost.example.com", "":
        assert get(address, Host=name)[0] == get(f"{root}/healthz", Host=name)[0] == 403
    assert get(address, Host="localhost:9")[0] == 200  # as through a tunnel
    assert get(f"{root}/healthz")[::2] == (200, b"ok\n")
    assert get(address, "POST")[0] == 405
    assert get(address, "HEAD")[::2] == (200, b"")
    assert get(f"{address}../site.py")[0] == 404
    assert get(address[:-1])[1]["Location"] == url.path
    assert capfd.readouterr() == ("", "")


def test_a_port_that_is_taken_or_is_no_port_is_named(rt):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(GranulesError, match=f"cannot listen on port {port}"):
            rt.dashboard(port)
    with pytest.raises(GranulesError, match="port must be at most"):
        rt.dashboard(70000)
    assert urlsplit(rt.dashboard(port)).port == port


def test_closing_the_runtime_ends_its_threads_and_idle_connections(rt, get):
    address = rt.dashboard()
    with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as idle:
        get(f"{address}status.json")
        rt.close()
        assert idle.recv(1) == b""
    assert [one for one in threading.enumerate() if one.name == "granules-dashboard"] == []
    with pytest.raises(GranulesError, match="closed"):
        rt.dashboard()


def test_nothing_of_it_is_imported_until_it_is_started(output):
    assert output("""
        import sys, granules
        with granules.Runtime(nodes=1, transport="inproc") as rt:
            rt.submit(lambda ctx: None).result()
        print([name for name in sys.modules if "dashboard" in name or name == "http.server"])
    """) == ["[]"]


def test_it_is_mounted_under_any_prefix_with_the_token_in_no_path(rt):
    app, board = FastAPI(), rt.dashboard_app(hosts=["ops.example"])
    app.mount("/a/b", board)
    token = {"Granules-Token": board.token}
    with TestClient(app, base_url="http://ops.example") as client:
        assert "<title>Granules" in client.get("/a/b").text
        assert client.get("/a/b/status.json").status_code == 403
        assert len(client.get("/a/b/status.json", headers=token).json()["nodes"]) == 2
        foreign = token | {"Host": "other.example"}
        assert client.get("/a/b/status.json", headers=foreign).status_code == 403
        assert client.get("/a/b/healthz", headers={"Host": "other.example"}).text == "ok\n"
        rt.close()
        assert client.get("/a/b/healthz").status_code == 503
        assert client.get("/a/b/status.json", headers=token).status_code == 503


def test_status_prints_the_jobs_with_no_terminal_escape(status, eventually):
    with Runtime(nodes=1) as rt:
        every, text = Schedule(every=0.01), "\x1b]0;x\x07"
        job = rt.submit(lambda ctx: None, name=text, schedule=every, metadata={"by": text})
        eventually(lambda: status(rt)["nodes"][0]["cpu"] is not None)
        printed = granules("status", rt.dashboard()).stdout
        assert f"Job {job.id}: running\nby: \\x1b]0;x\\x07\n" in printed
        assert "\x1b" not in printed
        assert "token" in granules("status", f"{rt.dashboard()[:-2]}/").stderr
        address = rt.dashboard()
    done = granules("status", address)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "the runtime is gone" in done.stderr


def test_a_command_prints_the_address_of_its_dashboard(tmp_path, get):
    (tmp_path / "wait.py").write_text(
        "import granules\ngraph = granules.Graph()\n"
        "graph.add(lambda ctx: ctx.report(1), schedule=granules.Schedule(every=0.05))\n"
    )
    command = [sys.executable, "-m", "granules_apps", "run", "wait.py", "--nodes=1", "--dashboard"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        try:
            address = process.stderr.readline().removeprefix("dashboard: ").strip()
            process.stdout.readline()
            assert b'"state":"running"' in get(f"{address}status.json")[2]
        finally:
            process.terminate()
            process.communicate(timeout=30)
