import random
from collections import Counter
from pathlib import Path

import pytest

import granules
from granules_apps.wordcount import ranked, wordcount

TEXTS = Path(__file__).parents[2] / "../shared/data/text"


@pytest.mark.parametrize("transport", ["shm", "inproc"])
def test_words_are_those_of_str_split(tmp_path, transport):
    rng = random.Random(0)
    pieces = ["a", "B", "é", "語", "x.", " ", " ", "\n", "\r\n", "\u200b"]
    pieces += filter(str.isspace, map(chr, range(0x10000)))
    texts = ["".join(rng.choices(pieces, k=size)) for size in (400_000, 0, 9)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_bytes(text.encode())
    seen = []
    with granules.Runtime(nodes=2, transport=transport) as rt:
        counts = wordcount(tmp_path, rt, progress=seen.append)
    assert counts == Counter(" ".join(texts).split())
    assert seen[-1] == counts.total()


@pytest.mark.skipif(not TEXTS.exists(), reason="needs the shared data")
def test_real_books_have_their_known_number_of_words():
    counts = wordcount([TEXTS / "alice29.txt", TEXTS / "gutenberg-11-0.txt"])
    assert counts.total() == 26_458 + 29_465
    assert not any("\ufeff" in word for word in counts)


def test_ranking_is_by_count_and_then_by_word():
    counts = {"b": 1, "c": 2, "a": 1, "B": 1}
    assert ranked(counts) == [("c", 2), ("B", 1), ("a", 1), ("b", 1)]
    assert [ranked(counts, top) for top in range(6)] == [ranked(counts)[:top] for top in range(6)]
