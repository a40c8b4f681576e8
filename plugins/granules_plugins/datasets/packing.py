"""Compressed files, which are known by the endings of their names."""

import os
from importlib import import_module
from typing import Any

PACKINGS = {".gz": "gzip"}
"""The module for each ending. Each has `open(path or binary file)` and `compress(data)`."""


def packing(path: str) -> Any:
    """The module that unpacks a file, or None if the file is plain."""
    name = PACKINGS.get(os.path.splitext(path)[1].lower())
    return name and import_module(name)
