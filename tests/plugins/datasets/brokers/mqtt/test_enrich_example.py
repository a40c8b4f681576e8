import json
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq
import pytest

EXAMPLE = Path(__file__).resolve().parents[5] / "examples" / "enrich"
ROOMS = {"m0": "hall", "m1": "hall", "m2": "lab"}


@pytest.fixture
def rooms():
    """The URL of a service that fails the first three calls for each meter."""
    calls, lock = Counter(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with lock:
                calls[meter := self.path[1:]] += 1
                status = 503 if calls[meter] <= 3 else 200 if meter in ROOMS else 404
            self.send_response(status)
            self.end_headers()
            self.wfile.write(ROOMS.get(meter, "").encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_readings_are_enriched_and_summed_through_a_restart(serve, rooms, eventually):
    broker = serve("log_type all")
    shutil.copy(EXAMPLE / "pipeline.py", ".")
    config = (EXAMPLE / "granules.toml").read_text()
    Path("granules.toml").write_text(config.replace("1883", str(broker.port)))

    def send(times, meters=ROOMS):
        readings = ({"meter": meter, "at": at, "kwh": 0.5} for at in times for meter in meters)
        broker.send(map(json.dumps, readings), "meters/all")

    def power():
        parts = Path("power").glob("part-*.parquet")
        rows = (row for part in parts for row in pq.read_table(part).to_pylist())
        return sorted((row["start"], row["room"], row["kwh"]) for row in rows)

    def run(meanwhile, rows):
        command = "run pipeline.py --config granules.toml --checkpoint saved --checkpoint-every 0.1"
        with subprocess.Popen(
            [sys.executable, "-m", "granules_apps", *command.split()],
            env=os.environ | {"ROOMS": rooms, "no_proxy": "127.0.0.1"},
        ) as process:
            try:
                eventually(lambda: "SUBACK" in broker.log() or process.poll() is not None)
                meanwhile()
                eventually(lambda: len(power()) >= rows or process.poll() is not None)
                assert process.poll() is None
            finally:
                process.terminate()

    def first():
        broker.send([b"{torn"], "meters/m1")
        send([0], ["ghost"])
        send(range(0, 90, 5))

    run(first, 2)
    send(range(90, 200, 5))  # while nothing runs
    run(lambda: None, 6)
    assert power() == [(t, *one) for t in (0, 60, 120) for one in (("hall", 12), ("lab", 6))]
    assert json.loads(Path("malformed.jsonl").read_text())["record"] == "{torn"
    unplaced = json.loads(Path("unplaced.jsonl").read_text())
    assert "ghost" in unplaced["record"]
    assert "404" in unplaced["error"]
