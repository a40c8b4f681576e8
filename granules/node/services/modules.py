"""Importing the host's own modules, on a node that does not have them."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

from granules.node.links import Links
from granules.wire.frames import FETCH, HOST, SOURCE, Frame

if TYPE_CHECKING:
    from concurrent.futures import Future


class HostModules:
    """A finder and loader. A spec comes from the host's list, and the source only on import."""

    def __init__(self, links: Links) -> None:
        self.links = links
        links.on(SOURCE, self._on_source)
        self.offered: dict[str, tuple[str | None, bool]] = {}
        self.sources: dict[str, Future[bytes | None]] = {}

    def offer(self, modules: Mapping[str, tuple[str | None, bool]]) -> None:
        self.offered.update(modules)
        if modules and self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def _on_source(self, frame: Frame, _: Sequence[Any]) -> None:
        self.sources[frame[1]].set_result(frame[2])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.offered:
            return None
        file, is_package = self.offered[name]
        if not self.links.settings.remote and (found := PathFinder.find_spec(name, path)):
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
        if self.offered[name][0] is None:
            return ""
        from concurrent.futures import Future

        if (future := self.sources.get(name)) is None:
            future = self.sources[name] = Future()
            with self.links.lock:
                self.links.post(HOST, (FETCH, name))
        if (source := future.result()) is None:
            del self.sources[name]
            raise ImportError(f"the host cannot read {self.offered[name][0]}", name=name)
        return importlib.util.decode_source(source)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        code = compile(
            self.get_source(name), self.offered[name][0] or name, "exec", dont_inherit=True
        )
        exec(code, module.__dict__)
