"""Decides, in linear time, the lines that Hyperscan can only put forward.

Hyperscan knows word boundaries only in ASCII and anchors only at a pattern's ends, and its Unicode
mode is undefined on bytes that are not UTF-8. This lazy DFA has no such limits, but takes a step
in Python for each character.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from granules_apps.grep.pattern import Char, Check, Choice, Pattern, Repeat, Sequence

MOST_KEPT = 200_000  # steps and threads, after which the states are forgotten

Thread: TypeAlias = Any
"""What is left to match: a node, how much of it is done, and the thread after it. Or None."""

State: TypeAlias = dict[str | None, Any]
"""The state after each character, or "" for the line's end. At None: the threads, and the character
that led here."""

MATCHED: State = {None: ()}


class Automaton:
    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._forget()

    def matches(self, line: str) -> bool:
        state = self._start
        for char in line:
            state = state.get(char) or self._learn(state, char)
            if state is MATCHED:
                return True
        return (state.get("") or self._learn(state, "")) is MATCHED

    def _forget(self) -> None:
        self._start: State = {None: (frozenset(), "")}
        self._states: dict[object, State] = {}
        self._kept = 0

    def _learn(self, state: State, char: str) -> State:
        if self._kept > MOST_KEPT:
            self._forget()
        threads, before = state[None]
        following = MATCHED
        if (moved := self._step(threads, before, char)) is not None:
            kind = tuple(bool(regex.match(char)) for regex in self._pattern.behind)
            following = self._states.setdefault((moved, kind, not char), {None: (moved, char)})
            self._kept += 1 + len(moved)
        state[char] = following
        return following

    def _step(self, threads: frozenset[Thread], before: str, char: str) -> frozenset[Thread] | None:
        """The threads that take `char`, or None if one has matched before it."""
        waiting, seen, moved = [*threads, (self._pattern.tree, 0, None)], set(), set()
        while waiting:
            if (thread := waiting.pop()) is None:
                return None
            if thread in seen:
                continue
            seen.add(thread)
            node, done, rest = thread
            match node:
                case Char() if node.regex.match(char):
                    moved.add(rest)
                case Check() if node.regex.match(before + char, len(before)):
                    waiting.append(rest)
                case Sequence(items=items):
                    more = done < len(items)
                    waiting.append((items[done], 0, (node, done + 1, rest)) if more else rest)
                case Choice():
                    waiting += [(option, 0, rest) for option in node.options]
                case Repeat(least=least, most=most):
                    if done >= least:
                        waiting.append(rest)
                    if done != most:
                        done = min(done + 1, least if most is None else most)
                        waiting.append((node.body, 0, (node, done, rest)))
        return frozenset(moved)
