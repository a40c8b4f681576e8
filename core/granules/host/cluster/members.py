"""The nodes of a runtime: launching them, asking them, and noticing that one is lost.

The methods are called with the cluster's lock held, but for those that wait.
"""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Final

from granules.host.cluster.answers import Answer, own, settle
from granules.host.cluster.environment import node_order
from granules.host.cluster.pump import Pump
from granules.model.errors import GranulesError, NodeLost
from granules.plugin.launcher import Launcher, NodeHandle
from granules.wire.code import Pickler
from granules.wire.codec import attach, by_value, encode
from granules.wire.protocol import frames
from granules.wire.protocol.failure import Failure
from granules.wire.protocol.frames import HOST, Frame, pack, unpack
from granules.wire.protocol.plan import Settings

BEAT = 1.0  # not `Final`: tests lower it
START_TIMEOUT: Final = 120.0
DYING: Final = 0.2
"""Seconds for which a node's links may be closed before it can be asked how it ended."""

Handler = Callable[[int, Frame, Sequence[Any]], None]
Callback = Callable[[Any, GranulesError | Failure | None], None]
"""Takes an encoded answer, or else why there is none. It is called with the lock held."""


class Peer:
    """One life of one node. A replacement has the same number and a new rank."""

    def __init__(self, settings: Settings, handle: NodeHandle) -> None:
        self.number, self.rank, self.handle = settings.number, settings.rank, handle
        self.settings = settings
        self.island = self.rank
        self.called = self.dying = False
        self.awaited = True  # a further try, after one that failed, keeps nobody waiting
        self.address: bytes | None = None
        self.launched = monotonic()
        self.silent_beats = self.heard = self.thanked = 0
        self.cpu_time: float | None = None
        self.silent_since = inf  # when it was first asked something after its last frame

    def silence(self) -> float:
        return max(monotonic() - self.silent_since, 0.0)

    def __str__(self) -> str:
        return self.settings.name + (f" (pid {self.handle.pid})" if self.handle.pid else "")


class Cluster(Pump):
    def __init__(
        self, launcher: Launcher, settings: Sequence[Settings], node_timeout: float
    ) -> None:
        super().__init__(settings[0].transport(HOST))
        self.launcher, self.settings, self.node_timeout = launcher, list(settings), node_timeout
        self.peers: dict[int, Peer] = {}  # by rank
        self.nodes: list[Peer | NodeLost | None] = [None] * len(settings)  # an error: did not start
        self.asks: dict[int, tuple[int, Callback]] = {}
        self.waiters: set[Callable[[], None]] = set()  # each is told once that the nodes changed
        self.ranks, self.tickets = count(1), count()
        self.beating = self.closed = self.was_whole = False
        self.handlers: dict[int, Handler] = {
            frames.HELLO: self._on_hello,
            frames.ANSWER: self._on_answer,
            frames.RETURNED: lambda rank, frame, _: self.answer(frame[1], NotImplemented, None),
            frames.SUSPECT: self._on_suspect,
        }
        self.on_joined: list[Callable[[int], None]] = []
        self.on_lost: list[Callable[[int, NodeLost], None]] = []
        self.islands: dict[object, int] = {}
        self.has_work: Callable[[], bool] = lambda: False

    def start(self) -> None:
        """Has the nodes launched, without waiting for that."""
        self.chores.extend(partial(self._launch, number) for number in range(len(self.nodes)))
        super().start()

    def ready(self) -> list[int]:
        """Waits for the nodes, and returns their ranks. Once all have been up, some will do."""
        self.check_may_wait()
        if any(isinstance(node, NodeLost) for node in self.nodes):
            self.do(self._try_again)
        with self.lock:
            self.lock.wait_for(self._ranks_if_ready)
            return self._ranks_if_ready()

    def _ranks_if_ready(self) -> list[int]:
        self.check_open()
        lost = [node for node in self.nodes if isinstance(node, NodeLost)]
        if lost and (not self.was_whole or len(lost) == len(self.nodes)):
            raise NodeLost(*lost[0].args)
        peers = [node for node in self.nodes if isinstance(node, Peer)]
        if None in self.nodes or any(p.dying or (p.awaited and not p.address) for p in peers):
            return []
        up = [peer.rank for peer in peers if peer.address]
        self.was_whole |= bool(up)
        return up

    def send(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None:
        if (peer := self.peers.get(rank)) and peer.address:
            self.transport.send(rank, pack(frame), buffers)

    def expect(self, rank: int, callback: Callback, ticket: int) -> None:
        """Has `callback` called once: with the answer to `ticket`, or when none can come."""
        self.asks[ticket] = rank, callback
        if rank in self.peers:
            self.keep_watch()
        else:
            self.answer(ticket, None, NodeLost("a node was lost a moment ago"))

    def answer(self, ticket: int, result: Any, error: GranulesError | Failure | None) -> None:
        if asked := self.asks.pop(ticket, None):
            asked[1](result, error)

    def future(self, own: bool = False) -> Future[Any]:
        """For an answer that cannot be cancelled."""
        future: Future[Any] = Answer(self, own)
        future.set_running_or_notify_cancel()
        return future

    def question(
        self, rank: int, then: Callable[[int], object] = id, future: Future[Any] | None = None
    ) -> tuple[int, Future[Any]]:
        """A ticket for a question to a node, and the future of its answer."""
        self.check_open()
        ticket, future = next(self.tickets), future or self.future()

        def callback(result: Any, error: GranulesError | Failure | None) -> None:
            then(ticket)
            self.later(partial(settle, future, result, error))

        self.expect(rank, callback, ticket)
        return ticket, future

    def ask(self, orders: Sequence[tuple[int, object]]) -> list[Any]:
        """Gives each rank its order. It waits for all the answers, even if one is an error."""
        self.check_may_wait()

        def put(rank: int, encoded: Any, _: int, buffers: Sequence[Any]) -> Future[Any]:
            ticket, future = self.question(rank)
            self.send(rank, (frames.ASK, ticket, encoded), buffers)
            return future

        futures = [self.do(partial(put, rank, *encode(order, by_value))) for rank, order in orders]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]

    def keep_watch(self) -> None:
        """Starts the heartbeat. It stops by itself when nothing depends on the nodes."""
        if not self.beating:
            self.beating = True
            self.at(monotonic() + BEAT, self._beat)

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.catch_up()
            for rank in self.peers:
                self.send(rank, (frames.QUIT,))
            peers = list(self.peers.values())
            self._shut(GranulesError("the Runtime was closed"))
            self.transport.wake()
        self.join()
        deadline = monotonic() + 1
        for peer in peers:
            peer.handle.end(max(deadline - monotonic(), 0) if peer.address else 0)

    def _shut(self, error: GranulesError) -> None:
        self.closed = True
        self.peers.clear()
        for ticket in list(self.asks):
            self.answer(ticket, None, error)
        self._nodes_changed()

    def _nodes_changed(self) -> None:
        self.lock.notify_all()
        waiters, self.waiters = self.waiters, set()
        for tell in waiters:
            tell()

    def break_down(self, error: BaseException) -> None:
        for peer in list(self.peers.values()):
            self.later(partial(peer.handle.end, 0))
            for tell in self.on_lost:
                tell(peer.rank, NodeLost(f"the host lost touch with {peer}: {error!r}"))
        self._shut(NodeLost(f"the host lost touch with its nodes: {error!r}"))

    def receive(self) -> None:
        for rank, data, buffers in self.transport.poll():
            if (peer := self.peers.get(rank)) is None or peer.dying:
                continue
            if data is None:
                self.lose(rank, "closed its link")
            else:
                peer.silent_beats, peer.silent_since = 0, inf
                frame = unpack(data)
                self.handlers[frame[0]](rank, frame, buffers)

    def _try_again(self) -> None:
        for number, node in enumerate(self.nodes):
            if isinstance(node, NodeLost) and self.was_whole:
                self._replace(number, awaited=False)

    def _replace(self, number: int, awaited: bool = True) -> None:
        self.nodes[number] = None
        self.later(partial(self._launch, number, awaited))

    def _launch(self, number: int, awaited: bool = True) -> None:
        """It is one of the pump's chores, so the node is known before any frame of its is read."""
        if self.closed:
            return
        rank = next(self.ranks)
        settings = self.settings[number]._replace(rank=rank)
        if not settings.remote:
            settings = settings._replace(host=self.transport.address)
        try:
            order = node_order(number, settings.cores, _dumps(settings))
            handle = self.launcher.launch(order)
        except Exception as error:
            with self.lock:
                self.nodes[number] = NodeLost(f"{settings.name} could not be launched: {error}")
                self._nodes_changed()
            return
        with self.lock:
            if not self.closed:
                peer = self.nodes[number] = self.peers[rank] = Peer(settings, handle)
                peer.awaited = awaited
                self.at(monotonic() + 0.02, partial(self._watch_start, peer))
                self._nodes_changed()
                return
        handle.end(0)

    def _watch_start(self, peer: Peer) -> None:
        if peer.address is None and peer.rank in self.peers:
            if peer.handle.ended() or monotonic() > peer.launched + START_TIMEOUT:
                self.lose(peer.rank, f"did not answer in {START_TIMEOUT:.0f} s")
                return
            if peer.handle.address is not None and not peer.called:
                peer.called = True
                self.transport.connect(peer.rank, peer.handle.address)
                self.transport.send(peer.rank, pack((frames.GREET,)))
            self.at(monotonic() + 0.02, partial(self._watch_start, peer))

    def _on_suspect(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        self.lose(frame[1], f"could not be reached from {self.peers[rank]}")

    def _on_hello(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        peer = self.peers[rank]
        peer.address = frame[1]
        if machine := peer.handle.placed_on:
            peer.settings = self.settings[peer.number] = peer.settings._replace(machine=machine)
        address = pickle.loads(frame[1])
        self.transport.connect(rank, address)
        board = self.transport.board(address)
        peer.island = (
            self.islands.setdefault((peer.settings.machine, board), rank)
            if board is not None
            else rank
        )
        known = {r: pickle.loads(p.address) for r, p in self.peers.items() if p.address}
        for other in known:
            news = known if other == rank else {rank: address}
            self.send(other, (frames.PEERS, pickle.dumps(news)))
        for tell in self.on_joined:
            tell(rank)
        self._nodes_changed()

    def _on_answer(self, rank: int, frame: Frame, buffers: Sequence[Any]) -> None:
        _, ticket, succeeded, result = frame
        if succeeded:
            self.answer(ticket, attach(result, own(buffers)), None)
        else:
            self.answer(ticket, None, result)

    def _beat(self) -> None:
        """Pings the nodes. Silence is counted in beats, so a host that was paused blames no one."""
        self.beating = False
        for peer in [peer for peer in self.peers.values() if peer.address]:
            if peer.silent_beats:  # it may be computing in C, where it cannot answer
                before, peer.cpu_time = peer.cpu_time, peer.handle.cpu_time()
                if peer.cpu_time is None or peer.cpu_time != before:
                    peer.silent_beats = 0
            if peer.handle.ended() or peer.silent_beats * BEAT >= self.node_timeout:
                self.lose(peer.rank, f"was silent and idle for {self.node_timeout:g} s")
            else:
                peer.silent_beats += 1
                peer.silent_since = min(peer.silent_since, monotonic())
                self.send(peer.rank, (frames.PING,))
        if self.asks or self.has_work():
            self.keep_watch()

    def lose(self, rank: int, symptom: str) -> None:
        if (peer := self.peers.get(rank)) and not peer.dying:
            peer.dying = True
            self._bury(peer, symptom, monotonic() + DYING)

    def _bury(self, peer: Peer, symptom: str, deadline: float) -> None:
        if not peer.handle.ended() and monotonic() < deadline:
            self.at(monotonic() + 0.001, partial(self._bury, peer, symptom, deadline))
            return
        del self.peers[rank := peer.rank]
        when = "" if peer.address else " while it was starting"
        error = NodeLost(f"{peer} {peer.handle.ended() or symptom}{when}")
        self.later(partial(peer.handle.end, 0))
        for ticket in [ticket for ticket, (asked, _) in self.asks.items() if asked == rank]:
            self.answer(ticket, None, NodeLost(*error.args))
        for tell in self.on_lost:
            tell(rank, error)
        if peer.address:
            self._replace(peer.number)
        else:  # it would only fail again: the next submit tries once more
            self.nodes[peer.number] = error
            if self.was_whole:
                self.later(partial(logging.getLogger("granules").warning, "%s", error))
        self._nodes_changed()


def _dumps(value: Any) -> bytes:
    return Pickler().dumps(value)
