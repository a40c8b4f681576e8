"""A runtime's dashboard, from its start to its end."""

from collections.abc import Iterable

from granules.host.dashboard.asgi import DashboardApp
from granules.host.dashboard.sampler import Sampler
from granules.host.dashboard.server import Server
from granules.host.dashboard.site import Site
from granules.host.startup import Engine
from granules.model.errors import GraphError
from granules.model.graph import whole_number
from granules.plugin.system import MainLock

_lock = MainLock()
_dashboards = dict[Engine, "_Dashboard"]()  # of the runtimes that are open


class _Dashboard:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.servers = engine, list[Server]()
        self.sampler = Sampler(engine)
        self.site = Site(self.sampler)
        with engine.cluster.lock:  # so that it is either refused, or closed with the runtime
            engine.cluster.check_open()
            engine.on_closed.append(self.close)
            self.sampler.start()

    def close(self) -> None:
        with _lock:
            del _dashboards[self.engine]
        self.sampler.close()
        for server in self.servers:
            server.close()


def _dashboard(engine: Engine) -> _Dashboard:
    engine.cluster.check_open()
    if engine not in _dashboards:
        _dashboards[engine] = _Dashboard(engine)
    return _dashboards[engine]


def listen(engine: Engine, port: int) -> str:
    """The page's address. A server that already listens on `port` serves again."""
    port = whole_number("port", port, 0, 65535)
    with _lock:
        board = _dashboard(engine)
        server = next((one for one in board.servers if port in (0, one.port)), None)
        if server is None:
            board.servers.append(server := Server(board.site, port))
        return server.address


def mountable(engine: Engine, hosts: Iterable[str]) -> DashboardApp:
    names = [hosts] if isinstance(hosts, str) else list(hosts)
    if not all(isinstance(name, str) for name in names):
        raise GraphError(f"hosts is a list of names, such as ['example.com'], not {hosts!r}")
    with _lock:
        return DashboardApp(_dashboard(engine).site, names)
