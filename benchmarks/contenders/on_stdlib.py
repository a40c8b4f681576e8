"""The standard library, and bare numpy."""

import os
from collections import Counter

from benchmarks.contenders import each, main


def array(n):
    import numpy as np

    source, target = np.arange(float(8 << 20)), np.empty(8 << 20)
    return each(lambda: np.copyto(target, source), n)[0], target[-1]


def _count(span):
    """Counts the lines that start in a span, in blocks that fit the cache."""
    path, start, end = span
    counts = Counter()
    with open(path, "rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        while (left := end - file.tell()) > 0:
            block = file.read(min(left, 1 << 16))
            if not block.endswith(b"\n"):
                block += file.readline()
            counts.update(block.decode().split())
    return counts


def wordcount(path):
    from multiprocessing import Pool

    size, counts = os.path.getsize(path), Counter()
    spans = [(path, size * i // 8, size * (i + 1) // 8) for i in range(8)]
    with Pool(2) as pool:
        for part in pool.imap_unordered(_count, spans):
            counts.update(part)
    return None, [len(counts), counts.total()]


def start():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        futures = [pool.submit(abs, -1) for _ in range(2)]  # it starts a worker for each
        return None, futures[0].result()


if __name__ == "__main__":
    main(globals())
