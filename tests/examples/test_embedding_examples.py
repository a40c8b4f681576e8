import csv
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path

import httpx
import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SENSORS = "office", "hall"
HOUR = timedelta(hours=1)


@pytest.fixture
def service(tmp_path):
    """Starts the service under uvicorn, and gives a client of it. A signal ends it."""

    @contextmanager
    def start(end=signal.SIGTERM, cores=None, **settings):
        with socket.create_server(("127.0.0.1", 0)) as listener, open(tmp_path / "log", "w") as log:
            url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
            command = ["uvicorn", "service:app", "--app-dir", EXAMPLES, "--fd", str(fd)]
            server = subprocess.Popen(
                [sys.executable, "-m", *command],
                cwd=tmp_path,
                pass_fds=[fd],
                stderr=log,
                env=os.environ | settings,
            )
        if cores and hasattr(os, "sched_setaffinity"):  # long before it has imported its modules
            os.sched_setaffinity(server.pid, sorted(os.sched_getaffinity(0))[:cores])
        with server, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            try:
                yield client
                server.send_signal(end)
                server.wait(60)
            finally:
                server.kill()
                print(logged := (tmp_path / "log").read_text())
        assert "Traceback" not in logged

    return start


def post(client, readings):
    """Gives the same readings to each sensor."""
    for start in range(0, len(readings), 500):
        batch = [{"time": str(time), "value": value} for time, value in readings[start:][:500]]
        for sensor in SENSORS:
            client.post(f"/sensors/{sensor}", json=batch).raise_for_status()


def rows(folder, query, sensor):
    """The first column holds times."""
    with closing(sqlite3.connect(folder / "plant.db")) as database:
        found = database.execute(query, [sensor]).fetchall()
    return [(datetime.fromisoformat(time).replace(tzinfo=None), *rest) for time, *rest in found]


def alarms(folder, sensor):
    return rows(folder, "SELECT time, value FROM alarms WHERE sensor = ? ORDER BY rowid", sensor)


def test_the_service_goes_on_under_another_threshold_after_a_shutdown_and_a_crash(
    service, tmp_path, eventually
):
    first, spikes = datetime(2024, 1, 1), {600: 8, 800: 8, 900: 50}  # 4, 4 and 33 deviations
    readings = [(first + n * HOUR / 60, spikes.get(n, n % 5)) for n in range(1000)]
    with service(cores=1) as client:
        post(client, readings[:700])
        assert client.get("/sensors/attic").status_code == 404
        assert client.post("/sensors/office", json=[{"value": "hot"}]).status_code == 422
    with service(signal.SIGKILL, LIMIT="10") as client:
        post(client, readings[700:850])
    with service(LIMIT="10", SILENCE="0.5") as client:
        post(client, readings[850:])
        values = np.array([value for _, value in readings])
        status = {"count": 1000, "mean": values.mean(), "deviation": values.std(), "alarms": 2}
        hours = [(first + n * HOUR, 60, values[60 * n :][:60].sum()) for n in range(16)]
        query = "SELECT start, sum(count), sum(total) FROM hours WHERE sensor = ? GROUP BY start"

        def has_all_of(sensor):
            """A call brings a checkpoint, and so the rows. The seventeenth hour stays open."""
            assert client.get(f"/sensors/{sensor}").json() == pytest.approx(status)
            silent = f"'{sensor}' has fallen silent" in (tmp_path / "log").read_text()
            return silent and rows(tmp_path, query, sensor) == hours

        eventually(lambda: all(map(has_all_of, SENSORS)))
    for sensor in SENSORS:
        assert alarms(tmp_path, sensor) == [readings[600], readings[900]]


def test_the_service_finds_the_failure_in_real_temperatures(data, service, tmp_path):
    with open(data / "csv/ambient_temperature_system_failure.csv") as file:
        table = list(csv.DictReader(file))
    readings = [(datetime.fromisoformat(row["timestamp"]), float(row["value"])) for row in table]
    values = np.array([value for _, value in readings])
    with service() as client:
        post(client, readings)
        assert client.get("/sensors/office").json()["count"] == len(readings)
    expected = [
        readings[n]
        for n in range(500, len(values))
        if abs(values[n] - values[:n].mean()) > 3 * values[:n].std()
    ]
    assert alarms(tmp_path, "office") == expected
    assert date(2013, 12, 22) in [time.date() for time, _ in expected]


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
