"""Checks the options that a user gave to a plugin, and suggests the one that was meant."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from granules.model.errors import DatasetError, unknown


def check_options(
    what: str, make: Callable[..., Any], options: Mapping[str, Any], args: Sequence[Any] = ()
) -> None:
    """Raises `DatasetError`, naming `what`, unless `make` can be called so. It shows no value."""
    signature = inspect.signature(make)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        names = [p.name for p in signature.parameters.values() if p.kind != p.VAR_POSITIONAL]
        wrong = [name for name in options if name not in names]
        cause = unknown("option", wrong[0], names) if wrong else error
        raise DatasetError(f"{what}: {cause}") from None
