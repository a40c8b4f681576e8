"""The application's own modules, which the host serves to nodes that lack them.

They are those beside the script, and those loaded from anywhere but Python's own folders and the
installed packages. A node is told their names, and is sent one only when it imports it.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Final

from granules.host.cluster.members import Cluster
from granules.wire.frames import FETCH, SOURCE, Frame

MOST_MODULES: Final = 20_000
_OURS: Final = ("__main__", "granules", "granules_apps", "granules_plugins", "granules_transports")

Module = tuple[str | None, bool]
"""Its file, which a namespace package lacks, and whether it is a package."""


@cache
def _installed() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(os.path.join(folder, "") for folder in folders)


class Modules:
    def __init__(self, cluster: Cluster, remote: bool) -> None:
        self._cluster, self._remote = cluster, remote
        self._offered: dict[str, Module] = {}
        self._seen: set[str] = set()
        cluster.handlers[FETCH] = self._on_fetch

    def offer(self) -> dict[str, Module]:
        """Nodes on this machine can find most for themselves."""
        offered, remote = self._offered, self._remote
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            spec = (
                vars(module).get("__spec__") if _is_plain(module := sys.modules.get(name)) else None
            )
            file = getattr(spec, "origin", None) or ""
            if file.endswith(".py") and _is_own(name, file):
                offered[name] = file, file.endswith("__init__.py")
                if remote and file.endswith("__init__.py"):
                    offered.update(islice(_inside(Path(file).parent, f"{name}."), MOST_MODULES))
                while "." in name:
                    offered.setdefault(name := name.rpartition(".")[0], (None, True))
            elif remote and not file and (inside := _in_namespace(name, spec)):
                offered.update(inside)
                offered[name] = None, True
        if remote and sys.path and not os.path.join(sys.path[0], "").startswith(_installed()):
            beside = _inside(Path(sys.path[0]).absolute(), "")
            offered.update(islice(beside, MOST_MODULES))
        return dict(offered)

    def _on_fetch(self, rank: int, frame: Frame, _: Sequence[Any]) -> None:
        source = None
        with suppress(OSError):
            if file := self._offered.get(frame[1], (None,))[0]:
                source = Path(file).read_bytes()
        self._cluster.send(rank, (SOURCE, frame[1], source))


def _is_plain(module: object) -> bool:
    return type(module) is type(sys)  # looking at a lazy one would load it


def _is_own(name: str, file: str) -> bool:
    if name.partition(".")[0] in _OURS or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not file.startswith(_installed()) and "-packages" + os.sep not in file


def _in_namespace(name: str, spec: object) -> list[tuple[str, Module]]:
    """The modules of a package that has no `__init__.py`."""
    with suppress(KeyError):  # its parent has been unloaded
        folders = getattr(spec, "submodule_search_locations", None) or ()
        return [m for f in folders for m in islice(_inside(Path(f), f"{name}."), MOST_MODULES)]
    return []


def _inside(folder: Path, prefix: str) -> Iterator[tuple[str, Module]]:
    with suppress(OSError):
        for entry in folder.iterdir():
            name = prefix + entry.stem
            if not entry.stem.isidentifier() or not _is_own(name, str(entry)):
                continue
            if entry.suffix == ".py" and entry.stem != "__init__":
                yield name, (str(entry), False)
            elif not entry.suffix and os.path.isfile(entry / "__init__.py"):
                yield name, (str(entry / "__init__.py"), True)
                if not entry.is_symlink():
                    yield from _inside(entry, f"{name}.")
