"""Inputs that the benchmarks make for themselves, and remove when they end."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path


@functools.cache
def folder():
    made = tempfile.mkdtemp(prefix="granules-bench-")
    atexit.register(shutil.rmtree, made)
    return Path(made)


@functools.cache
def text(megabytes):
    """Lines of twelve words, drawn by Zipf's law from a vocabulary of 50,000."""
    import numpy as np

    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(2, 10, 50_000)])
    weights = 1 / np.arange(1, len(words) + 1)
    lines = rng.choice(words, (120_000, 12), p=weights / weights.sum()).tolist()
    block = "".join(" ".join(line) + "\n" for line in lines).encode()
    path = folder() / f"text-{megabytes}.txt"
    with path.open("wb") as file:
        while file.tell() < megabytes * 1_000_000:
            file.write(block)
    return str(path)


@functools.cache
def matrix(order):
    """A .npy file of a square of random doubles."""
    import numpy as np

    path = folder() / f"matrix-{order}.npy"
    np.save(path, np.random.default_rng(order).random((order, order)))
    return str(path)
