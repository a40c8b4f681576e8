"""What must be the same on the host's machine and on a node's, and the check of that."""

import hashlib
import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

import granules
import granules_transports
from granules import GranulesError


@cache
def versions() -> dict[str, str]:
    """Pickled code crashes another Python, and numpy's pickles differ between major versions."""
    digest = hashlib.sha256()
    for package in granules, granules_transports:
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return {
        "Python": f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}",
        "Granules": f"{granules.__version__} (build {digest.hexdigest()[:8]})",
        # Not imported, as an MPI rank must first be told how many threads it may use.
        "numpy": f"{version('numpy').partition('.')[0]}.x",
    }


def require_same(node: str, theirs: Mapping[str, str]) -> None:
    for what, ours in versions().items():
        if theirs.get(what) != ours:
            raise GranulesError(
                f"{node} runs {what} {theirs.get(what)}, and this host {ours}: "
                "they must be the same"
            )
