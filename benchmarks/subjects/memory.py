"""Peak memory at ten times the input, beside that at the usual size.

Each piece of work is a fresh process, which is watched with all that it starts.
"""

import json
import subprocess
import sys
from functools import partial

from benchmarks import inputs
from benchmarks.contenders import main
from benchmarks.harness.memory import Limits, Watch
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

PERIOD = 0.005


def workloads(size):
    def row(name, work, amount, usual, **options):
        sizes = {"usual": partial(amount, usual), "large": partial(amount, 10 * usual)}
        return Row(name, {"work": work, **sizes, "options": options}, group=EXTRA)

    def reading(kind):
        def path(count):
            return inputs.table(kind, count, size)

        return row(f"reading {kind} as tables", "read_tables", path, 1_000_000, kind=kind)

    rows = [
        reading("csv"),
        reading("parquet"),
        row("writing parquet", "write_parquet", size.of, 1_000_000, seed=size.seed),
        row("keyed records", "send_records", size.of, 400_000, seed=size.seed),
        row("grep", "grep", lambda blocks: inputs.log(blocks, size), 5),
    ]
    contenders = [
        Contender("Granules", __name__, "peak", {"which": "large"}),
        Contender("a tenth of the input", __name__, "peak", {"which": "usual"}, most=1.2),
    ]
    title = "Peak memory at ten times the input"
    yield Workload("memory", title, {}, contenders, unit="B", rows=rows)


def peak(work, which, options, **amounts):
    call = json.dumps([[work, {"amount": amounts[which], **options}]])
    with Watch(Limits(), PERIOD) as watch:
        command = [sys.executable, "-m", __spec__.name, work, call]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return watch.peak, None


def read_tables(amount, kind):
    from benchmarks.common.warm import runtime
    from benchmarks.subjects.read import read

    read(runtime(), kind, amount, tables=True)


def write_parquet(amount, seed):
    import numpy as np

    from benchmarks.common.warm import runtime
    from benchmarks.subjects.write import TABLE_ROWS, arrow_table
    from granules import dataset

    def writer(ctx):
        for low in range(0, amount, TABLE_ROWS)[ctx.index :: ctx.size]:
            ctx.write("out", arrow_table(np.arange(low, min(low + TABLE_ROWS, amount)), seed))

    out = dataset("parquet", inputs.folder() / "out.parquet")
    runtime().submit(writer, instances=2, datasets={"out": out}).result()


def send_records(amount, seed):
    from benchmarks.common.warm import runtime
    from benchmarks.subjects.keyed import graph

    runtime().submit(graph("tuple", amount, seed, many=False)).result()


def grep(amount):
    from benchmarks.subjects.grep import search

    search("Granules", ["-n", "DEBUG"], amount)


if __name__ == "__main__":
    main(globals())
