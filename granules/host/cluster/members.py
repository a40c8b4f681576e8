"""The host's end of the transport, and the nodes behind it.

One thread, the pump, receives every frame and keeps the time. Other threads send for themselves.
One lock guards it all. The pump runs none of the user's code under that lock, and decodes no value.
"""

from __future__ import annotations

import logging
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Final

from granules.kernel.timers import Timers
from granules.model.errors import GranulesError, NodeLost, TaskError
from granules.plugin.launcher import Launcher, NodeHandle, NodeOrder
from granules.plugin.transport import Transport
from granules.wire import frames
from granules.wire.code import Pickler
from granules.wire.codec import attach, by_value, copy, decode, encode
from granules.wire.failure import Failure, revive
from granules.wire.frames import HOST, Frame, pack, unpack
from granules.wire.plan import Settings
from granules.wire.threads import start_afresh

BEAT: Final = 1.0
NODE_MAIN: Final = "granules.node.main:serve"
START_TIMEOUT: Final = 120.0

Handler = Callable[[int, Frame, Sequence[Any]], None]
Callback = Callable[[Any, GranulesError | Failure | None], None]
"""Takes an encoded answer, or else why there is none. It is called with the lock held."""


class Peer:
    """One life of one node. A replacement has the same number and a new rank."""

    def __init__(self, settings: Settings, handle: NodeHandle) -> None:
        self.number, self.rank, self.handle = settings.number, settings.rank, handle
        self.settings = settings
        self.called = False
        self.awaited = True  # a further try, after one that failed, keeps nobody waiting
        self.address: bytes | None = None
        self.launched = monotonic()
        self.silent_beats = self.heard = self.thanked = 0
        self.cpu_time: float | None = None

    def __str__(self) -> str:
        return self.settings.name + (f" (pid {self.handle.pid})" if self.handle.pid else "")


class Cluster:
    def __init__(
        self, launcher: Launcher, settings: Sequence[Settings], node_timeout: float
    ) -> None:
        self.launcher, self.settings, self.node_timeout = launcher, list(settings), node_timeout
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.transport: Transport = settings[0].transport(HOST)
        self.timers = Timers()
        self.peers: dict[int, Peer] = {}  # by rank
        self.nodes: list[Peer | NodeLost | None] = [None] * len(settings)  # an error: did not start
        self.asks: dict[int, tuple[int, Callback]] = {}
        self.waiters: set[Callable[[], None]] = set()  # each is told once that the nodes changed
        self.chores: deque[Callable[[], object]] = deque()  # for the pump, without the lock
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
        self.has_work: Callable[[], bool] = lambda: False
        self.pump = threading.Thread(target=self._pump, name="granules-host", daemon=True)

    def start(self) -> None:
        """Has the nodes launched, without waiting for that."""
        for number in range(len(self.nodes)):
            self.timers.add(-inf, partial(self._launch, number))
        start_afresh(self.pump)

    def check(self) -> None:
        """Raises unless the runtime can be used. It comes before the lock, which a fork copies."""
        check_process(self.pid)

    def check_may_wait(self) -> None:
        self.check()
        if threading.get_ident() == self.pump.ident:
            raise GranulesError(
                "a future's callback or a log handler cannot wait for the Runtime, whose own "
                "thread runs it: hand the work to another thread"
            )

    def check_open(self) -> None:
        if self.closed:
            raise GranulesError("the Runtime is closed")

    def ready(self) -> list[int]:
        """Waits for the nodes, and returns their ranks. Once all have been up, some will do."""
        self.check_may_wait()
        with self.lock:
            self.check_open()
            for number, node in enumerate(self.nodes):
                if isinstance(node, NodeLost) and self.was_whole:
                    self._launch(number, awaited=False)
            while True:
                self.check_open()
                lost = [node for node in self.nodes if isinstance(node, NodeLost)]
                if lost and (not self.was_whole or len(lost) == len(self.nodes)):
                    raise NodeLost(*lost[0].args)
                peers = [node for node in self.nodes if isinstance(node, Peer)]
                up = [peer.rank for peer in peers if peer.address]
                if up and None not in self.nodes and all(p.address or not p.awaited for p in peers):
                    self.was_whole = True
                    return up
                self.changed.wait()

    def send(self, rank: int, frame: Frame, buffers: Sequence[Any] = ()) -> None:
        if (peer := self.peers.get(rank)) and peer.address:
            self.transport.send(rank, pack(frame), buffers)

    def at(self, when: float, call: Callable[[], None], owner: object = None) -> None:
        if when < self.timers.next and threading.current_thread() is not self.pump:
            self.transport.wake()
        self.timers.add(when, call, owner)

    def later(self, chore: Callable[[], object]) -> None:
        """Has the pump call `chore` without the lock. Any thread may ask, a finalizer too."""
        self.chores.append(chore)
        if threading.get_ident() != self.pump.ident:
            self.transport.wake()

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

    def question(self, rank: int, then: Callable[[int], object] = id) -> tuple[int, Future[Any]]:
        """A ticket for a question to a node, and the future of its answer."""
        self.check_open()
        ticket, future = next(self.tickets), Future[Any]()
        future.set_running_or_notify_cancel()

        def callback(result: Any, error: GranulesError | Failure | None) -> None:
            then(ticket)
            self.later(partial(settle, future, result, error))

        self.expect(rank, callback, ticket)
        return ticket, future

    def ask(self, orders: Sequence[tuple[int, object]]) -> list[Any]:
        """Gives each rank its order. It waits for all the answers, even if one is an error."""
        self.check_may_wait()
        futures = []
        for rank, order in orders:
            encoded, _, buffers = encode(order, by_value)
            with self.lock:
                ticket, future = self.question(rank)
                self.send(rank, (frames.ASK, ticket, encoded), buffers)
            futures.append(future)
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
            for rank in self.peers:
                self.send(rank, (frames.QUIT,))
            peers = list(self.peers.values())
            self._shut(GranulesError("the Runtime was closed"))
            self.transport.wake()
        if self.pump.ident and threading.current_thread() is not self.pump:
            self.pump.join()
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
        self.changed.notify_all()
        waiters, self.waiters = self.waiters, set()
        for tell in waiters:
            tell()

    def _pump(self) -> None:
        try:
            while not self.closed:
                wait = self.timers.next - monotonic()
                if not self.chores:
                    self.transport.wait(None if wait == inf else max(wait, 0))
                with self.lock:
                    self._receive()
                    if not self.closed:
                        self.timers.fire(monotonic())
                self._do_chores()
        except BaseException as error:  # a fault of the host or its transport: nobody may hang
            with self.lock:
                for peer in list(self.peers.values()):
                    self.chores.append(partial(peer.handle.end, 0))
                    for tell in self.on_lost:
                        tell(peer.rank, NodeLost(f"the host lost touch with {peer}: {error!r}"))
                self._shut(NodeLost(f"the host lost touch with its nodes: {error!r}"))
            raise
        finally:
            self._do_chores()
            with self.lock:
                self.transport.close()
            self._do_chores()  # `close` may have held the lock, and been adding its last ones

    def _do_chores(self) -> None:
        while self.chores:
            self.chores.popleft()()

    def _receive(self) -> None:
        for rank, data, buffers in self.transport.poll():
            if (peer := self.peers.get(rank)) is None:
                continue
            if data is None:
                self._lose(rank, "closed its link")
            else:
                peer.silent_beats = 0
                frame = unpack(data)
                self.handlers[frame[0]](rank, frame, buffers)

    def _launch(self, number: int, awaited: bool = True) -> None:
        rank = next(self.ranks)
        settings = self.settings[number]._replace(rank=rank)
        if not settings.remote:
            settings = settings._replace(host=self.transport.address)
        names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
        environment = dict.fromkeys(names, str(settings.cores))
        path = [os.path.abspath(entry) for entry in sys.path]
        try:
            order = NodeOrder(number, path, environment, _dumps(settings), NODE_MAIN)
            handle = self.launcher.launch(order)
        except Exception as error:
            self.nodes[number] = NodeLost(f"{settings.name} could not be launched: {error}")
            self._nodes_changed()
            return
        peer = self.nodes[number] = self.peers[rank] = Peer(settings, handle)
        peer.awaited = awaited
        self.at(monotonic() + 0.02, partial(self._watch_start, peer))

    def _watch_start(self, peer: Peer) -> None:
        if peer.address is None and peer.rank in self.peers:
            if peer.handle.ended() or monotonic() > peer.launched + START_TIMEOUT:
                self._lose(peer.rank, f"did not answer in {START_TIMEOUT:.0f} s")
                return
            if peer.handle.address is not None and not peer.called:
                peer.called = True
                self.transport.connect(peer.rank, peer.handle.address)
                self.transport.send(peer.rank, pack((frames.GREET,)))
            self.at(monotonic() + 0.02, partial(self._watch_start, peer))

    def _on_suspect(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        self._lose(frame[1], f"could not be reached from {self.peers[rank]}")

    def _on_hello(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        peer = self.peers[rank]
        peer.address = frame[1]
        if machine := peer.handle.placed_on:
            peer.settings = self.settings[peer.number] = peer.settings._replace(machine=machine)
        address = pickle.loads(frame[1])
        self.transport.connect(rank, address)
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
                self._lose(peer.rank, f"was silent and idle for {self.node_timeout:g} s")
            else:
                peer.silent_beats += 1
                self.send(peer.rank, (frames.PING,))
        if self.asks or self.has_work():
            self.keep_watch()

    def _lose(self, rank: int, symptom: str) -> None:
        if (peer := self.peers.pop(rank, None)) is None:
            return
        deadline = monotonic() + 0.2  # its links close a moment before it can be asked how it ended
        while not peer.handle.ended() and monotonic() < deadline:
            threading.Event().wait(0.001)
        when = "" if peer.address else " while it was starting"
        error = NodeLost(f"{peer} {peer.handle.ended() or symptom}{when}")
        peer.handle.end(0)
        for ticket in [ticket for ticket, (asked, _) in self.asks.items() if asked == rank]:
            self.answer(ticket, None, NodeLost(*error.args))
        for tell in self.on_lost:
            tell(rank, error)
        if peer.address:
            self._launch(peer.number)
        else:  # it would only fail again: the next submit tries once more
            self.nodes[peer.number] = error
            if self.was_whole:
                self.later(partial(logging.getLogger("granules").warning, "%s", error))
        self._nodes_changed()


def check_process(pid: int) -> None:
    if os.getpid() != pid:
        raise GranulesError(
            "this Runtime belongs to the process that forked this one: make a Runtime here"
        )


def own(buffers: Sequence[Any]) -> list[bytearray]:
    """Copies what a transport has lent: that could change under a fork of the application."""
    return [buffer if type(buffer) is bytearray else copy(buffer) for buffer in buffers]


def unpack_value(encoded: Any) -> Any:
    """Decodes what a node has sent for the application."""
    try:
        return decode(encoded)
    except Exception as error:
        raise GranulesError(
            f"a value from a node cannot be unpickled in the host: {type(error).__name__}: {error}"
        ) from error


def settle(
    future: Future[Any],
    result: Any,
    error: GranulesError | Failure | None,
    convert: Callable[[TaskError], BaseException] = lambda error: error,
) -> None:
    """Gives a future its answer. That runs the user's code, so the lock must not be held."""
    if error is not None:
        future.set_exception(error if isinstance(error, GranulesError) else convert(revive(error)))
        return
    try:
        value = unpack_value(result)
    except Exception as cause:
        future.set_exception(cause)
    else:
        future.set_result(value)


def _dumps(value: Any) -> bytes:
    return Pickler().dumps(value)
