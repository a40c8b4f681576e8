"""Services that release 0.1.0 suspended with stream values waiting, on either broker.

The fixtures were written by running this file with that release, in an empty folder: once with no
argument, and once with the address of a server, whose store is beside them. Never write them again.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from granules import Checkpoint, Runtime, Task, dataset

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


class Store(Task):
    taken = 0

    def run(self, ctx):
        if self.taken < 2 or os.path.exists("go"):
            values = ctx.read("in", limit=1)
            ctx.write("out", [str(n) for n in values])
            self.taken += len(values)


def submit(rt, read=None, append=None):
    bound = {
        "in": dataset("stream", "t", **{"mode": read} if read else {}),
        "out": dataset("text", "out.txt", **{"mode": append} if append else {}),
    }
    return rt.submit(Store(), datasets=bound, checkpoint=Checkpoint("saved", 3600))


@pytest.mark.parametrize("modes", [(), ("read", "append")], ids=["as it was", "with modes"])
@pytest.mark.parametrize("broker", ["direct", "nats"])
def test_values_that_waited_come_once_and_before_new_ones(
    broker, modes, request, on, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / broker, tmp_path / "service"))
    options = {}
    if broker == "nats":
        server = request.getfixturevalue("server")
        server.kill()
        shutil.copytree(FIXTURES / "jetstream", server.folder / "jetstream", dirs_exist_ok=True)
        server.start()
        options["streams"] = on(server)
    assert Path("out.txt").read_text() == "0\n1\n"
    with Runtime(1, transport="inproc", **options) as rt:
        job = submit(rt, *modes)
        rt.stream("t").publish(5)
        job.suspend(30)  # in format 2, with all of them still waiting
        Path("go").touch()
        job = submit(rt, *modes)
        with rt.stream("t") as stream:
            stream.publish(6)
        job.result(30)
    assert Path("out.txt").read_text().split() == list("0123456")


if __name__ == "__main__":
    streams = {"streams": {"broker": "nats", "servers": sys.argv[1]}} if sys.argv[1:] else {}
    with Runtime(1, transport="inproc", **streams) as runtime:
        run = submit(runtime)
        for number in range(5):
            runtime.stream("t").publish(number)
        time.sleep(1)
        run.suspend()
