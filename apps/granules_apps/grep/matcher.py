"""Finds the lines that match. Hyperscan goes through all the bytes, and frees the GIL meanwhile."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

from granules import GranulesError
from granules_apps.grep.automaton import Automaton
from granules_apps.grep.expression import Expression
from granules_apps.grep.pattern import Pattern

try:
    import hyperscan
except ImportError:
    raise GranulesError(
        "grep needs hyperscan, which comes with Granules only on x86-64 and on ARM Linux and "
        "macOS: use a Python for one of those, or build it with pip install hyperscan"
    ) from None


class Scanner:
    """A compiled `Expression`, which any thread may use."""

    def __init__(self, expression: Expression) -> None:
        self.sees_cr, self.universal = expression.sees_cr, expression.universal
        self._local = threading.local()
        # What is too large for Hyperscan it can mostly approximate. Else each line is put forward.
        texts = [text.encode() for text in expression.texts]
        self._several = len(texts) > 1
        attempts = (texts, 0), (texts, hyperscan.HS_FLAG_PREFILTER), ([rb"\n"], 0)
        for attempt, (tried, flags) in enumerate(attempts):
            self.exact = expression.exact and not attempt
            with suppress(hyperscan.error):
                database = hyperscan.Database()
                database.compile(tried, flags=flags | hyperscan.HS_FLAG_MULTILINE)
                self._database = database
                break

    def ends(self, data: bytes) -> list[int]:
        """The offset after each line that the expression matches."""
        if self.sees_cr and b"\r" in data:
            # With an LF for the CR, offsets stay the same. The empty lines that this adds go again.
            ends = self._scan(data.replace(b"\r\n", b"\n\n"))
            return [at + (data[at - 1] == 13) for at in ends if not data.endswith(b"\r\n", 0, at)]
        return self._scan(data)

    def _scan(self, data: bytes) -> list[int]:
        if not hasattr(self._local, "scratch"):
            self._local.scratch = hyperscan.Scratch(self._database)
        ends: list[int] = []

        def found(number: int, start: int, end: int, flags: int, context: Any) -> None:
            ends.append(end)

        try:
            self._database.scan(data, found, scratch=self._local.scratch)
        except hyperscan.ScanTerminated:  # what it makes of a Ctrl-C in `found`
            raise KeyboardInterrupt from None
        return sorted(set(ends)) if self._several else ends


class Matcher:
    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._decide = pattern.regex.search if pattern.backtracks else Automaton(pattern).matches
        self._scanners: dict[bool, Scanner] = {}
        self._compiling = threading.Lock()

    def ends(self, data: bytes) -> tuple[list[int], int]:
        """The offset after each line that matches, and how many lines had to be checked.

        `data` is whole lines, each with its LF.
        """
        narrow = self._scanner(False)
        wide = not (narrow.universal or data.isascii())
        scanner = self._scanner(wide)
        ends = scanner.ends(data)
        if scanner.exact or not ends:
            return ends, 0
        matching = set(narrow.ends(data) if wide and narrow.exact else ())
        kept = []
        for end in ends:
            line = data[data.rfind(b"\n", 0, end - 1) + 1 : end - 1].removesuffix(b"\r")
            if narrow.exact and line.isascii():
                if end in matching:
                    kept.append(end)
            elif self._decide(line.decode(errors="surrogateescape")):
                kept.append(end)
        return kept, len(ends)

    def _scanner(self, wide: bool) -> Scanner:
        with self._compiling:
            if wide not in self._scanners:
                self._scanners[wide] = Scanner(Expression(self._pattern, wide))
            return self._scanners[wide]
