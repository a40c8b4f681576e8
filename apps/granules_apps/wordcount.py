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
from granules_apps.jobs import attending
from granules_apps.tally import Counts, Tally, load_arrow

if TYPE_CHECKING:
    from granules import Checkpoint, Context, Runtime

BLOCKS = 8  # in a round


class Count(Task):
    """Piles up blocks of lines in each round, and reports its counts in the last."""

    transient = ("warm",)

    def __init__(self, report_progress: bool = False, warm: bool = False) -> None:
        self.report_progress, self.warm = report_progress, warm
        self.tally = Tally()

    def setup(self, ctx: Context) -> None:
        if self.warm:
            load_arrow()

    def run(self, ctx: Context) -> None:
        before = self.tally.counted
        for _ in range(BLOCKS):
            for block in ctx.read("text"):
                self.tally.add(block)
        if ctx.inputs_ended:
            ctx.report(self.tally.count())
        if self.report_progress and self.tally.counted is not before:
            ctx.report(sum(self.tally.counted.numbers) - sum(before.numbers))


def wordcount(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    runtime: Runtime | None = None,
    *,
    encoding: str = "utf-8",
    on_malformed: str = "fail",
    progress: Callable[[int], object] | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
    warm: bool = True,
) -> Counter[str]:
    """How often each word, as `str.split` gives them, occurs in files, folders or globs.

    Without a `runtime` it starts one of its own. `progress` is called with the words so far,
    unless there is a `checkpoint`. `warm` loads pyarrow on a given runtime even for a small input,
    which pays if the runtime counts again.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    # A checkpoint knows a dataset by the options given to it, so the default is left unsaid.
    lenient = {} if on_malformed == "fail" else {"on_malformed": on_malformed}
    text = dataset("text", *paths, encoding=encoding, blocks=True, **lenient)
    counts: Counter[str] = Counter()
    words = 0
    with granules.Runtime() if runtime is None else nullcontext(runtime) as rt:
        count = Count(progress is not None and checkpoint is None, warm and runtime is not None)
        job = rt.submit(count, instances=rt.cores, datasets={"text": text}, checkpoint=checkpoint)
        with attending(job, None):
            # What iterating has taken, a later run is not given.
            for report in job if checkpoint is None else job.result():
                if isinstance(report, Counts):
                    report.add_to(counts)
                elif isinstance(report, dict):  # from a checkpoint of format 1
                    counts.update(report)
                elif progress:
                    words += report
                    progress(words)
    return counts


def ranked(counts: Mapping[str, int], top: int | None = None) -> list[tuple[str, int]]:
    """The `top` words with their counts: the commonest first, and equals in code point order."""
    if top is not None:
        return heapq.nsmallest(top, counts.items(), key=lambda item: (-item[1], item[0]))
    # Two stable sorts on plain keys are quicker than one on pairs.
    words = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
    return [(word, counts[word]) for word in words]
