"""The Ray driver: it owns the actors, so Ray frees them when it ends, which it does with the host.

It hears and says lines of JSON. Ray is imported only once something answers at the address, since
`ray.init` would try for many minutes.
"""

import json
import os
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import sleep
from typing import Any

from granules_transports.standalone.protocol import split_address


class ServerActor:
    """The actor. Its node is a child process, which ends with it."""

    def serve(self, secret: str) -> dict[str, str]:
        import ray

        from granules_transports.standalone.server import Server

        ip, raylet = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        server = Server(f"[{ip}]:0", secret, nodes=1, machine=raylet)
        threading.Thread(target=server.serve, name="granules-server", daemon=True).start()
        return {"address": server.address, "machine": f"{ip}/{raylet[:8]}"}


class Driver:
    def __init__(self, sock: socket.socket) -> None:
        self._sock, self._saying = sock, threading.Lock()

    def run(self) -> None:
        messages = map(json.loads, self._sock.makefile("rb"))
        terms = next(messages)
        try:
            ray, actor_class = self._join(**terms)
        except Exception as error:
            cause = f"cannot join a Ray cluster at {terms['address']!r}: {_one_line(error)}"
            self._say("cluster", error=cause)
            return
        actors = {}
        for message in messages:
            if (key := message.get("place")) is not None:
                try:
                    actors[key] = actor_class.remote()
                    answer = actors[key].serve.remote(message["secret"]).future()
                except Exception as error:
                    (answer := Future()).set_exception(error)
                answer.add_done_callback(partial(self._placed, key))
            elif (actor := actors.pop(message["release"], None)) is not None:
                ray.kill(actor)
        for actor in actors.values():
            ray.kill(actor)
        ray.shutdown()

    def _join(
        self, address: str, runtime_env: dict[str, Any], needs: dict[str, float]
    ) -> tuple[Any, Any]:
        if address != "auto":
            socket.create_connection(split_address(address.rpartition("://")[2]), 4).close()
        import ray

        ray.init(address, runtime_env=runtime_env or None, log_to_driver=False)
        custom = dict(needs)
        options = {
            "num_cpus": custom.pop("CPU"),
            "num_gpus": custom.pop("GPU", None),
            "memory": custom.pop("memory", None),
        }
        actor_class = ray.remote(ServerActor).options(**options, resources=custom)

        from ray._private.state import available_resources_per_node as by_node  # a DeveloperAPI

        if address.startswith("ray://"):  # a Ray Client has to ask from inside the cluster
            machines = ray.get(ray.remote(num_cpus=0)(by_node).remote())
        else:
            machines = by_node()
        count = sum(room(free, needs) for free in machines.values())
        self._say("cluster", free=ray.available_resources(), room=count)
        return ray, actor_class

    def _placed(self, key: int, answer: Future[dict[str, str]]) -> None:
        if error := answer.exception():
            self._say(key, error=f"Ray could not start a node: {_one_line(error)}")
        else:
            self._say(key, **answer.result())

    def _say(self, about: int | str, **news: Any) -> None:
        with self._saying, suppress(OSError):
            self._sock.sendall(json.dumps({"about": about, **news}).encode() + b"\n")


def room(free: dict[str, float], needs: dict[str, float]) -> int:
    """How many nodes fit on one machine. Ray counts resources in ten-thousandths."""
    counts = []
    for name, amount in needs.items():
        have, need = round(free.get(name, 0) * 10_000), max(round(amount * 10_000), 1)
        if name == "GPU" and amount < 1:  # a fraction must come from one device
            devices, rest = divmod(have, 10_000)
            counts.append(devices * (10_000 // need) + rest // need)
        else:
            counts.append(have // need)
    return min(counts)


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    Driver(socket.socket(fileno=fd)).run()
    os._exit(0)


def _follow(host: int) -> None:
    """A fork of the host would keep the socket open, and `ray.init` does not look at it."""
    while os.getppid() == host:
        sleep(1)
    os._exit(1)


def _one_line(error: BaseException) -> str:
    """Ray's errors hold tracebacks, whose last line is the cause."""
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[-1].strip() if lines else type(error).__name__
