"""The host's calls and wakes of a job with checkpoints, which must outlast a loss once they return.

A call's answer waits for a checkpoint. While a long round puts that off, the call is logged in the
folder instead, as a wake always is, and a recovery makes it again. The log is a series of pickles
of the job's identity, a number and a request: a frozen stage, index, method, arguments and,
since format 3, key. A checkpoint has its own copies of those that it lacks, as an upgrade may have
changed their stages' numbers.

Methods hold the cluster's lock, but for those that say otherwise.
"""

import io
import pickle
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from granules.host.cluster.members import Cluster
from granules.host.recovery.store import Store
from granules.model.errors import CheckpointError, GranulesError
from granules.wire.saved import load
from granules.wire.threads import start_afresh


class Answer(NamedTuple):
    request: bytes
    future: Future[Any]
    value: Any


class HeldCalls:
    def __init__(
        self, cluster: Cluster, store: Store, identity: str, names: dict[str, Any]
    ) -> None:
        """It is called without the lock."""
        self.cluster, self.store, self.identity, self.names = cluster, store, identity, names
        self.waiting: list[Answer] = []
        self.logged: dict[int, bytes] = {}
        self.unserved: set[int] = set()  # logged, and not yet in the tasks' state
        self.next = self.length = 0
        file = io.BytesIO(store.recall("calls"))
        with suppress(EOFError, pickle.UnpicklingError):  # its end, or a record cut short
            while True:
                owner, number, request = pickle.load(file)
                self.length = file.tell()
                if owner == identity:
                    self.logged[number] = request

    def settle(self, cut: tuple[int, list[int]], requests: Mapping[int, bytes]) -> dict[int, bytes]:
        """Gives the requests that a checkpoint lacks. It is called without the lock."""
        with self.cluster.lock:
            self.logged |= requests
            self.forget(cut)
            self.next = max([self.next, cut[0], *(number + 1 for number in self.logged)])
            self.unserved = set(self.logged)
            return dict(self.logged)

    def restore(self, cut: tuple[int, list[int]], requests: Mapping[int, bytes]) -> dict[int, Any]:
        """As `settle`, and opens them."""
        logged = self.settle(cut, requests)
        return {number: load((request, ()), self.names) for number, request in logged.items()}

    def log(self, request: bytes) -> int:
        record = pickle.dumps((self.identity, self.next, request), 5)
        try:
            self.store.extend("calls", self.length, record)
        except OSError as error:
            raise CheckpointError(
                f"{self.store.folder} cannot be written: {error.strerror}"
            ) from None
        self.logged[self.next] = request
        self.length, self.next = self.length + len(record), self.next + 1
        return self.next - 1

    def cut(self) -> tuple[list[Answer], tuple[int, list[int]]]:
        """The answers that belong to a checkpoint, and what it must say of the log."""
        answers, self.waiting = self.waiting, []
        return answers, (self.next, sorted(self.unserved))

    def lacking(self) -> dict[int, bytes]:
        return {number: self.logged[number] for number in self.unserved & self.logged.keys()}

    def forget(self, cut: tuple[int, list[int]]) -> bool:
        """Drops from the log what a checkpoint holds, and says whether there was any."""
        unserved = set(cut[1])
        kept = {n: request for n, request in self.logged.items() if n >= cut[0] or n in unserved}
        if len(kept) == len(self.logged):
            return False
        self.logged = kept
        data = b"".join(pickle.dumps((self.identity, *item), 5) for item in kept.items())
        with suppress(OSError):  # the checkpoint says which to pass over
            self.store.remember("calls", data, durable=False)
            self.length = len(data)
        return True

    def release(self, answers: list[Answer]) -> None:
        for _, future, value in answers:
            self._settle(partial(future.set_result, value))

    def release_by_log(self) -> None:
        for answer in self.cut()[0]:
            try:
                self.log(answer.request)
            except CheckpointError as error:
                self._settle(partial(answer.future.set_exception, error))
            else:
                self.release([answer])

    def refuse(self, error: GranulesError) -> None:
        for answer in self.cut()[0]:
            self._settle(partial(answer.future.set_exception, type(error)(*error.args)))

    def _settle(self, settle: partial[None]) -> None:
        """That runs the user's callbacks, so the pump does it, for as long as there is one."""
        if self.cluster.closed:
            start_afresh(threading.Thread(target=settle, name="granules-answer", daemon=True))
        else:
            self.cluster.later(settle)
