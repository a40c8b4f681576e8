"""The contract of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

# These libraries fall back on OMP_NUM_THREADS, so a cap on one could overrule the user's choice.
_BLAS = frozenset(
    {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"}
)


class Place(NamedTuple):
    """Where a node runs.

    Attributes:
        machine: The name of its machine.
        cores: Its share of the machine's cores.
        spin: Whether no other node competes for those cores, so that it may spin while it waits.
        remote: Whether the host calls it, at its handle's `address`, and not the other way round.
            Such a node may lack the host's files.
    """

    machine: str
    cores: int
    spin: bool = True
    remote: bool = False


class NodeOrder(NamedTuple):
    """All that a node needs to start and to reach the host. It holds secrets: show it to no one.

    A new process must take `path` and `variables` before it unpickles anything else.

    Attributes:
        number: The node's number.
        path: Its `sys.path`.
        environment: Defaults for its environment variables. Apply them through `variables`.
        settings: The runtime's settings, which only the node reads.
        entry: The node's main function, as `module:name`.
        options: Further keywords for this node's transport, which a launcher may add.
    """

    number: int
    path: list[str]
    environment: Mapping[str, str]
    settings: bytes
    entry: str
    options: Mapping[str, Any] = {}

    def __repr__(self) -> str:
        return f"<NodeOrder {self.number}>"

    def variables(self, present: Mapping[str, str]) -> dict[str, str]:
        """The node's environment: the variables that are `present`, and defaults for the rest."""
        kept_out = () if _BLAS.isdisjoint(present) else _BLAS
        return {n: v for n, v in self.environment.items() if n not in kept_out} | dict(present)

    def serve(self) -> None:
        """Runs the node in this thread, until the host closes or is lost."""
        resolve_name(self.entry)(self.settings, self.options)


class NodeHandle(ABC):
    """The host's handle on a node that was launched."""

    pid: int | None = None
    """The id of its process, if it has one of its own."""

    address: Any = None
    """Of a remote node, its transport's address, once the host may call it there."""

    placed_on: str | None = None
    """Its machine, if that may be another than its `Place` names."""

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

    def stacks(self) -> str | None:
        """The stacks of a node that does not answer, as `faulthandler` writes them, or None."""
        return None


class Launcher(ABC):
    """Starts nodes. A node must not outlive the host, even one that is killed."""

    in_host: ClassVar[bool] = False
    """Whether nodes are threads of the host, and so must leave the process as it is."""

    transport: ClassVar[str] = "shm"
    """The transport that reaches its nodes, unless the user names another."""

    def open(
        self, nodes: int | Sequence[str] | None, secret: Any, timeout: float
    ) -> Sequence[Place] | None:
        """Takes the runtime's options, and gives each node's place, or None for this machine."""
        return None

    def warm_up(self, order: NodeOrder) -> None:  # noqa: B027 (most have no use for it)
        """Hears of an order that is likely to come, before `open`. It has no `settings` yet.

        A launcher may start a process now, which imports `entry` while the host gets ready.
        """

    @abstractmethod
    def launch(self, order: NodeOrder) -> NodeHandle:
        """Has `order.serve()` called at its place, for a new node or a replacement, at once."""

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Frees what `warm_up` and `open` took, even if they failed. Nodes were told to end."""
