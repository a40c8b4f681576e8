"""Telling credentials from other values, by their names and their places in addresses."""

import re
from typing import Any, Final

from granules.wire.attributes import attributes

MOST_PARTS: Final = 1000  # of a value, that are searched

_NAME: Final = re.compile(
    r"(?i)(.*_)?(pass(word|wd|phrase)|secret(_key)?|token|credentials?|(api|access)_?key|auth)"
)
_IN_TEXT: Final = re.compile(r"(?i)(?<=://)[^/\s]*@|\b(password|pwd|token|secret)=[^\s&;]*")


def is_secret_name(name: Any) -> bool:
    return type(name) is str and bool(_NAME.fullmatch(name))


def is_secret(name: Any, value: Any) -> bool:
    """Whether the value under a name is a credential. A number, such as a ring's token, is none."""
    texts = value if type(value) is tuple and len(value) == 2 else (value,)
    return all(type(one) in (str, bytes) for one in texts) and is_secret_name(name)


def public(value: Any) -> Any:
    """A string without the credentials in its addresses. Any other value stays as it is."""
    if type(value) is str and ("=" in value or "@" in value):
        return _IN_TEXT.sub("", value)
    return value


def secrets_in(name: Any, value: Any) -> list[bytes]:
    """The credentials in a named value, and in the containers and objects that it holds."""
    found: list[Any] = []
    todo = [(name, value)]
    for name, part in todo:
        room = MOST_PARTS - len(todo)
        if is_secret(name, part):
            found += part[1:] if type(part) is tuple else [part]
        elif type(part) is str:
            found += [match[0] for match in _IN_TEXT.finditer(part)] if public(part) != part else []
        elif isinstance(part, dict):
            todo += part.items() if len(part) <= room else ()
        elif isinstance(part, list | tuple):
            names = getattr(part, "_fields", None) or [None] * min(len(part), max(room, 0))
            todo += zip(names, part, strict=False) if len(part) <= room else ()
        elif room > 0 and _has_attributes(part):
            todo += attributes(part).items()
    return [one.encode(errors="replace") if type(one) is str else one for one in found if one]


def _has_attributes(value: Any) -> bool:
    kind = type(value)
    if kind.__name__ == "module" or issubclass(kind, type):
        return False
    try:
        return bool(attributes(value))
    except Exception:
        return False
