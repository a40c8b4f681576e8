"""Word count: each instance counts its share of the text, and the host adds the counts up."""

from __future__ import annotations

import heapq
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING

import granules
from granules import Task, dataset

if TYPE_CHECKING:
    from granules import Checkpoint, Context, Runtime

OTHER_SPACES = (
    "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009"
    "\u200a\u2028\u2029\u202f\u205f\u3000"
)
"""Where `str.split` splits and `bytes.split` does not."""


class Count(Task):
    """Counts a block of lines in each round, and reports its counts in the last."""

    def __init__(self, report_progress: bool = False) -> None:
        self.report_progress = report_progress
        self.counts: Counter[bytes] = Counter()

    def run(self, ctx: Context) -> None:
        text = " ".join(ctx.read("text"))
        for space in OTHER_SPACES:
            if space in text:
                text = text.replace(space, " ")
        # One split and one update for a whole batch keep the loop over words in C. On bytes they
        # were measured at 10 to 20% less time than on a string.
        words = text.encode(errors="surrogatepass").split()
        self.counts.update(words)
        if self.report_progress:
            ctx.report(len(words))
        if ctx.inputs_ended:
            ctx.report({word.decode(errors="surrogatepass"): n for word, n in self.counts.items()})


def wordcount(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    runtime: Runtime | None = None,
    *,
    encoding: str = "utf-8",
    progress: Callable[[int], object] | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
) -> Counter[str]:
    """How often each word, as `str.split` gives them, occurs in files, folders or globs.

    Without a `runtime` it starts one of its own. `progress` is called with the words so far,
    unless there is a `checkpoint`.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    text = dataset("text", *paths, encoding=encoding, blocks=True)
    counts: Counter[str] = Counter()
    words = 0
    with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
        count = Count(progress is not None and checkpoint is None)
        job = rt.submit(count, instances=rt.cores, datasets={"text": text}, checkpoint=checkpoint)
        try:
            # What iterating has taken, a later run is not given.
            for report in job if checkpoint is None else job.result():
                if isinstance(report, dict):
                    counts.update(report)
                elif progress:
                    words += report
                    progress(words)
        except BaseException:
            job.cancel()
            raise
    return counts


def ranked(counts: Mapping[str, int], top: int | None = None) -> list[tuple[str, int]]:
    """The `top` words with their counts: the commonest first, and equals in code point order."""
    if top is not None:
        return heapq.nsmallest(top, counts.items(), key=lambda item: (-item[1], item[0]))
    # Two stable sorts on plain keys are quicker than one on pairs.
    words = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
    return [(word, counts[word]) for word in words]
