import csv
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def service(tmp_path):
    """The service under uvicorn, and a client of it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = ["uvicorn", "service:app", "--app-dir", EXAMPLES, "--fd", str(fd)]
        server = subprocess.Popen([sys.executable, "-m", *command], cwd=tmp_path, pass_fds=[fd])
    with server, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield server, client
        server.kill()


def replay(service, folder, readings):
    """Feeds two sensors, checks what the service says of them, and returns the alarms' times."""
    server, client = service
    for start in range(0, len(readings), 500):
        for sensor in "office", "hall":
            client.post(f"/sensors/{sensor}", json=readings[start : start + 500]).raise_for_status()
    values = np.array([reading["value"] for reading in readings])
    expected = [
        readings[n]["time"]
        for n in range(500, len(values))
        if abs(values[n] - values[:n].mean()) > 3 * values[:n].std()
    ]
    assert client.get("/sensors/office").json() == pytest.approx(
        {
            "count": len(values),
            "mean": values.mean(),
            "deviation": values.std(),
            "alarms": len(expected),
        }
    )
    assert client.get("/sensors/attic").status_code == 404
    assert client.post("/sensors/office", json=[{"value": "hot"}]).status_code == 422
    client.post("/sensors/hall", json=[{"time": "last", "value": 1000}]).raise_for_status()
    server.send_signal(signal.SIGTERM)
    server.wait(60)
    with closing(sqlite3.connect(folder / "alarms.db")) as database:
        rows = database.execute("SELECT sensor, time FROM alarms ORDER BY rowid").fetchall()
    assert [time for sensor, time in rows if sensor == "office"] == expected
    assert [time for sensor, time in rows if sensor == "hall"] == [*expected, "last"]
    return expected


def test_the_service_raises_an_alarm_for_a_spike(service, tmp_path):
    readings = [{"time": str(n), "value": 50 if n == 700 else n % 5} for n in range(1000)]
    assert replay(service, tmp_path, readings) == ["700"]


def test_the_service_finds_the_failure_in_real_temperatures(data, service, tmp_path):
    with open(data / "csv/ambient_temperature_system_failure.csv") as file:
        rows = [{"time": r["timestamp"], "value": float(r["value"])} for r in csv.DictReader(file)]
    assert any(time.startswith("2013-12-22") for time in replay(service, tmp_path, rows))


def test_the_notebook_redefines_a_task_in_a_real_kernel(tmp_path):
    kernel = tmp_path / "kernels/here"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "language": "python"}))
    script = """if True:
        import sys, nbclient, nbformat
        notebook = nbformat.read(sys.argv[1], 4)
        nbclient.NotebookClient(notebook, kernel_name="here", timeout=90).execute()
        for cell in notebook.cells:
            print(*(output.text for output in cell.get("outputs", ())), sep="", end="")
    """
    places = dict.fromkeys(["JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"], str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-c", script, EXAMPLES / "notebook.ipynb"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | places,
    )
    assert done.stdout == "[0, 2, 4] True\n[0, 10, 20] True\nhello from a node\n", done.stderr
