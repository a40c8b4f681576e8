"""The contract of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import ClassVar, NamedTuple


class NodeOrder(NamedTuple):
    """All that a node needs to start and to reach the host. It holds secrets: show it to no one.

    A new process takes `path` as its `sys.path`, and `environment` for the variables that it does
    not have yet, before it unpickles anything else.
    """

    number: int
    path: list[str]
    environment: Mapping[str, str]
    settings: bytes

    def serve(self) -> None:
        """Is the node, until the host closes or is lost."""
        import_module("granules.node.main").serve(self.settings)


class NodeHandle(ABC):
    """The host's hold on a node that was launched."""

    pid: int | None = None

    @abstractmethod
    def ended(self) -> str | None:
        """How the node ended, such as "was killed by SIGKILL", or None while it lives."""

    @abstractmethod
    def end(self, patience: float) -> None:
        """Gives the node that many seconds to end, then ends it, and frees what it held."""

    def cpu_time(self) -> float | None:
        """The seconds that the node has computed. A silent node lives while this grows.

        With None, silence never counts against the node.
        """
        return None


class Launcher(ABC):
    """Starts nodes. A node must not outlive the host, even one that is killed."""

    in_host: ClassVar[bool] = False
    """Whether nodes are threads of the host, and so must leave the process as it is."""

    @abstractmethod
    def launch(self, order: NodeOrder) -> NodeHandle:
        """Has `order.serve()` called somewhere, without waiting for it."""
