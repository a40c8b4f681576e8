"""Runtimes and pools of two workers. Each is started and used once, and then serves every row."""

import multiprocessing
from functools import cache

from benchmarks.contenders import closed_at_end

FORK = multiprocessing.get_context("fork")


@cache
def runtime():
    import numpy as np

    from granules import Runtime

    rt = closed_at_end(Runtime(nodes=2))
    rt.bsp(lambda ctx: ctx.allreduce(np.ones(2)))
    return rt


@cache
def pool():
    made = closed_at_end(FORK.Pool(2))
    made.map(abs, range(8), 1)
    return made


@cache
def loky_executor():
    import loky

    made = closed_at_end(loky.get_reusable_executor(2))
    list(made.map(abs, range(100)))
    return made


@cache
def duckdb():
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    db = closed_at_end(duckdb.connect(config={"threads": 2, **offline}))
    db.sql("SELECT 1").fetchall()
    return db


@cache
def pyarrow():
    import pandas  # noqa: F401 (pyarrow would import it while it is timed)
    import pyarrow as pa

    pa.set_cpu_count(2)
    return pa
