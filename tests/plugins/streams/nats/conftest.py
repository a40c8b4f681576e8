import asyncio
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

PROGRAM = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")


class Server:
    """A real nats-server. Every port of it is on 127.0.0.1."""

    def __init__(self, folder, port, config, eventually):
        folder.mkdir()
        self.folder, self.url, self.eventually = folder, f"nats://127.0.0.1:{port}", eventually
        (folder / "conf").write_text(f"listen: 127.0.0.1:{port}\n{config}\n")

    def start(self):
        with open(self.folder / "log", "w") as log:
            command = [PROGRAM, "-c", "conf", "-a", "127.0.0.1"]
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=log)
        self.eventually(lambda: "Server is ready" in (self.folder / "log").read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def outside(self, act, **options):
        """Runs `await act(jetstream)` as a plain nats-py client."""
        import nats

        async def run():
            client = await nats.connect(self.url, allow_reconnect=False, **options)
            try:
                return await act(client.jetstream())
            finally:
                await client.close()

        return asyncio.run(run())

    def send(self, *messages):
        async def act(js):
            for subject, data, *headers in messages:
                await js.publish(subject, data, headers=headers[0] if headers else None)

        self.outside(act)

    def info(self):
        return self.outside(lambda js: js.stream_info("GRANULES"))


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@pytest.fixture
def serve(tmp_path, eventually):
    """Starts a server, or a list of routed ones."""
    pytest.importorskip("nats", reason="nats-py is not installed")
    if PROGRAM is None:
        pytest.skip("the program nats-server is not installed")
    with ExitStack() as stack:

        def start(config="", count=1, jetstream=True):
            ports, servers = free_ports(2 * count), []
            routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports[count:])
            for n in range(count):
                own = f"server_name: s{n}\n{config}\n" + 'jetstream {store_dir: "."}\n' * jetstream
                if count > 1:
                    listen = f"listen: 127.0.0.1:{ports[count + n]}"
                    own += f"cluster {{name: c, {listen}, routes: [{routes}]}}"
                servers.append(Server(tmp_path / f"nats{ports[n]}", ports[n], own, eventually))
                stack.callback(servers[-1].kill)
                servers[-1].start()
            return servers if count > 1 else servers[0]

        yield start


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def on():
    """The `streams` option for some servers."""
    return lambda *servers, **more: {"broker": "nats", "servers": [s.url for s in servers], **more}
