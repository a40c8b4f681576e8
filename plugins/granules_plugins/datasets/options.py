"""Checks of the options that datasets take."""

import codecs
from collections.abc import Mapping, Sequence
from datetime import timedelta
from difflib import get_close_matches

from granules import DatasetError

# What other libraries call the same things, where the spelling gives no clue.
_ELSEWHERE = {
    "charset": "encoding",
    "dtype": "types",
    "usecols": "columns",
    "fieldnames": "columns",
    "params": "parameters",
    "sql": "query",
    "tail": "follow",
    "names": "columns",
    "on_bad_lines": "on_malformed",
    "sep": "delimiter",
    "separator": "delimiter",
    "skip_rows": "skip",
}


def refuse_unknown(kind: str, given: Mapping[str, object], known: Sequence[str]) -> None:
    """Raises for the first of the options that a constructor was left with."""
    for name in given:
        if close := get_close_matches(_ELSEWHERE.get(name, name), known, n=1):
            advice = f"did you mean {close[0]!r}?"
        elif name in ("path", "paths"):
            advice = f"give paths by position, as in dataset({kind!r}, path)"
        else:
            advice = f"it takes {', '.join(map(repr, known)) or 'none'}"
        raise DatasetError(f"the {kind} dataset has no option {name!r}: {advice}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise DatasetError(f"{name} must be True or False, not {value!r}")
    return value


def starts_at_end(start: object, follow: bool) -> bool:
    if start not in ("beginning", "end"):
        raise DatasetError(f"start must be 'beginning' or 'end', not {start!r}")
    if start == "end" and not follow:
        raise DatasetError("start='end' needs follow=True, or there would be nothing to read")
    return start == "end"


def seconds(name: str, value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise DatasetError(f"{name} must be a number of seconds, not {value!r}")
    return value


def skips(on_malformed: object) -> bool:
    if on_malformed not in ("fail", "skip"):
        raise DatasetError(
            "on_malformed must be 'fail' or 'skip', or for dead letters a dataset(...) or the name "
            f"of one that the stage or the config has, not {on_malformed!r}"
        )
    return on_malformed == "skip"


def warn(message: str) -> None:
    import logging  # here, since few nodes need it and it slows their start

    logging.getLogger("granules.datasets").warning("%s", message)


def text_encoding(name: str) -> str:
    """The standard name of an encoding."""
    try:
        "a".encode(name)  # unlike `lookup`, this refuses codecs such as "hex"
    except (LookupError, TypeError, ValueError):
        raise DatasetError(
            f"unknown encoding {name!r}: name one such as 'utf-8', 'cp1252' or 'utf-16'"
        ) from None
    standard = codecs.lookup(name).name
    return "utf-8" if standard == "utf-8-sig" else standard
