"""Inputs that the benchmarks make for themselves. They are removed at the end, unless kept."""

import atexit
import functools
import math
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

LATIN = "abcdefghijklmnopqrstuvwxyz"
VOCABULARIES = {  # letters, the shortest and longest word, distinct words, and words in all
    "plain": (LATIN, 2, 9, 50_000, 4_000_000),
    "long": (LATIN + "/._-0123456789", 20, 60, 100_000, 2_000_000),
    "cyrillic": ("абвгдежзиклмнопрстуфхцчшыэюя", 3, 12, 100_000, 4_000_000),
}
COLUMNS = {"id": int, "city": str, "user": str, "value": int, "price": float}
_kept = None


class Size(NamedTuple):
    """A factor on every count, and a seed for what is drawn."""

    scale: float = 1.0
    seed: int = 0

    def of(self, count, least=4):
        return max(round(count * self.scale), least)

    def rng(self, stream=0):
        import numpy as np

        return np.random.default_rng(100 * self.seed + stream)

    def __str__(self):
        return f"x{self.scale:g}-seed{self.seed}"


@functools.cache
def folder():
    """This process's own, for as long as it runs."""
    made = tempfile.mkdtemp(prefix="granules-bench-")
    atexit.register(shutil.rmtree, made)
    return Path(made)


def keep_in(path):
    global _kept
    _kept = path


def made_once(name):
    """Turns `write(path, *args)` into a function of `args` that gives the finished file's path.

    `name` is formatted with `args`. The file is in the page cache by then.
    """

    def decorate(write):
        @functools.cache
        @functools.wraps(write)
        def make(*args):
            path = (_kept or folder()) / name.format(*args)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(unfinished := path.with_name(f"unfinished-{path.name}"), *args)
                unfinished.rename(path)
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass
            return str(path)

        return make

    return decorate


def _zipf_lines(rng, letters, shortest, longest, distinct, count):
    """Lines of twelve words, which are drawn by Zipf's law."""
    import numpy as np

    alphabet, lengths = np.array(list(letters)), rng.integers(shortest, longest + 1, distinct)
    vocabulary = np.array(["".join(rng.choice(alphabet, n)) for n in lengths], object)
    weights = 1 / np.arange(1, distinct + 1)
    drawn = rng.choice(vocabulary, count, p=weights / weights.sum()).tolist()
    return "".join(" ".join(drawn[at : at + 12]) + "\n" for at in range(0, count, 12)).encode()


@made_once("text-{}.txt")
def text(path, megabytes):
    """One block of short words, over and over."""
    block = _zipf_lines(Size().rng(), LATIN, 2, 9, 50_000, 1_440_000)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1_000_000:
            file.write(block)


@made_once("{}-{}.txt")
def words(path, kind, size):
    *spelling, distinct, count = VOCABULARIES[kind]
    path.write_bytes(_zipf_lines(size.rng(1), *spelling, size.of(distinct), size.of(count)))


@made_once("ids-{}.txt")
def ids(path, size):
    """One on each line, and few that come more than twice."""
    rng = size.rng()
    drawn = rng.choice(rng.integers(1 << 40, 1 << 47, size.of(500_000)), size.of(1_000_000))
    path.write_text("".join(map("{:x}\n".format, drawn.tolist())))


def frame(count, size):
    """A polars frame of `COLUMNS`, with 100 cities and up to a million users."""
    import polars as pl

    rng, numbers = size.rng(2), pl.int_range(count, eager=True)
    cities, values = rng.integers(0, 100, count), rng.integers(0, 1000, count)
    columns = [numbers, cities, numbers * 7919 % size.of(1_000_000), values]
    columns.append(rng.random(count).round(4) + 1)
    named = pl.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
    return named.with_columns(pl.format(name + "{}", name).alias(name) for name in ("city", "user"))


@made_once("rows-{1}-{2}.{0}")
def table(path, kind, count, size):
    import polars as pl

    rows = frame(size.of(count), size)
    if kind == "quoted.csv":
        rows = rows.with_columns(pl.col("city") + ', "old" town')
        rows.write_csv(path, quote_style="non_numeric")
    elif kind == "parquet":
        rows.write_parquet(path, compression="snappy", row_group_size=125_000)
    else:
        {"csv": rows.write_csv, "jsonl": rows.write_ndjson}[kind](path)


@made_once("points-{}.csv")
def points(path, size):
    """In 16 clusters, with 8 columns."""
    import polars as pl

    rng, count = size.rng(), size.of(500_000)
    centres = rng.normal(size=(16, 8))
    rows = 4 * centres[rng.integers(0, 16, count)] + rng.normal(size=(count, 8))
    pl.DataFrame(rows.round(6), schema=[f"x{axis}" for axis in range(8)]).write_csv(path)


@made_once("{}-{}.e")
def edges(path, shape, size):
    """Lines of source, target and weight. The vertices are numbered from 0, without gaps."""
    import polars as pl

    sources, targets = {"grid": _grid, "powerlaw": _power_law}[shape](size)
    weights = size.rng(3).integers(1, 100, len(sources))
    pl.DataFrame([sources, targets, weights]).write_csv(path, separator=" ", include_header=False)


def _grid(size):
    import numpy as np

    side = math.isqrt(size.of(400 * 400))
    at = np.arange(side * side).reshape(side, side)
    return np.append(at[:, :-1], at[:-1]), np.append(at[:, 1:], at[1:])


def _power_law(size):
    """Chung and Lu's model with exponent 2.5, less its loops and repeated edges."""
    import numpy as np

    rng, count = size.rng(), size.of(200_000)
    weights, names = np.arange(1, count + 1) ** (-2 / 3), rng.permutation(count)
    pairs = rng.choice(names, (size.of(1_500_000), 2), p=weights / weights.sum())
    pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    renumbered = np.unique(pairs, return_inverse=True)[1].reshape(-1, 2)
    return rng.permutation(renumbered).T


@made_once("server-{}-{}.log")
def log(path, blocks, size):
    """A server's log: so many copies of one block of 20 MB."""
    rng, count = size.rng(), size.of(200_000, least=10_000)
    levels = {"INFO": 0.6, "DEBUG": 0.3, "WARN": 0.09, "ERROR": 0.01}
    events = {"request served": 0.7, "cache miss": 0.297}
    events |= dict.fromkeys(["Timed out", "connection refused", "disk full"], 0.001)
    drawn = [rng.choice(list(odds), count, p=list(odds.values())) for odds in (levels, events)]
    items = rng.integers(0, 10**7, count).tolist()
    block = "".join(
        f"2026-03-01T10:{n // 60 % 60:02}:{n % 60:02}Z {level} worker-{item % 64} {event} "
        f"path=/api/v2/items/{item} took={item % 1003}ms user=u{item % 9973}\n"
        for n, (level, event, item) in enumerate(zip(*drawn, items, strict=True))
    )
    with path.open("w") as file:
        file.writelines([block] * blocks)


@made_once("matrix-{}.npy")
def matrix(path, order):
    """A square of random doubles."""
    import numpy as np

    np.save(path, np.random.default_rng(order).random((order, order)))
