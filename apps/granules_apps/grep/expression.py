"""Writes a pattern as an expression for Hyperscan, which sees bytes and many lines at once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from granules_apps.grep.pattern import Char, Check, Choice, Node, Pattern, Repeat, Sequence

MOST_SPELLED = 256  # characters beyond ASCII, in a class that is written out
ASCII = "".join(map(chr, range(128))).replace("\n", "")
REST_OF_LINE = r"[^\n]*\n"


class Expression:
    """`text` matches once in each line that the pattern does, up to and with the line's LF.

    Unless it is `exact`, it may match other lines too. Unless it is `wide`, all this holds only for
    lines of ASCII. `sees_cr` says whether the CR of a CRLF could change what it matches.
    """

    def __init__(self, pattern: Pattern, wide: bool) -> None:
        self.wide, self.exact, self.sees_cr = wide, not pattern.backtracks, False
        self._classes: dict[int, str] = {}
        self.text = self._write(pattern.tree, True, True)

    def _write(self, node: Node, first: bool, last: bool) -> str:
        """`first` and `last` say that nothing in the pattern precedes the node, or follows it."""
        match node:
            case Sequence(items=items) if items:
                return "".join(
                    self._write(item, first and at == 0, last and at == len(items) - 1)
                    for at, item in enumerate(items)
                )
            case Choice():
                apart = last and _may_end_line(node)
                text = f"(?:{'|'.join(self._write(one, first, apart) for one in node.options)})"
                if apart:
                    return text
            case Check(symbol="$") if last:
                self.sees_cr = True
                return r"\n"
            case Check(symbol=symbol):
                known = (symbol == "^" and first) or (symbol == r"\b" and not self.wide)
                self.exact &= known
                text = symbol if known else ""
            case Repeat(body=Sequence(items=[Char(wild=True)]), least=0, most=None):
                text = r"[^\n]*"
            case Repeat(least=least, most=most):
                body = self._write(node.body, False, False)
                text = f"(?:{body}){{{least},{most or ''}}}" if body and most != 0 else ""
            case Char():
                if id(node.regex) not in self._classes:
                    self._classes[id(node.regex)] = self._class(node)
                text = self._classes[id(node.regex)]
            case _:
                text = ""
        return text + REST_OF_LINE if last else text

    def _class(self, char: Char) -> str:
        self.sees_cr |= bool(char.regex.match("\r"))
        plain = _taken(char.regex, ASCII).encode()
        if char.literal > "\x7f" and not "\ud800" <= char.literal <= "\udfff":
            return _spelled(char.literal.encode())
        if not self.wide or "" < char.literal <= "\x7f":
            self.exact &= bool(plain) or not self.wide
            return _one_of(plain)
        others = _taken(char.regex, _beyond_ascii())
        if len(others) > MOST_SPELLED or char.astral or re.search("[\udc80-\udcff]", others):
            self.exact = False
            return _one_of({*plain, *_first_bytes(others), *range(0xF0, 0xF5)}) + r"[\x80-\xbf]*"
        self.exact &= bool(plain or others)
        ends: dict[bytes, list[int]] = defaultdict(list, {b"": list(plain)} if plain else {})
        for code in map(str.encode, others):
            ends[code[:-1]].append(code[-1])
        options = [_spelled(start) + _one_of(end) for start, end in ends.items()] or [_one_of([])]
        return f"(?:{'|'.join(options)})" if others else options[0]


def _may_end_line(node: Node) -> bool:
    match node:
        case Sequence(items=[*_, final]):
            return _may_end_line(final)
        case Choice():
            return any(map(_may_end_line, node.options))
    return isinstance(node, Check) and node.symbol == "$"


def _taken(regex: re.Pattern[str], characters: str) -> str:
    return "".join(regex.findall(characters))


@cache
def _beyond_ascii() -> str:
    """All characters up to U+FFFF, with those that stand for bytes that are not UTF-8."""
    codes = *range(0x80, 0xD800), *range(0xDC80, 0xDD00), *range(0xE000, 0x10000)
    return "".join(map(chr, codes))


def _first_bytes(characters: str) -> set[int]:
    found = set(characters.encode(errors="surrogateescape"))
    return found if re.search("[\udc80-\udcff]", characters) else found - set(range(0x80, 0xC0))


def _spelled(codes: Iterable[int]) -> str:
    return "".join(rf"\x{code:02x}" for code in codes)


def _one_of(codes: Iterable[int]) -> str:
    """Hyperscan has no empty class, so a byte that neither ASCII nor UTF-8 has stands for it."""
    return f"[{_spelled(sorted(codes) or [0xFF])}]"
