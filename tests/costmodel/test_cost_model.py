import json
import subprocess
import sys

import attrs
import numpy as np
import pytest
from pytest import approx

from granules import Calibration, GranulesError, GraphError, Loading, Runtime, Step
from granules.costmodel.formulas import CALLS, LARGE, SLOT
from granules.model.stats import Superstep
from granules.node.gang import board, folding

US = 1e-6


def level(barriers, g):
    line = [[0, 0], [1e6, g * 1e6]]
    rows = [{"p": p, "r": 1e9, "g": g, "l": time * US} for p, time in barriers.items()]
    return {"rows": rows, "exchange": line, "reduce": line, "frame": 2 * US}


# Round numbers, so that each expectation can be worked out by hand.
STATED = {
    "nodes": 2,
    "machines": 1,
    "cores": 2,
    "r": 1e9,
    "entry": 0.1 * US,
    "within": "shared memory",
    "levels": {
        "threads": level({1: 1, 2: 20}, 2e-10),
        "shared memory": level({2: 6}, 1e-9),
        "network": level({2: 101}, 1e-8),
    },
    "startup": {"launch": 1, "imports": 0.5, "connect": 0.1, "deploy": 0.01, "deploy_node": 0.001},
    "loading": {"read": 1e-9, "share": 2e-9},
}
MODEL = Calibration.from_json(json.dumps(STATED))


def test_stated_supersteps_cost_work_plus_g_h_plus_l_plus_the_start():
    step = Step(flops=1e6, seconds=0.002, bytes=1e5, messages=3, repeat=100)
    found = MODEL.predict([step], loading=Loading(read=1e8, share=1e8))
    assert found.startup_parts == approx(
        {"launching": 1.5, "connecting": 0.1, "deploying": 0.011, "loading": 0.3}
    )
    assert list(found.parts.values()) == approx([0.3, 0.03, 600 * US, 1.911])
    assert (found.total, found.limit) == (approx(2.2416), "startup")
    larger = MODEL.predict(step, work=8, traffic=4, steps=2, cold=False)
    assert list(larger.parts.values()) == approx([4.8, 0.24, 1200 * US, 0.011])


@pytest.mark.parametrize(
    ("layout", "microseconds"),
    [
        ({"nodes": 1}, 1),
        ({"nodes": 1, "members": 2}, 20),
        ({"nodes": 8}, 6 + 6 * 0.1),
        ({"nodes": 64}, 6 + 62 * 0.1),
        ({"nodes": 2, "machines": 2}, 101),
        ({"nodes": 8, "machines": 2}, 2 * 6.2 + 100),
        ({"nodes": 8, "machines": 8}, 1 + 100 + 6 * 2),
        ({"nodes": 16, "machines": 16}, 1 + 4 * 100),
        ({"nodes": 32, "machines": 16}, 2 * 6 + 4 * 100),
    ],
)
def test_a_barrier_is_a_board_and_then_hops_among_leaders(layout, microseconds):
    assert MODEL.predict(Step(), **layout).synchronisation == approx(microseconds * US)


def test_the_formulas_change_path_at_the_engines_sizes():
    assert (SLOT, LARGE) == (board.SLOT, folding.LARGE)


def test_nodes_without_a_board_meet_by_frames():
    framed = attrs.evolve(MODEL, board=False)
    assert framed.predict(Step(), nodes=8).synchronisation == approx((6 + 6 * 2) * US)
    assert framed.predict(Step(), nodes=64).synchronisation == approx((1 + 6 * 5) * US)


def values(call, **layout):
    """The time of a call on 1 MB, in swaps of that between two nodes of a machine."""
    return MODEL.predict(Step(call, bytes=1e6), **layout).communication * 1000


def test_each_call_costs_what_it_copies_and_sends():
    assert values("halo", nodes=4) == values("halo", nodes=512) == approx(2)
    assert values("shift", nodes=8, machines=2) == approx(10)
    assert values("allgather", nodes=2) == values("alltoall", nodes=2) == approx(1)
    assert values("alltoall", nodes=8) == approx(5, rel=0.01)
    # One value crosses to the other machine, whatever the number of nodes there.
    assert values("broadcast", nodes=8, machines=2) == approx(10 + 2 / 3, rel=0.01)
    assert [values(call, nodes=1) for call in CALLS] == [0] * len(CALLS)


def test_a_large_allreduce_folds_in_shares_and_so_hardly_grows_with_the_gang():
    assert values("allreduce", nodes=2) == approx(1)
    assert [values("allreduce", nodes=p) for p in (4, 64)] == approx([1.5, 1.5], rel=0.05)
    for p in 2, 4, 64:
        assert values("allreduce", nodes=p, machines=p) == approx(10 * 2 * (p - 1) / p)


def test_an_exchange_waits_only_for_its_neighbours():
    step = Step("exchange", bytes=1e6, messages=6)
    for nodes in 8, 512:
        found = MODEL.predict(step, nodes=nodes)
        assert (found.communication, found.synchronisation) == approx((6e-3, 6 * US))


def test_members_beyond_the_cores_take_turns():
    step = Step(seconds=1, flops=1e9)
    assert MODEL.predict(step, nodes=8).compute == approx(2)
    assert MODEL.predict(step, nodes=8, cores=2, members=8).compute == approx(8)


def rewritten(stats, change):
    stage = stats.stages["loop"]
    steps = [change(step) for step in stage.gang.supersteps]
    stage = attrs.evolve(stage, gang=attrs.evolve(stage.gang, supersteps=steps))
    return attrs.evolve(stats, stages={"loop": stage})


def test_waits_beyond_the_formulas_grow_with_the_traffic_less_the_baselines():
    def loop(ctx):
        for _ in range(10):
            ctx.exchange({1 - ctx.index: np.ones(100)})

    with Runtime(nodes=2, transport="inproc") as rt:
        job = rt.submit(loop, instances=2, gang=True)
        job.result()
        small = rewritten(job.stats(), lambda step: Superstep(1, step.h, 0.3 + 6 * US, 1))
        empty = rewritten(job.stats(), lambda step: Superstep(0, step.h, 0.1 + 6 * US, 0))
    found = MODEL.predict(small, baseline=empty, calls="exchange", work=8, traffic=4, steps=2)
    assert list(found.parts.values())[:3] == approx([16, 1.6, 0.2 + 12 * US])


def test_a_small_run_scales_to_another_size_node_count_and_machine():
    def loop(ctx):
        for _ in range(10):
            ctx.allreduce(np.ones(12_500))

    def with_work(stats, seconds):
        return rewritten(stats, lambda step: Superstep(seconds, step.h, 6 * US + step.h * 1e-9, 0))

    with Runtime(nodes=2, transport="inproc") as rt:
        job, plain = rt.submit(loop, instances=2, gang=True), rt.submit(lambda ctx: None)
        job.result()
        small, empty = with_work(job.stats(), 0.01), with_work(job.stats(), 0.002)
        with pytest.raises(GraphError, match="no gang"):
            MODEL.predict(plain.stats())
        job = rt.submit(loop, gang=True)
        job.result()
        with pytest.raises(GraphError, match="a gang of one"):
            MODEL.predict(job.stats(), nodes=2)

    def parts(model=MODEL, **options):
        return list(model.predict(small, calls="allreduce", **options).parts.values())[:3]

    assert parts() == approx([0.11, 1e-3, 66 * US])
    assert parts(work=4, traffic=2, steps=3) == approx([31 * 0.04, 6e-3, 186 * US])
    assert parts(nodes=8) == approx([0.11 / 4, 1.5e-3, 11 * 6.6 * US])
    assert parts(work=10, baseline=empty)[0] == approx(11 * 0.082)
    assert parts(attrs.evolve(MODEL, r=2e9), measured_on=MODEL)[0] == approx(0.055)


def test_a_level_that_was_not_measured_is_refused_until_it_is_merged_in():
    local = attrs.evolve(MODEL, levels={"threads": MODEL.levels["threads"]})
    with pytest.raises(GranulesError, match="no network level"):
        local.predict(Step(), nodes=2, machines=2)
    assert local.merged(MODEL) == MODEL


def test_bad_arguments_and_files_are_named():
    for call, message in [
        (lambda: Step("alreduce"), "allreduce"),
        (lambda: Step(bytes=-1), "bytes must be"),
        (lambda: MODEL.predict(Step(), work=float("nan")), "work must be"),
        (lambda: MODEL.predict(Step(), nodes=2, machines=3), "3 machines"),
        (lambda: MODEL.predict([1]), "list of Step"),
        (lambda: Calibration.from_json("{}"), "lacks 'levels'"),
        (lambda: Calibration.from_json("level p"), "not a calibration"),
        (lambda: Calibration.from_json(json.dumps(STATED | {"r": 0})), "not a calibration"),
    ]:
        with pytest.raises(GranulesError, match=message):
            call()


@pytest.mark.usefixtures("as_installed")
def test_the_command_measures_each_level_and_its_json_gives_the_table():
    command = [sys.executable, "-m", "granules_apps", "calibrate", "--json", "--nodes", "2"]
    text = subprocess.check_output([*command, "--transport", "tcp", "--passes", "1"], text=True)
    found = Calibration.from_json(text)
    assert found.to_json() == text.strip()
    assert list(found.levels) == ["threads", "network"] and not found.board
    (pair,) = found.levels["network"].rows
    assert min(pair.r, pair.g, pair.l) > 0
    assert found.startup.launch > 0 and all(attrs.astuple(found.loading))
    assert ["network", "2", f"{pair.r / 1e6:,.0f}"] in [
        line.split()[:3] for line in str(found).splitlines()
    ]
