"""Real builds, which take minutes: `tox -e frozen` runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

FORMS = os.environ.get("GRANULES_FROZEN", "").split()
README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")

pytestmark = [
    pytest.mark.skipif(not FORMS, reason="`tox -e frozen` runs it"),
    pytest.mark.timeout(900),
]

PROGRAM = """
import os, sys
with open("starts.txt", "a") as starts:
    starts.write("x")
{example}
import http.client, urllib.parse
import own_module
from granules import dataset

if sys.argv[1:] == ["stay"]:
    def busy(ctx):
        os.write(1, b"%d %d\\n" % (os.getppid(), os.getpid()))
        sum(range(10**11))
    sys.stdout.flush()
    Runtime(nodes=1).bsp(busy, size=1)

def member(ctx):
    return os.getpid(), own_module.double(ctx.allreduce(1))

def count(ctx):
    ctx.report(len(list(ctx.read("rows"))))

for transport in "shm", "shared_memory", "tcp":
    with Runtime(nodes=3, transport=transport) as rt:
        pids, sums = zip(*rt.bsp(member, size=3))
        job = rt.submit(count, instances=3, datasets={{"rows": dataset("csv", "rows.csv")}})
        print(transport, len(set(pids) - {{os.getpid()}}), *sums, sum(job.result()))

with Runtime(nodes=1) as rt:
    url = urllib.parse.urlsplit(rt.dashboard())
    server = http.client.HTTPConnection(url.netloc)
    server.request("GET", url.path + "page.js")
    print(server.getresponse().status)
"""


@pytest.fixture(scope="module", params=FORMS or ["onedir"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    (folder / "app.py").write_text(PROGRAM.format(example=example))
    (folder / "own_module.py").write_text("def double(x):\n    return 2 * x\n")
    build = [sys.executable, "-m", "PyInstaller", "--log-level=WARN", f"--{request.param}"]
    subprocess.run([*build, "app.py"], cwd=folder, check=True)
    for source in folder.glob("*.py"):
        source.unlink()
    return folder / "dist" / ("app/app" if request.param == "onedir" else "app")


def test_a_frozen_program_runs_once_and_has_nodes_plugins_and_a_dashboard(program, tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n" + "1,2\n" * 10)
    run = subprocess.run([program], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    pi, *transports, page = run.stdout.splitlines()
    assert float(pi) == pytest.approx(3.14, abs=0.02)
    assert transports == [f"{name} 3 6 6 6 10" for name in ("shm", "shared_memory", "tcp")]
    assert page == "200"
    assert (tmp_path / "starts.txt").read_text() == "x"


def test_a_frozen_node_dies_with_its_host(program, tmp_path, gone):
    with subprocess.Popen([program, "stay"], cwd=tmp_path, stdout=subprocess.PIPE) as started:
        started.stdout.readline()
        host, node = (psutil.Process(int(pid)) for pid in started.stdout.readline().split())
        host.kill()
        gone([host, node])
