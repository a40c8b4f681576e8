"""Names what PyInstaller cannot see: late imports, plugins, and the dashboard's files."""

import ast
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import entry_points
from pathlib import Path

from PyInstaller.utils.hooks import (
    collect_data_files,
    collect_entry_point,
    collect_submodules,
    get_package_paths,
)

from granules_plugins.datasets.packing import PACKINGS

# Ray and MPI start a Python, which a frozen program lacks. The rest would bring in tools.
_LEFT_OUT = (
    "granules.testing",
    "granules_plugins.joblib",
    "granules_plugins.pyinstaller",
    "granules_transports.mpi",
    "granules_transports.ray",
)


def _is_wanted(module: str) -> bool:
    return not any(f"{module}.".startswith(f"{name}.") for name in _LEFT_OUT)


def _imports_of_compiled(package: str) -> Iterator[str]:
    """PyInstaller cannot look inside a compiled module, but its source lies beside it."""
    for source in Path(get_package_paths(package)[1]).rglob("*.py"):
        if source.with_suffix(EXTENSION_SUFFIXES[0]).exists():
            for node in ast.walk(ast.parse(source.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module


datas, hiddenimports = collect_entry_point("granules")
datas += collect_data_files("granules", includes=["host/dashboard/page/*"])
hiddenimports += ["faulthandler", "numpy.random", *PACKINGS.values()]
for _late in "attr", "attrs", "msgspec":  # they import their own parts by name
    hiddenimports += collect_submodules(_late)

# A plugin names its classes in strings, so its whole package is taken.
_plugins = {point.module.partition(".")[0] for point in entry_points(group="granules")}
for _package in sorted({"granules", *_plugins}):
    hiddenimports += [*collect_submodules(_package, _is_wanted), *_imports_of_compiled(_package)]
