"""What the cursors of followed folders have in common.

Every read returns a cursor that covers all files and never changes afterwards. Copying it each time
would make a folder cost the square of its size, so it is a tuple of dicts that cursors share: each
layer overrides those before it, and is smaller than they are.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

Layers: TypeAlias = tuple[dict[Any, Any], ...]


def layered(layers: Layers, changes: dict[Any, Any]) -> Layers:
    while layers and len(layers[-1]) <= 2 * len(changes):
        layers, changes = layers[:-1], layers[-1] | changes
    return *layers, changes


def merged(layers: Iterable[dict[Any, Any]]) -> dict[Any, Any]:
    return {key: value for layer in layers for key, value in layer.items()}


def relocated(path: str, old: Sequence[str], new: Sequence[str]) -> str:
    """The path of a file once the folders that a dataset names have moved from `old` to `new`."""
    for before, after in sorted(zip(old, new, strict=False), key=lambda pair: -len(pair[0])):
        if path.startswith(prefix := os.path.join(before, "")):
            return os.path.join(after, path.removeprefix(prefix))
    return path


def short_name(path: str, folders: Sequence[str]) -> str:
    """A name that is one file's alone in a dataset, and stays when the dataset's folders move."""
    return relocated(path, folders, list(map(str, range(len(folders)))))
