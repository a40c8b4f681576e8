"""Keeps pyarrow from deadlocking a node that has no GIL.

On its first conversion pyarrow imports pandas, under a lock that Python does not know. Without the
GIL that import stops all threads, and one that waits for the lock never stops. So the conversion is
made as the last step of importing pyarrow, for which other threads wait in the usual way. If the
host has imported it already, a node in the host makes the conversion as it starts.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_converting = threading.Lock()


def _convert(pyarrow: Any) -> None:
    with _converting, suppress(Exception):  # a broken pandas shows when it is used
        pyarrow.array([0])


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if "pandas" not in sys.modules:  # half imported, it would count as missing for good
            _convert(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "pyarrow" else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


@contextmanager
def pyarrow_guarded() -> Iterator[None]:
    sys.meta_path.insert(0, finder := _Finder())
    try:
        if "pyarrow" in sys.modules:
            _convert(sys.modules["pyarrow"])
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)
