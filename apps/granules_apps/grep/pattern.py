"""Patterns: Python's syntax, with what it would misread of `grep -E`, parsed into a tree.

Python's own parser reads the pattern, and `re` says which characters each leaf takes. So a pattern
means what it does in `re`, although other engines run it.
"""

from __future__ import annotations

import re
import warnings
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

from granules import GranulesError

_SPACE = r"[^\S\x1c-\x1f\x85\xa0\u2007\u202f]"
_GRAPH = rf"(?!{_SPACE})[^\x00-\x1f\x7f-\x9f\udc80-\udcff]"
_CLASSES = {
    "alnum": r"[^\W_]",
    "alpha": r"[^\W\d_]",
    "blank": r"[ \t\u1680\u2000-\u2006\u2008-\u200a\u205f\u3000]",
    "cntrl": r"[\x00-\x1f\x7f-\x9f\u2028\u2029]",
    "digit": "[0-9]",
    "graph": _GRAPH,
    "print": r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\udc80-\udcff]",
    "punct": rf"(?![^\W_]){_GRAPH}",
    "space": _SPACE,
    "xdigit": "[0-9A-Fa-f]",
}
# In a set, `\]` is a bracket as in Python if the set goes on, and else a backslash that ends it.
_ESCAPE_OR_SET = re.compile(
    r"\\.|\[(\^?+)(\]?+(?:\[:\w+:\]|\[[.=].[.=]\]|\\[^]]|\\\](?=(?:\\.|\[:|\[\]|[^[])*?\])|[^]])*+)\]"
)
_ELEMENT = re.compile(r"\[[.=](.)[.=]\]|(\\.)|\\\Z")
_CLASS = re.compile(r"\[:(\w+):\]")


_CHARACTERS = {"LITERAL", "NOT_LITERAL", "ANY", "IN"}
_LOOKS = {"ASSERT", "ASSERT_NOT"}
_BACKTRACKING = {
    "ASSERT": "look-around",
    "ASSERT_NOT": "look-around",
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}
_PLACES = {
    "AT_BEGINNING": "^",
    "AT_BEGINNING_STRING": "^",
    "AT_END": "$",
    "AT_END_STRING": "$",
    "AT_BOUNDARY": r"\b",
}


class Char:
    """One character that `regex` takes: only `literal` if that is set, and any if `wild`.

    `astral` is false if it surely takes none beyond U+FFFF.
    """

    def __init__(self, regex: re.Pattern[str], literal: str, wild: bool, astral: bool) -> None:
        self.regex, self.literal, self.wild, self.astral = regex, literal, wild, astral


class Check:
    """A place where `regex` matches, going by the character on each side.

    `symbol` is `^`, `$`, `\\b`, or empty for any other check.
    """

    def __init__(self, regex: re.Pattern[str], symbol: str = "") -> None:
        self.regex, self.symbol = regex, symbol


class Sequence:
    def __init__(self, items: list[Node]) -> None:
        self.items = items


class Choice:
    def __init__(self, options: list[Node]) -> None:
        self.options = options


class Repeat:
    def __init__(self, body: Node, least: int, most: int | None) -> None:
        self.body, self.least, self.most = body, least, most


Node: TypeAlias = Char | Check | Sequence | Choice | Repeat


class Pattern:
    """A checked pattern. It raises `GranulesError` for one that is bad, or needs `backtrack`.

    If the pattern `backtracks`, its `tree` may match more lines than it does, and `regex` has the
    last word. `behind` tells apart all characters that the checks do when they look back.
    """

    def __init__(self, text: str, ignore_case: bool = False, backtrack: bool = False) -> None:
        self._arguments = text, ignore_case, backtrack
        self._leaves: dict[tuple[str, int], re.Pattern[str]] = {}
        self.backtracks = ""
        self.behind = {re.compile(r"\w"), re.compile(r"(?a)\w")}
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                translated = _ESCAPE_OR_SET.sub(_translate, text).replace("\n", "|")
                self.regex = re.compile(translated, re.IGNORECASE if ignore_case else 0)
                self.tree = self._sequence(
                    _parser.parse(translated, self.regex.flags), self.regex.flags
                )
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise GranulesError(f"bad pattern {text!r}: {getattr(error, 'msg', error)}") from None
        if self.backtracks and not backtrack:
            raise GranulesError(
                f"the pattern {text!r} has {self.backtracks}, which can make a search endless; "
                "to allow it, pass --backtrack (in Python, backtrack=True)"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, self._arguments

    def _sequence(self, parsed: Any, flags: int) -> Node:
        """A look at a character joins that character's leaf, which is how classes are written."""
        groups: list[list[Any]] = []
        for item in parsed:
            last = groups[-1] if groups else []
            leading = last and all(_looks(one, 1) for one in last) and _is_character([item])
            trailing = _looks(item, -1) and any(_is_character([one]) for one in last)
            if leading or trailing:
                last.append(item)
            else:
                groups.append([item])
        return Sequence([self._node(group, flags) for group in groups])

    def _node(self, items: list[Any], flags: int) -> Node:
        kind, value = str(items[0][0]), items[0][1]
        if len(items) > 1:
            return Char(self._leaf(items, flags), "", False, True)
        if kind in _CHARACTERS:
            literal = chr(value) if kind == "LITERAL" and not flags & re.IGNORECASE else ""
            astral = not all(map(_is_basic, value if kind == "IN" else items))
            return Char(self._leaf(items, flags), literal, kind == "ANY", astral)
        if _looks(items[0], -1):
            self.behind.add(self._leaf(list(value[1]), flags))
        if kind in ("AT", "FAILURE") or _looks(items[0], 1) or _looks(items[0], -1):
            return Check(self._leaf(items, flags), _PLACES.get(str(value), ""))
        if kind == "BRANCH":
            return Choice([self._sequence(option, flags) for option in value[1]])
        if kind == "SUBPATTERN":
            _, added, removed, body = value
            if added & (re.ASCII | re.UNICODE):
                removed |= re.ASCII | re.UNICODE
            return self._sequence(body, flags & ~removed | added)
        if kind not in ("MAX_REPEAT", "MIN_REPEAT"):
            self.backtracks = _BACKTRACKING[kind]
        if kind.endswith("_REPEAT"):
            least, most, body = value
            return Repeat(
                self._sequence(body, flags), least, None if most == _parser.MAXREPEAT else most
            )
        anything = Repeat(Char(re.compile("."), "", True, True), 0, None)
        return Sequence([]) if kind in _LOOKS else anything

    def _leaf(self, items: list[Any], flags: int) -> re.Pattern[str]:
        if (key := (repr(items), flags)) not in self._leaves:
            parsed = _parser.SubPattern(_parser.State(), items)
            parsed.state.flags = flags
            self._leaves[key] = _compiler.compile(parsed)
        return self._leaves[key]


def _looks(item: Any, direction: int) -> bool:
    """Whether a parsed item looks at just the next (1) or the previous (-1) character."""
    return str(item[0]) in _LOOKS and item[1][0] == direction and _is_character(list(item[1][1]))


def _is_character(items: list[Any]) -> bool:
    if not items or not all(_looks(item, 1) for item in items[:-1]):
        return False
    kind, value = items[-1]
    if str(kind) == "BRANCH":
        return all(_is_character(list(option)) for option in value[1])
    return str(kind) in _CHARACTERS


def _is_basic(member: Any) -> bool:
    kind, value = str(member[0]), member[1]
    return (kind == "LITERAL" and value <= 0xFFFF) or (kind == "RANGE" and value[1] <= 0xFFFF)


def _translate(found: re.Match[str]) -> str:
    if not found[2]:
        return {r"\<": r"\b(?=\w)", r"\>": r"(?<=\w)\b"}.get(found[0], found[0])
    if re.fullmatch(r":\w+:", found[2]) and found[2][1:-1] in (*_CLASSES, "lower", "upper"):
        raise re.error(f"a class is written [{found[0]}]")
    members = _ELEMENT.sub(lambda one: one[2] or re.escape(one[1] or "\\"), found[2])
    if not (names := _CLASS.findall(members)):
        return f"[{found[1]}{members}]"
    choices = []
    for name in names:
        if name in ("lower", "upper"):  # no letter beyond the first 2**17 has a case
            letters = filter(getattr(str, f"is{name}"), map(chr, range(1 << 17)))
            choices.append(f"[{''.join(letters)}]")
        elif name in _CLASSES:
            choices.append(_CLASSES[name])
        else:
            raise re.error(f"there is no class [:{name}:]")
    if rest := _CLASS.sub("", members):
        choices.append(f"[\\{rest}]" if rest.startswith("^") else f"[{rest}]")
    return f"(?:(?!{'|'.join(choices)}).)" if found[1] else f"(?:(?={'|'.join(choices)}).)"
