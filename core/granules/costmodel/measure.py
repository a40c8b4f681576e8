"""Calibration: runs the probes on a deployment, and fits the cost model to their times.

A machine's speed drifts, and noise only ever adds time. So all the experiments take turns, several
times over, and each keeps its least time.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from granules.costmodel import probes
from granules.costmodel.calibration import NETWORK, SHARED, THREADS, Calibration, Startup
from granules.costmodel.forecast import Loading
from granules.costmodel.formulas import Level, Row, links
from granules.model.graph import whole_number
from granules.model.task import dataset
from granules.wire.codec import LARGE

INSTANCES: Final = 200
VALUES: Final = 500
CALLS: Final = 20


class Bench(NamedTuple):
    """A runtime to measure, with what its public names do not tell.

    Of the `runtime`, only `bsp`, `gang`, `submit`, `share`, `stream`, `nodes`, `machines` and
    `cores` are used. `level` is its transport's, and `remote` says that it joins whole machines.
    """

    runtime: Any
    level: str
    remote: bool
    node_cores: int
    launch_time: float


_first_jobs: WeakKeyDictionary[Any, tuple[float, float]] = WeakKeyDictionary()
"""A runtime imports and connects only once, so a later calibration reuses those times."""


def calibrate(bench: Bench, passes: int) -> Calibration:
    rt, passes = bench.runtime, whole_number("passes", passes)
    if rt not in _first_jobs:
        start = perf_counter()
        importing = max(rt.bsp(probes.imports, size=rt.nodes))
        _first_jobs[rt] = importing, perf_counter() - start
    machines: dict[str, list[int]] = {}
    for node, machine in enumerate(rt.machines):
        machines.setdefault(machine, []).append(node)
    within, largest = SHARED if bench.remote else bench.level, max(machines.values(), key=len)
    gangs = {(THREADS, p): [0] * p for p in [1, *_counts(max(4, bench.node_cores))]}
    gangs |= {(within, p): largest[:p] for p in _counts(len(largest))}
    leaders = [nodes[0] for nodes in machines.values()]
    gangs |= {(NETWORK, p): leaders[:p] for p in _counts(len(leaders))}

    least: dict[Any, dict[Any, float]] = defaultdict(dict)

    def keep(group: Any, found: Mapping[Any, float]) -> None:
        for key, seconds in found.items():
            least[group][key] = min(seconds, least[group].get(key, seconds))

    for _ in range(passes):
        for key, placement in gangs.items():
            keep(key, rt.bsp(probes.level, size=len(placement), placement=placement)[0])
        keep("host", rt.bsp(probes.alone, size=1)[0])
        keep("host", {"flop": rt.bsp(probes.rate)[0]})
        keep("host", _from_the_host(rt))

    host, (importing, first) = least["host"], _first_jobs[rt]
    one, opened = host["one"], links(len(largest)) + links(len(machines))
    return Calibration(
        nodes=rt.nodes,
        machines=len(machines),
        cores=rt.cores,
        r=1 / host["flop"],
        entry=host["entry"],
        within=within,
        board=within == SHARED or _has_board(rt, largest),
        levels={
            name: _level({p: least[level, p] for level, p in gangs if level == name})
            for name in dict.fromkeys(name for name, _ in gangs)
        },
        startup=Startup(
            launch=bench.launch_time,
            imports=importing,
            connect=max(first - importing - host["all"], 0) / opened if opened else 0.0,
            deploy=one,
            deploy_node=max(host["all"] - one, 0) / max(rt.nodes - 1, 1),
        ),
        loading=Loading(
            read=host["read"],
            write=host["write"],
            share=host["share"] / probes.LOAD / len(machines),
            publish=host["publish"] / probes.LOAD,
            collect=_beyond(host["collect"], one) / probes.LOAD,
            values=host["values"] / VALUES,
            instances=_beyond(host["instances"], host["all"]) / INSTANCES,
            calls=host["calls"] / CALLS,
        ),
    )


def _has_board(rt: Any, nodes: list[int]) -> bool:
    return len(nodes) > 1 and rt.bsp(probes.has_board, size=len(nodes), placement=nodes)[0]


def _counts(most: int) -> list[int]:
    return sorted({min(1 << power, most) for power in range(1, 11)} - {1})


def _from_the_host(rt: Any) -> dict[str, float]:
    block = np.ones(probes.LOAD, np.uint8)
    runs: dict[str, Callable[[], object]] = {
        "one": lambda: rt.bsp(probes.nothing, size=1),
        "all": lambda: rt.bsp(probes.nothing, size=rt.nodes),
        "instances": lambda: rt.submit(probes.nothing, instances=INSTANCES).result(),
        "collect": lambda: rt.bsp(probes.produce, size=1),
        "share": lambda: rt.share(block),
    }
    found = {}
    for name, run in runs.items():
        start = perf_counter()
        run()
        found[name] = perf_counter() - start
    with rt.gang(probes.Idle(), size=rt.nodes) as gang:
        gang.call("nothing")
        start = perf_counter()
        for _ in range(CALLS):
            gang.call("nothing")
        found["calls"] = perf_counter() - start
    found["publish"] = _publish(rt, np.split(block, 8))
    found["values"] = _publish(rt, [block[:8]] * VALUES)
    return found


def _publish(rt: Any, values: Sequence[Any]) -> float:
    topic = f"calibration-{os.urandom(8).hex()}"
    datasets = {"values": dataset("stream", topic)}
    job = rt.submit(probes.consume, instances=rt.nodes, datasets=datasets)
    try:
        start = perf_counter()
        with rt.stream(topic) as stream:
            for value in values:
                stream.publish(value)
        job.result()
        return perf_counter() - start
    finally:
        job.cancel()


def _beyond(whole: float, part: float) -> float:
    """A difference of two noisy times, which noise must not make nothing."""
    return max(whole - part, whole / 20)


def _level(found: Mapping[int, Mapping[Any, float]]) -> Level:
    def curve(times: Mapping[Any, float], kind: str) -> list[tuple[float, float]]:
        sizes = [size for size in probes.SIZES if (kind, size) in times]
        return [(size, _beyond(times[kind, size], times["l"])) for size in sizes]

    rows = []
    for p, times in found.items():
        points = [point for point in curve(times, "exchange") if point[0] <= probes.G_SIZE]
        size, seconds = points[-1] if points else (1, 0.0)
        rows.append(Row(p, 1 / times["flop"], seconds / size, times["l"]))
    pair = found[2]
    # The same bytes in eight frames and in one. A frame cannot cost more than a whole barrier.
    frame = min(_beyond(pair["pieces"], pair["exchange", 8 * LARGE]) / 7, pair["l"])
    return Level(
        tuple(rows), curve(pair, "exchange"), curve(pair, "reduce"), frame, curve(pair, "gather")
    )
