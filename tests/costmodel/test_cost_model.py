import json
import subprocess
import sys

import attrs
import numpy as np
import pytest
from pytest import approx

from granules import Calibration, GranulesError, GraphError, Loading, Runtime, Step
from granules.costmodel.formulas import CALLS
from granules.model.stats import Superstep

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
        ({"nodes": 8}, 1 + 5 + 6 * 2),
        ({"nodes": 64}, 1 + 6 * 5 + 6.4),
        ({"nodes": 2, "machines": 2}, 101),
        ({"nodes": 8, "machines": 2}, 1 + (2 * 5 + 2 * 2) + 100 + 3 * 0.8),
        ({"nodes": 16, "machines": 16}, 1 + 4 * 100 + 1.6),
    ],
)
def test_a_barrier_is_direct_then_takes_log_p_hops_and_has_two_tiers(layout, microseconds):
    assert MODEL.predict(Step(), **layout).synchronisation == approx(microseconds * US)


def test_each_call_costs_what_it_sends():
    def values(call, **layout):
        return MODEL.predict(Step(call, bytes=1e6), **layout).communication * 1000

    assert values("halo", nodes=4) == values("halo", nodes=512) == approx(2)
    assert values("shift", nodes=8, machines=2) == approx(10)
    for call in "allreduce", "gather", "scatter", "alltoall":
        assert values(call, nodes=8) == approx(7)
    # One value crosses to the other machine, whatever the number of nodes there.
    assert values("broadcast", nodes=8, machines=2) == approx(10 + 3 + 0.1)
    assert values("allreduce", nodes=16, machines=2) < values("allgather", nodes=16, machines=2) / 3
    assert [values(call, nodes=1) for call in CALLS] == [0] * len(CALLS)


def test_members_beyond_the_cores_take_turns():
    step = Step(seconds=1, flops=1e9)
    assert MODEL.predict(step, nodes=8).compute == approx(2)
    assert MODEL.predict(step, nodes=8, cores=2, members=8).compute == approx(8)


def test_a_small_run_scales_to_another_size_node_count_and_machine():
    def loop(ctx):
        for _ in range(10):
            ctx.allreduce(np.ones(12_500))

    def with_work(stats, seconds):
        stage = stats.stages["loop"]
        steps = [Superstep(seconds, s.h, 1.0, seconds) for s in stage.gang.supersteps]
        stage = attrs.evolve(stage, gang=attrs.evolve(stage.gang, supersteps=steps))
        return attrs.evolve(stats, stages={"loop": stage})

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
    assert parts(nodes=8) == approx([0.11 / 4, 7e-3, 198 * US])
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


def test_the_command_measures_each_level_and_its_json_gives_the_table():
    command = [sys.executable, "-m", "granules_apps", "calibrate", "--json", "--nodes", "2"]
    text = subprocess.check_output([*command, "--transport", "tcp", "--passes", "1"], text=True)
    found = Calibration.from_json(text)
    assert found.to_json() == text.strip()
    assert list(found.levels) == ["threads", "network"]
    (pair,) = found.levels["network"].rows
    assert min(pair.r, pair.g, pair.l) > 0
    assert found.startup.launch > 0 and all(attrs.astuple(found.loading))
    assert ["network", "2", f"{pair.r / 1e6:,.0f}"] in [
        line.split()[:3] for line in str(found).splitlines()
    ]
