import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from granules import dataset

PROGRAM = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")


class Mosquitto:
    """A broker on loopback, which keeps its sessions in `folder` when it is stopped or saved."""

    def __init__(self, folder, config, eventually):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.eventually, self.process = folder, eventually, None
        folder.mkdir()
        anonymous = "" if "password_file" in config else "allow_anonymous true"
        (folder / "conf").write_text(
            f"user root\npersistence true\npersistence_location {folder}/\nset_tcp_nodelay true\n"
            f"listener {self.port} 127.0.0.1\n{anonymous}\n{config}\n"
        )

    def start(self):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen([PROGRAM, "-c", self.folder / "conf"], stderr=log)
        self.eventually(lambda: " running" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()

    def log(self):
        return (self.folder / "log").read_text()

    def saved(self):
        """Has it write its sessions, and gives that file."""
        file = self.folder / "mosquitto.db"
        file.unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        self.eventually(file.exists)
        return file.read_bytes()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def dataset(self, topic="t", **options):
        return dataset("mqtt", topic, **{"host": "127.0.0.1", "port": self.port} | options)

    def send(self, payloads, topic="t", **options):
        from paho.mqtt.client import CallbackAPIVersion, Client

        client, options = Client(CallbackAPIVersion.VERSION2), {"qos": 1} | options
        client.connect("127.0.0.1", self.port)
        while not client.is_connected():
            assert client.loop() == 0
        for payload in payloads:
            sent = client.publish(topic, payload, **options)
            while not sent.is_published():
                assert client.loop() == 0
        client.disconnect()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def serve(tmp_path, eventually, monkeypatch):
    pytest.importorskip("paho.mqtt", reason="paho-mqtt is not installed")
    if PROGRAM is None:
        pytest.skip("the program mosquitto is not installed")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(config=""):
            broker = Mosquitto(tmp_path / "mosquitto", config, eventually)
            stack.callback(broker.kill)
            broker.start()
            return broker

        yield start


@pytest.fixture
def broker(serve):
    return serve()
