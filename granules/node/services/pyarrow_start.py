"""Keeps pyarrow from deadlocking a node that has no GIL.

On its first conversion pyarrow imports pandas, under a lock that Python does not know. Without the
GIL that import stops all threads, and one that waits for the lock never stops. So the conversion is
made as the last step of importing pyarrow, for which other threads wait in the usual way.
"""

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        with suppress(Exception):  # a broken pandas shows when it is used
            module.array([0])


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "pyarrow" else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def guard_pyarrow() -> None:
    sys.meta_path.insert(0, _Finder())
