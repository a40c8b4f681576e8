"""What the names of files say about their rotation."""

import os
import re

from granules_plugins.datasets.follow.listing import rotated_from
from granules_plugins.datasets.packing import unpacked_name


def age(path: str) -> int:
    """Orders files of one time: `app.log.2` is older than `app.log.1`."""
    found = re.search(r"\.(\d{1,3})$", unpacked_name(path))
    return -int(found[1]) - 1 if found else -(rotated_from(path) is not None)


def original_names(copy: str) -> set[str]:
    """The names that rotation might have made this one of."""
    plain = unpacked_name(copy)
    names = {plain, copy.removesuffix(".old"), rotated_from(copy) or copy}
    for stem, ending in os.path.splitext(plain), (plain, ""):  # as in app-2.log
        for found in re.finditer(r"[._-](?=\d[\d_T:.-]*$)", stem):
            names.add(stem[: found.start()] + ending)
    return names - {copy}


def related(copy: str, original: str) -> bool:
    """Whether one name is what rotation might make of the other."""
    log = rotated_from(original) or original
    return copy != original and (original in original_names(copy) or rotated_from(copy) == log)


def awaits_successor(first: str, now: str) -> bool:
    """Whether a log that has left its first name, to be rotated or removed, may be replaced."""
    if rotated_from(first) or unpacked_name(first) != first:
        return False
    return now == first or (related(now, first) and unpacked_name(now) != first)
