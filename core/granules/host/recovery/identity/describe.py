"""Describing a value in text that is the same for equal values in any process, as a pickle is not.

A value is a graph of parts. Each part is described once, from the descriptions of those that it
holds, so the cost is linear however they are linked. These texts are stored: they must not change.
"""

import hashlib
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Final, Literal, NamedTuple

from granules.wire.attributes import attributes
from granules.wire.credentials import is_secret, public

LONGEST: Final = 200
DEEPEST: Final = 5000  # an object may make new ones for ever, as it is taken apart
ROUNDS: Final = 3  # links through which a part of a cycle is told from others


class Whole(NamedTuple):
    """A value that holds others. Those of a mapping are its keys and values in turn."""

    form: Literal["list", "set", "mapping", "object"]
    parts: Sequence[Any]
    name: str = ""

    def text(self, parts: Sequence[str]) -> str:
        if self.form == "object":
            return self.name + parts[0]
        if self.form == "list":
            return f"[{', '.join(parts)}]"
        if self.form == "mapping":
            parts = [f"{key}: {value}" for key, value in zip(parts[::2], parts[1::2], strict=True)]
        return "{" + ", ".join(sorted(parts)) + "}"


def describe(value: Any, take_apart: Callable[[Any], str | Whole]) -> str:
    texts: dict[int, str] = {}  # by id, like the rest
    wholes: dict[int, Whole] = {}  # which keeps the parts alive, and so their ids apart
    holders: dict[int, list[int]] = {id(value): []}
    todo = deque([(value, 0)])
    while todo:
        part, depth = todo.popleft()
        found = take_apart(part) if depth < DEEPEST else "..."
        if isinstance(found, str):
            texts[id(part)] = _brief(found)
        elif _SCALARS.issuperset(map(type, found.parts)):
            texts[id(part)] = _brief(found.text([_brief(_scalar(one)) for one in found.parts]))
        else:
            wholes[id(part)] = found
            for inner in found.parts:
                if id(inner) not in holders:
                    todo.append((inner, depth + 1))
                holders.setdefault(id(inner), []).append(id(part))

    def text_of(key: int) -> str:
        return _brief(wholes[key].text([texts.get(id(one), "...") for one in wholes[key].parts]))

    lacking, ready = {key: len(whole.parts) for key, whole in wholes.items()}, list(texts)
    while ready:
        for holder in holders[ready.pop()]:
            lacking[holder] -= 1
            if not lacking[holder]:
                texts[holder] = text_of(holder)
                ready.append(holder)
    # The rest are in cycles, or lead to one. No order among them may matter, as a set has none.
    if not (tangled := [key for key in wholes if lacking[key]]):
        return texts[id(value)]
    for _ in range(ROUNDS):
        texts.update({key: text_of(key) for key in tangled})
    return _brief(texts[id(value)] + "".join(sorted(texts[key] for key in tangled)))


def describe_as_format_1(value: Any, take_apart: Callable[[Any], str | Whole] | None = None) -> str:
    """It follows every path to each part, so its cost can be exponential."""

    def walk(part: Any, inside: list[int]) -> str:
        plain = type(part) in _SCALARS or isinstance(part, _NAMED)
        if not plain and (id(part) in inside or len(inside) > 50):
            return "..."
        if isinstance(found := (take_apart or state_of)(part), str):
            return found
        return found.text([walk(inner, [*inside, id(part)]) for inner in found.parts])

    return _brief(walk(value, []))


_SCALARS: Final = frozenset({type(None), bool, int, float, complex, str})
_NAMED: Final = (bytes, bytearray, os.PathLike, Enum, type, ModuleType, BuiltinFunctionType)


def state_of(value: Any) -> str | Whole:
    """Takes a value apart, with no regard to code."""
    if type(value) in _SCALARS:
        return _scalar(value)
    if isinstance(value, bytes | bytearray):
        return f"bytes #{_digest(value)}"
    if isinstance(value, os.PathLike) and not isinstance(value, type):
        return repr(os.fspath(value))
    if isinstance(value, Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, _NAMED):
        return str(getattr(value, "__qualname__", getattr(value, "__name__", "")))
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.hasobject:
            return Whole("object", [value.tolist()])
        data = numpy.ascontiguousarray(value).reshape(-1).view("B")
        return f"array {value.dtype.str} {value.shape} #{_digest(data)}"
    if isinstance(value, Mapping):
        return Whole("mapping", list(chain.from_iterable(value.items())))
    if isinstance(value, set | frozenset):
        return Whole("set", list(value))
    if isinstance(value, list | tuple):
        return Whole("list", list(value))
    name = str(getattr(value, "__qualname__", type(value).__qualname__))
    if isinstance(value, FunctionType | MethodType):
        return Whole("object", [attributes(value)], name)
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return name
    if isinstance(recipe, str):
        return recipe
    parts = [part if n < 2 else list(part or ()) for n, part in enumerate(recipe[1:5])]
    return Whole("object", [parts], name)


def without_credentials(take_apart: Callable[[Any], str | Whole], value: Any) -> str | Whole:
    """Takes a value apart as if the credentials in it were not there."""
    found = take_apart(public(value))
    if isinstance(found, str):
        return found
    parts = list(map(public, found.parts))
    if found.form == "mapping":
        parts[1::2] = [
            "" if is_secret(*pair) else pair[1]
            for pair in zip(parts[::2], parts[1::2], strict=True)
        ]
    elif isinstance(value, tuple) and len(fields := getattr(value, "_fields", ())) == len(parts):
        parts = ["" if is_secret(*pair) else pair[1] for pair in zip(fields, parts, strict=True)]
    return found._replace(parts=parts)


def _scalar(value: Any) -> str:
    return hex(value) if type(value) is int and value.bit_length() > 4096 else repr(value)


def _brief(text: str) -> str:
    if len(text) <= LONGEST:
        return text
    return f"{text[:40]}... #{_digest(text.encode(errors='replace'))}"


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
