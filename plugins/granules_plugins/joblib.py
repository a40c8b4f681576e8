"""Importing this gives joblib, and so scikit-learn, `backend="granules"`."""

from __future__ import annotations

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

from granules import GranulesError, Runtime, usable_cores
from granules.plugin import system

try:
    from joblib import ParallelBackendBase, register_parallel_backend
    from joblib.parallel import AutoBatchingMixin, FallbackToBackend, SequentialBackend
except ImportError as error:
    raise GranulesError('this backend needs joblib: pip install "granules[joblib]"') from error


class _Runtimes:
    """The backend's own runtimes, by their number of nodes. The last one used stays warm."""

    def __init__(self) -> None:
        self.reset()
        system.after_fork(self.reset)

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.by_size: dict[int, Runtime] = {}
        self.users = Counter[int]()

    def take(self, size: int) -> Runtime:
        with self.lock:
            for other in [n for n in self.by_size if n != size and not self.users[n]]:
                self.by_size.pop(other).close()
            if size not in self.by_size:
                self.by_size[size] = Runtime(nodes=size, threads=1)
            self.users[size] += 1
            return self.by_size[size]

    def give_back(self, size: int, busy: bool) -> None:
        """One that is `busy` with calls that nobody wants is closed, unless others use it."""
        with self.lock:
            self.users[size] -= 1
            unwanted = self.by_size.pop(size) if busy and not self.users[size] else None
        if unwanted is not None:
            log = logging.getLogger("granules")
            log.addFilter(quiet := lambda record: "closed before" not in str(record.msg))
            try:  # with no warning of the calls that it ends
                unwanted.close()
            finally:
                log.removeFilter(quiet)


_own = _Runtimes()


class _Throttle:
    """Passes calls on to an executor, at most `limit` at a time."""

    def __init__(self, executor: Executor, limit: float) -> None:
        self.executor, self.limit = executor, limit
        self.lock = threading.RLock()
        self.waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.out: set[Future[Any]] = set()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        self.waiting.append((call, future := Future[Any]()))
        self._pass_on()
        return future

    def close(self) -> bool:
        """Cancels the calls that have not started, and says whether any still runs."""
        with self.lock:
            self.waiting.clear()
            self.limit = 0
        self.executor.shutdown(wait=False, cancel_futures=True)
        return bool(self.out)

    def _pass_on(self) -> None:
        while True:
            with self.lock:
                if not self.waiting or len(self.out) >= self.limit:
                    return
                call, future = self.waiting.popleft()
                self.out.add(future)
            try:
                self.executor.submit(call).add_done_callback(partial(self._ended, future))
            except (GranulesError, RuntimeError) as error:  # the runtime has been closed
                self.out.discard(future)
                future.set_exception(error)

    def _ended(self, future: Future[Any], sent: Future[Any]) -> None:
        self.out.discard(future)
        if self.limit:
            self._pass_on()
            error = sent.exception()
            future.set_result(sent.result()) if error is None else future.set_exception(error)


class GranulesBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's calls on `runtime`, or else on one of its own with a node for each job."""

    supports_retrieve_callback = True

    def __init__(self, runtime: Runtime | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.runtime, self._lock = runtime, threading.RLock()
        self._calls: _Throttle | None = None
        self._setup: dict[str, Any] = {}
        self._size = self._users = 0  # each `Parallel` in a `parallel_config` block has this object
        if runtime is not None:
            self.default_n_jobs = -1

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0: pass a count, or -1 for all cores")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        return max((self.runtime.cores if self.runtime else usable_cores()) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel, size = parallel, self.effective_n_jobs(n_jobs)
        if size == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options = self.backend_kwargs | options
        setup = {name: options[name] for name in ("initializer", "initargs") if name in options}
        with self._lock:
            if self._calls is None:
                runtime = self.runtime or _own.take(size)
                limit = size if self.runtime and size < runtime.cores else float("inf")
                self._size, self._calls = size, _Throttle(runtime.executor(**setup), limit)
                self._setup = setup
            elif any(value is not self._setup.get(name) for name, value in setup.items()):
                raise ValueError(
                    "another Parallel is open in this parallel_config block, with other "
                    "initializer or initargs: give each a block of its own"
                )
            self._users += 1
        return size

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        assert self._calls is not None
        future = self._calls.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        with self._lock:
            self._users = max(self._users - 1, 0)
            if self._users:
                return
            calls, self._calls = self._calls, None
        if calls is not None:
            busy = calls.close()
            if self.runtime is None:
                _own.give_back(self._size, busy)
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if ensure_ready:  # or else joblib terminates it next
            self.terminate()
            self.configure(self.parallel.n_jobs, self.parallel, **self._setup)


register_parallel_backend("granules", GranulesBackend)
