"""Writes a pattern as an expression for Hyperscan, which sees bytes and many lines at once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import groupby

from granules_apps.grep.pattern import Char, Check, Choice, Node, Pattern, Repeat, Sequence

MOST_SPELLED = 256  # characters beyond ASCII, in a class that is written out
LONGEST = 4000  # characters in one text, well within the limits of Hyperscan
ASCII = "".join(map(chr, range(128))).replace("\n", "")
REST_OF_LINE = r"[^\n]*\n"


class Expression:
    """Its `texts` match the lines that the pattern does, each up to and with its LF.

    Unless it is `exact`, they may match other lines too. All this holds only for lines of ASCII,
    unless it is `wide` or `universal`. `sees_cr` says whether the CR of a CRLF could change what
    they match.
    """

    def __init__(self, pattern: Pattern, wide: bool) -> None:
        self.wide, self.exact, self.sees_cr = wide, not pattern.backtracks, False
        self.universal = True
        self._classes: dict[int, str] = {}
        self.texts = self._texts(pattern.tree)

    def _texts(self, tree: Node) -> list[str]:
        text = self._write(tree, True, True)
        halves = _halves(tree) if len(text) > LONGEST else []
        # Halving one of many choices would multiply the texts, and hardly shorten them.
        if halves and sum(len(self._write(half, True, True)) for half in halves) < 1.2 * len(text):
            return [part for half in halves for part in self._texts(half)]
        return [text]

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
                self.universal &= symbol != r"\b"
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
        ascii_literal = "" < char.literal <= "\x7f"
        self.universal &= ascii_literal and bool(plain)
        if not self.wide or ascii_literal:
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


def _halves(node: Node) -> list[Node]:
    """Two trees that together match what this one does, if it has a choice to share out."""
    match node:
        case Choice(options=[only]):
            return _halves(only)
        case Choice(options=options):
            return [Choice(options[::2]), Choice(options[1::2])]
        case Sequence(items=items) if items:
            at = max(range(len(items)), key=lambda at: _size(items[at]))
            return [Sequence([*items[:at], half, *items[at + 1 :]]) for half in _halves(items[at])]
    return []


def _size(node: Node) -> int:
    match node:
        case Sequence(items=parts) | Choice(options=parts):
            return sum(map(_size, parts))
    return 1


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
    return "".join(chr(code) if bytes([code]).isalnum() else rf"\x{code:02x}" for code in codes)


def _one_of(codes: Iterable[int]) -> str:
    """Hyperscan has no empty class, so a byte that neither ASCII nor UTF-8 has stands for it."""
    members = sorted(codes) or [0xFF]
    if len(members) == 1:
        return _spelled(members)
    runs = [
        [code for _, code in run] for _, run in groupby(enumerate(members), lambda x: x[1] - x[0])
    ]
    ranges = (
        f"{_spelled(run[:1])}-{_spelled(run[-1:])}" if run[2:] else _spelled(run) for run in runs
    )
    return f"[{''.join(ranges)}]"
