"""Importing the host's own modules, on a node that does not have them as the host does."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from granules.node.links import Links
from granules.wire.code import retire
from granules.wire.protocol.frames import FETCH, HOST, SOURCE, Frame
from granules.wire.protocol.plan import Module

if TYPE_CHECKING:
    from concurrent.futures import Future


class HostModules:
    """A finder and loader. A spec comes from the host's list, and the source only on import."""

    def __init__(self, links: Links) -> None:
        self.links = links
        links.on(SOURCE, self._on_source)
        self.offered: dict[str, Module] = {}
        self.sources: dict[str, Future[bytes | None]] = {}
        self.asked: dict[str, list[Future[bytes | None]]] = {}
        self.reloaded: set[str] = set()  # whose cached bytecode may be of the same second and size

    def offer(self, modules: Mapping[str, Module]) -> None:
        """A job that recovers offers the versions of its submit, which may be out of date."""
        changed = set()
        for name, module in modules.items():
            known = self.offered.setdefault(name, module)
            if module.version > known.version:
                self.offered[name] = module
                self.sources.pop(name, None)
                if known.version:
                    changed.add(name)
        self.reloaded |= changed
        self._forget(changed, max((modules[name].version for name in changed), default=0))
        if modules and self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def _forget(self, names: set[str], version: int) -> None:
        """Has modules imported afresh, and those that use them. Running jobs keep the old ones."""
        while names := names & sys.modules.keys():
            for name in names:
                retire(sys.modules.pop(name), version)
            names = {name for name in list(self.offered) if _depends(name, names)}

    def _on_source(self, frame: Frame, _: Sequence[Any]) -> None:
        self.asked[frame[1]].pop(0).set_result(frame[2])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.offered:
            return None
        file, is_package, _, stamp = self.offered[name]
        if not self.links.settings.remote and name not in self.reloaded:
            found = PathFinder.find_spec(name, path)
            if found and (stamp is None or (found.origin == file and _stamp(file) == stamp)):
                return found
        spec = ModuleSpec(name, self, origin=file, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = file is not None
        if is_package:  # where the files are shared, or the package installed, the rest is there
            installed = PathFinder.find_spec(name, path)
            spec.submodule_search_locations = [
                *([os.path.dirname(file)] if file else []),
                *((installed and installed.submodule_search_locations) or []),
            ]
        return spec

    def get_source(self, name: str) -> str:
        if self.offered[name].file is None:
            return ""
        from concurrent.futures import Future

        if (future := self.sources.get(name)) is None:
            future = self.sources[name] = Future()
            with self.links.lock:
                self.asked.setdefault(name, []).append(future)
                self.links.post(HOST, (FETCH, name))
        if (source := future.result()) is None:
            self.sources.pop(name, None)
            raise ImportError(f"the host cannot read {self.offered[name].file}", name=name)
        return importlib.util.decode_source(source)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        code = compile(
            self.get_source(name), self.offered[name].file or name, "exec", dont_inherit=True
        )
        exec(code, module.__dict__)


def _stamp(file: str | None) -> tuple[int, int] | None:
    try:
        status = os.stat(file or "")
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _depends(name: str, others: set[str]) -> bool:
    """Whether a loaded module lies in one of the others, or holds one or something from it."""
    if name not in sys.modules:
        return False
    return name.rpartition(".")[0] in others or any(
        _home(value) in others for value in list(vars(sys.modules[name]).values())
    )


def _home(value: Any) -> object:
    if type(value) is ModuleType:
        return vars(value).get("__name__")
    return (value if issubclass(type(value), type | FunctionType) else type(value)).__module__
