"""The `ray` launcher: Ray places a server for each node, and the rest is as with `granules node`.

Each life of a node has an actor of its own, so Ray accounts for its resources, and puts a
replacement wherever there is room.
"""

import os
import secrets
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from time import monotonic
from typing import Any, Final

from granules import GranulesError
from granules.plugin import Launcher, NodeHandle, NodeOrder, Place, system
from granules_transports.ray.agent import Agent, Placement
from granules_transports.standalone.launcher import StandaloneLauncher

_MOST_NODES: Final = 1024


class RayLauncher(Launcher):
    """Places nodes on a running Ray cluster, for one runtime at a time.

    `address` is as for `ray.init`, by default `RAY_ADDRESS` or the cluster that this machine is in.
    Each node reserves `cpus`, `gpus`, `memory` bytes and the custom `resources`, and runs in the
    `runtime_env`. Ray has `timeout` seconds to find room for them, or to grow the cluster.
    """

    transport = "tcp"

    def __init__(
        self,
        address: str | None = None,
        *,
        cpus: int = 1,
        gpus: float = 0,
        memory: int = 0,
        resources: Mapping[str, float] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        timeout: float = 30,
    ) -> None:
        if not isinstance(address, str | None):
            raise ValueError(f"address must be a string such as 'head:6379', not {address!r}")
        if type(cpus) is not int or cpus < 1:
            raise ValueError(f"cpus must be a whole number from 1, not {cpus!r}")
        for name, table in ("resources", resources), ("runtime_env", runtime_env):
            if not isinstance(table, Mapping | None):
                raise ValueError(f"{name} must be a mapping, not {table!r}")
        amounts = {"CPU": cpus, "GPU": gpus, "memory": memory, **(resources or {})}
        for name, amount in (*amounts.items(), ("timeout", timeout)):
            if type(amount) not in (int, float) or not 0 <= amount < 1e18:
                raise ValueError(f"{name} must be a number from 0, not {amount!r}")
        if twice := {"CPU", "GPU", "memory"}.intersection(resources or ()):
            raise ValueError(f"give {twice.pop()} as cpus=, gpus= or memory=, not in resources")
        self._address, self._timeout, self._cpus = address, timeout, cpus
        self._needs = {name: amount for name, amount in amounts.items() if amount}
        self._runtime_env = dict(runtime_env or {})
        self._lock = threading.Lock()
        self._agent: Agent | None = None
        self._first: dict[int, _Home] = {}  # by node, until it is launched
        self._nodes: set[_Node] = set()

    def open(
        self, nodes: int | Sequence[str] | None, secret: Any, timeout: float
    ) -> Sequence[Place]:
        if why := system.lacks("the Ray launcher"):
            raise GranulesError(why)
        if find_spec("ray") is None:
            raise GranulesError('Ray is missing: run `pip install ".[ray]"` in a clone of Granules')
        if isinstance(nodes, Sequence):
            raise GranulesError(
                "nodes on Ray are given as a count: the cluster's address goes to RayLauncher"
            )
        if self._agent is not None:
            raise GranulesError("this RayLauncher is in use: make one for each open Runtime")
        address = self._address or os.environ.get("RAY_ADDRESS") or "auto"
        self._secret, self._node_timeout = secrets.token_hex(32), timeout
        self._agent = agent = Agent(address, self._runtime_env, self._needs)
        room = agent.connect()
        count = nodes or min(max(room, 1), _MOST_NODES)
        deadline = monotonic() + self._timeout
        keys = [agent.place(self._secret) for _ in range(count)]
        placements = []
        for key in keys:
            if (placement := agent.wait(key, deadline)) is None:
                raise GranulesError(
                    f"Ray placed {agent.placed(keys)} of {count} nodes in {self._timeout:g} s. "
                    f"{agent.shortage()}: ask for less, or give a cluster that grows more time "
                    "with RayLauncher(timeout=)"
                )
            placements.append(placement)
        # Numbered by machine, since neighbouring instances go to neighbouring nodes.
        placements.sort(key=lambda placement: placement.machine)
        self._first = {
            number: _Home(agent, placement) for number, placement in enumerate(placements)
        }
        with ThreadPoolExecutor(min(count, 16), "granules-connect") as pool:
            list(pool.map(self._call, self._first.values()))
        return [Place(placement.machine, self._cpus, remote=True) for placement in placements]

    def launch(self, order: NodeOrder) -> NodeHandle:
        node = _Node(self, order, self._first.pop(order.number, None))
        self._nodes = {*(other for other in self._nodes if other.thread.is_alive()), node}
        return node

    def close(self) -> None:
        with self._lock:
            agent, self._agent = self._agent, None
        nodes, homes, self._nodes, self._first = self._nodes, self._first, set(), {}
        for node in nodes:
            node.end(0)
        for home in homes.values():
            home.server.close()
        deadline = monotonic() + 3
        for node in nodes:
            node.thread.join(max(deadline - monotonic(), 0))
        if agent is not None:
            agent.close()

    def _call(self, home: "_Home") -> None:
        home.server.open([home.placement.address], self._secret, self._node_timeout)

    def find_home(self, unwanted: threading.Event) -> "_Home":
        """Ray may choose a raylet that it does not yet know to be dying, so this tries again."""
        deadline = monotonic() + self._timeout
        while True:
            try:
                return self._try_home(unwanted, deadline)
            except GranulesError:
                if monotonic() > deadline or unwanted.wait(1):
                    raise

    def _try_home(self, unwanted: threading.Event, deadline: float) -> "_Home":
        with self._lock:
            if (agent := self._agent) is None:
                raise GranulesError("the Runtime is closed")
            if agent.gone:  # Ray ends a driver whose raylet or head it has lost
                agent.close()
                self._agent = agent = Agent(agent.address, self._runtime_env, self._needs)
        agent.connect()
        key, home = agent.place(self._secret), None
        try:
            while not (placement := agent.wait(key, monotonic() + 0.1)):
                if unwanted.is_set() or monotonic() > deadline:
                    raise GranulesError(
                        f"Ray found no room in {self._timeout:g} s. {agent.shortage()}"
                    )
            self._call(home := _Home(agent, placement))
        except GranulesError:
            if home is not None:
                home.server.close()
            agent.release(key)
            raise
        return home


class _Home:
    """An actor, and the host's link to the server in it."""

    def __init__(self, agent: Agent, placement: Placement) -> None:
        self.agent, self.placement, self.server = agent, placement, StandaloneLauncher()


class _Node(NodeHandle):
    """Its thread does all that may take long, from finding it a home to giving that back."""

    def __init__(self, launcher: RayLauncher, order: NodeOrder, home: _Home | None) -> None:
        self._node: NodeHandle | None = None
        self._failure: str | None = None
        self._patience, self._over = 0.0, threading.Event()
        self.thread = threading.Thread(
            target=self._live, args=(launcher, order, home), name="granules-ray-node", daemon=True
        )
        self.thread.start()

    def ended(self) -> str | None:
        if (node := self._node) is None:
            return self._failure
        how = node.ended()
        self.pid, self.address = node.pid, node.address
        return how

    def end(self, patience: float) -> None:
        if not self._over.is_set():
            self._patience = patience
            self._over.set()

    def cpu_time(self) -> float | None:
        return None if self._node is None else self._node.cpu_time()

    def _live(self, launcher: RayLauncher, order: NodeOrder, home: _Home | None) -> None:
        try:
            home = home or launcher.find_home(self._over)
            self.placed_on = home.placement.machine
            self._node = home.server.launch(order._replace(number=0))
            self._over.wait()
            self._node.end(self._patience)
        except Exception as error:
            self._failure = f"could not be placed ({error})"
        finally:
            if home is not None:
                home.server.close()
                home.agent.release(home.placement.key)
