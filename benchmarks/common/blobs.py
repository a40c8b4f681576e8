"""Points in overlapping clusters, and a first guess that is far from them."""

import numpy as np


def blobs(count):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-4, 4, (16, 8))
    rows = rng.standard_normal((count, 8))
    rows += centres[rng.integers(16, size=count)]
    return rows, rows[:16].copy()
