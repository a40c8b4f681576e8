"""PageRank beside one scipy.sparse process, and `granules exec` beside `xargs -P`."""

import hashlib
import random
import subprocess
import sys
from time import perf_counter

import numpy as np

from benchmarks.contenders import main
from benchmarks.inputs import folder
from granules import Runtime, dataset, usable_cores
from granules_apps.graph.edges import find_listing
from granules_apps.graph.tasks import Iterate, Question
from granules_plugins.datasets.lines.blocks import TextFile
from granules_plugins.datasets.options import text_encoding

WARM_UP = 3


def pagerank(path, n):
    class Timed(Iterate):
        def run(self, ctx):
            if ctx.index == 0 and ctx.round in (WARM_UP, WARM_UP + n):
                ctx.report(perf_counter())
            super().run(ctx)

    listing = find_listing(TextFile(path, text_encoding("utf-8")), 2, False, print)
    task = Timed(Question("pagerank", path, None, False, None, WARM_UP + n + 1), {"edges": listing})
    with Runtime() as rt:
        edges = {"edges": dataset("text", path)}
        reports = rt.submit(task, instances=rt.cores, gang=True, datasets=edges).result()
    start, end = (report for report in reports if isinstance(report, float))
    squares = sum((part.values**2).sum() for part in reports if not isinstance(part, float))
    return (end - start) / n, float(squares)


def sparse_pagerank(path, n):
    from scipy.sparse import csr_matrix

    pairs = np.loadtxt(path, np.int32)
    numbers = np.cumsum(np.bincount(pairs.ravel()) > 0, dtype=np.int32) - 1
    (sources, targets), count = numbers[pairs].T, int(numbers[-1]) + 1
    degrees = np.bincount(sources, minlength=count)
    matrix = csr_matrix((0.85 / degrees[sources], (targets, sources)), shape=(count, count))
    dangling, ranks, times = np.flatnonzero(degrees == 0), np.full(count, 1 / count), []
    for _ in range(WARM_UP + n + 1):
        times.append(perf_counter())
        everyone = (0.15 + 0.85 * ranks[dangling].sum()) / count
        ranks = matrix @ ranks
        ranks += everyone
    return (times[-1] - times[WARM_UP]) / n, float((ranks**2).sum())


def _files(megabytes):
    """Sparse files, of sizes that are log-normal around a median."""
    rng, paths = random.Random(0), [str(folder() / f"{n}.bin") for n in range(256)]
    for path in paths:
        with open(path, "wb") as file:
            file.truncate(int(megabytes * 1e6 * rng.lognormvariate(0, 1)))
    return paths


def _timed(command, **options):
    start = perf_counter()
    done = subprocess.run(command, capture_output=True, check=True, text=True, **options)
    sums = sorted(line.split()[0] for line in done.stdout.splitlines())
    return perf_counter() - start, hashlib.sha256("".join(sums).encode()).hexdigest()


def granules_exec(megabytes, jobs=None):
    command = [sys.executable, "-m", "granules_apps", "exec", "sha512sum {}"]
    command += ["--jobs", str(jobs)] if jobs else []
    return _timed([*command, *_files(megabytes)])


def xargs(megabytes, jobs=None):
    command = ["xargs", "-0", "-n", "1", "-P", str(jobs or usable_cores()), "sha512sum"]
    return _timed(command, input="\0".join(_files(megabytes)))


if __name__ == "__main__":
    main(globals())
