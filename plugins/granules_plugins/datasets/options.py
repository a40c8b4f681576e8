"""Checks of the options that datasets take."""

import codecs
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from granules import DatasetError

# What other libraries call the same things, where the spelling gives no clue.
_ELSEWHERE = {
    "charset": "encoding",
    "fieldnames": "columns",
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
