"""Importing a package's public names when they are first used."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def late_names(package: dict[str, object], homes: dict[str, str]) -> "Callable[[str], object]":
    """A `__getattr__` for the package that has these globals.

    `homes` has the names that each module of `granules` gives. Any other public name is a module
    of the package itself.
    """
    modules = {name: f"granules.{home}" for home, names in homes.items() for name in names.split()}

    def find(name: str) -> object:
        if name in modules:
            __import__(modules[name])
            package[name] = getattr(sys.modules[modules[name]], name)
        elif name in package["__all__"]:  # type: ignore[operator]
            __import__(f"{package['__name__']}.{name}")
        else:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        return package[name]

    return find
