import random
import re

import pytest

from granules import GranulesError
from granules_apps.grep import automaton
from granules_apps.grep.automaton import Automaton
from granules_apps.grep.matcher import Matcher
from granules_apps.grep.pattern import Pattern

LEAVES = ["a", "b", "k", "s", "é", "я", "Я", "😀", "1", "_", " ", "ab", "aba", ".", ".", ".*"]
LEAVES += [r"\r", r"\n", r"\w", r"\W", r"\d", r"\s", r"\S", r"\udcff", "[ab]", "[^a]", "[ж-я]"]
LEAVES += ["[^я]", "[😀-😎]", "[[:alpha:]]", "[^[:punct:]b]", r"(?a:\w)", "(?i:é)", "(?-i:a)"]
CHECKS = ["^", "^", "$", "$", r"\b", r"\b", r"\B", r"\<", r"\>", r"\A", r"\Z", r"(?a:\b)"]
CHECKS += ["(?=a)", r"(?!\d)", "(?<=я)", "(?<![ab])"]
REPEATS = ["*", "+", "?", "{2}", "{0}", "{1,3}", "{2,}", "+?"]
PLAIN = [b"a", b"a", b"b", b"ab", b"A", b"k", b"1", b"_", b" ", b" ", b"-", b"\r", b"\0"]
OTHERS = [*map(str.encode, "éÉяЯ😀\u212a\u017f\u0663\u2003語"), b"\xff", b"\xd1", b"\xa9"]


def random_pattern(rng, depth=2):
    items = []
    for _ in range(rng.randrange(depth == 2, 4)):
        if rng.random() < 0.25:
            items.append(rng.choice(CHECKS))
            continue
        nested = depth and rng.random() < 0.3
        item = random_pattern(rng, depth - 1) if nested else rng.choice(LEAVES)
        items.append(f"({item}){rng.choice(REPEATS)}" if rng.random() < 0.3 else f"(?:{item})")
    return "".join(items) + (
        f"|{random_pattern(rng, depth - 1)}" if depth and rng.random() < 0.2 else ""
    )


def random_lines(rng, letters, count=150):
    return [b"".join(rng.choices(letters, k=rng.randrange(7))) + b"\n" for _ in range(count)]


def text_of(line):
    return line[:-1].removesuffix(b"\r").decode(errors="surrogateescape")


def assert_matches_as_re(pattern, matcher, lines):
    ends, at = [], 0
    for line in lines:
        at += len(line)
        if pattern.regex.search(text_of(line)):
            ends.append(at)
    assert matcher.ends(b"".join(lines))[0] == ends, pattern.regex


@pytest.mark.parametrize("seed", range(3))
def test_random_patterns_match_the_lines_that_re_does(seed):
    rng = random.Random(seed)
    for _ in range(30):
        pattern = Pattern(random_pattern(rng), ignore_case=rng.random() < 0.3)
        matcher = Matcher(pattern)
        for letters in PLAIN, PLAIN + OTHERS:
            assert_matches_as_re(pattern, matcher, random_lines(rng, letters))


def test_the_automaton_stays_right_when_it_forgets_its_states(monkeypatch):
    monkeypatch.setattr(automaton, "MOST_KEPT", 20)
    rng = random.Random(0)
    for _ in range(60):
        pattern = Pattern(random_pattern(rng))
        lines = list(map(text_of, random_lines(rng, PLAIN + OTHERS, 30)))
        found = list(filter(Automaton(pattern).matches, lines))
        assert found == list(filter(pattern.regex.search, lines)), pattern.regex


@pytest.mark.parametrize("word", ["a", "я"])
@pytest.mark.parametrize("text", [r"/(\w+/?)+$", r"(\w|\w\w)*\B!", r"\w*\w*\w*\d", r"(.*)*^!"])
def test_patterns_that_make_re_endless_end(text, word):
    assert Matcher(Pattern(text)).ends(f"/{word * 100_000}!«\n".encode())[0] == []


def test_a_long_list_of_words_is_left_to_hyperscan():
    words = [f"{n * 7919:x}" for n in range(3000)]
    lines = [f"{a} x{b}\n".encode() for a, b in zip(words[::-9], words, strict=False)]
    lines += [b"x" + line for line in lines]
    pattern = Pattern(rf"\b({'|'.join(words)})\b")
    matcher = Matcher(pattern)
    assert_matches_as_re(pattern, matcher, lines)
    assert matcher.ends(b"".join(lines))[1] == 0


def test_a_pattern_too_large_for_hyperscan_still_matches():
    pattern = Pattern("^(ab|c){40000}$")
    assert Matcher(pattern).ends(b"ab\n" + b"c" * 40_000 + b"\n")[0] == [40_004]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (r"(\w)\1", "back-reference"),
        ("a(?!ab)", "look-around"),
        ("(?<=ab)a$", "look-around"),
        ("(?>a+)a|b", "atomic group"),
        ("a*+a|b", "possessive repeat"),
        ("(a)?(?(1)b|1)", "conditional group"),
    ],
)
def test_what_needs_backtracking_is_refused_by_name_unless_it_is_asked_for(text, named):
    with pytest.raises(GranulesError, match=f"{re.escape(named)}.*--backtrack"):
        Pattern(text)
    pattern = Pattern(text, backtrack=True)
    assert_matches_as_re(
        pattern, Matcher(pattern), random_lines(random.Random(0), PLAIN + OTHERS[:2], 900)
    )
