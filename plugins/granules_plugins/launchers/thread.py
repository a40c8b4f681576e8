"""The `thread` launcher: a node is a thread of the host."""

import threading

from granules.plugin import Launcher, NodeHandle, NodeOrder


class ThreadLauncher(Launcher):
    in_host = True

    def launch(self, order: NodeOrder) -> NodeHandle:
        return _Thread(order)


class _Thread(NodeHandle):
    def __init__(self, order: NodeOrder) -> None:
        name = f"granules-node-{order.number}"
        self._thread = threading.Thread(target=order.serve, name=name, daemon=True)
        self._thread.start()

    def ended(self) -> str | None:
        return None if self._thread.is_alive() else "stopped"

    def end(self, patience: float) -> None:
        self._thread.join(patience)
