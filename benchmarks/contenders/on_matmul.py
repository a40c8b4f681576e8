"""A product from file to file. Each contender is timed as a whole command."""

import subprocess
import sys
from time import perf_counter

import numpy as np

from benchmarks.contenders import main
from benchmarks.inputs import folder

NUMPY = "import sys, numpy as np; a, b, c = sys.argv[1:]; np.save(c, np.load(a) @ np.load(b))"


def _timed(*arguments):
    out = folder() / "product.npy"
    start = perf_counter()
    subprocess.run([sys.executable, *arguments, out], check=True)
    seconds = perf_counter() - start
    product = np.load(out)
    weights = np.random.default_rng(0).random(len(product))  # so that a misplaced tile shows
    return seconds, float(weights @ (product - product.mean()) @ weights[::-1])


def granules(path, flags=()):
    return _timed("-m", "granules_apps", "matmul", path, path, *flags, "-o")


def numpy(path):
    return _timed("-c", NUMPY, path, path)


if __name__ == "__main__":
    main(globals())
