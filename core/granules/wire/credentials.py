"""Telling credentials from other values, by their names and their places in addresses."""

import re
from typing import Any, Final

from granules.wire.attributes import attributes

MOST_PARTS: Final = 1000  # of a value, that are searched

_NAME: Final = re.compile(
    r"(?i)(.*[_.])?(pass(word|wd|phrase)|secret(_key)?|token|credentials?|(api|access)_?key|auth"
    r"|key\.pem|oauthbearer\.(config|client\.id)|sasl\.username|kerberos\.principal)|pem"
)
_IN_TEXT: Final = re.compile(r"(?i)(?<=://)[^/\s]*@|\b(password|pwd|token|secret)=[^\s&;]*")


def is_secret_name(option: Any) -> bool:
    """Of a dataset's option. There `username` is a login, while in a task it may well be data."""
    return option == "username" or _is_named(option)


def is_secret(name: Any, value: Any) -> bool:
    """Whether the value under a name is a credential. A number, such as a ring's token, is none."""
    if type(name) is str and name == "sasl" and type(value) is dict:  # as TOML nests Kafka's login
        return True
    texts = value if type(value) is tuple and len(value) == 2 else (value,)
    return all(type(one) in (str, bytes) for one in texts) and _is_named(name)


def public(value: Any) -> Any:
    """A string without the credentials in its addresses. Any other value stays as it is."""
    if type(value) is str and ("=" in value or "@" in value):
        return _IN_TEXT.sub("", value)
    return value


def secrets_in(name: Any, value: Any) -> dict[str, Any]:
    """By their paths, the strings with credentials in a named value and in what it holds."""
    found, others, todo = {}, set(), [(str(name), name, value)]
    for path, name, part in todo:
        room, inner = MOST_PARTS - len(todo), list[tuple[Any, Any]]()
        if type(part) in (str, bytes):
            if len(part) > 1 and (_is_named(name) or public(part) != part):
                found[path] = part
            else:
                others.add(id(part))
        elif type(part) is tuple and is_secret(name, part):
            inner = [("password", part[1])]
        elif isinstance(part, dict):
            inner = list(part.items()) if len(part) <= room else []
        elif isinstance(part, list | tuple):
            names = getattr(part, "_fields", range(len(part)))
            inner = list(zip(names, part, strict=False)) if len(part) <= room else []
        elif room > 0 and _has_attributes(part):
            inner = list(attributes(part).items())
        todo += [(f"{path}.{key}", key, one) for key, one in inner if type(key) in (str, int)]
    # A copy of a user's name must not follow a password that was the same string.
    return {path: one[:1] + one[1:] if id(one) in others else one for path, one in found.items()}


def _is_named(name: Any) -> bool:
    return type(name) is str and bool(_NAME.fullmatch(name))


def _has_attributes(value: Any) -> bool:
    kind = type(value)
    if kind.__name__ == "module" or issubclass(kind, type):
        return False
    try:
        return bool(attributes(value))
    except Exception:
        return False
