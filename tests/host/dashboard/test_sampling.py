import gc
import json
import time
import weakref

import psutil

from granules import Checkpoint, Graph, Runtime, Schedule
from granules.host.dashboard import budget, jobs, sampler, site, timeline
from granules.host.dashboard.jobs import Followed

OFTEN = Schedule(every=0.005)


def nothing(ctx):
    pass


def fail(ctx):
    raise ValueError("no luck")


def exchange(ctx):
    while True:
        ctx.allreduce(1)


def kinds(job):
    drawn = job.get("timeline")
    return {drawn["kinds"][span[1]] for span in drawn["spans"]} if drawn else set()


def test_fast_supersteps_are_shown_as_a_bounded_sample(rt, status, eventually):
    rt.start_bsp(exchange, size=2)

    def sampled():
        job = status(rt)["job"]
        whole = job.get("timeline") and kinds(job) == {"round", "compute", "exchange"}
        return whole and job["timeline"]["sampled"] and job

    job = eventually(sampled, 60)
    assert len(job["timeline"]["spans"]) <= 2 * timeline.MOST_SPANS
    assert job["stages"][0]["supersteps"] > 0


def test_a_traced_job_that_nobody_watched_has_a_timeline(rt, status):
    rt.dashboard()
    job = rt.submit(nothing, trace=True)
    job.result()
    assert "round" in kinds(status(rt, job)["job"])


def test_ended_jobs_are_let_go_and_push_out_no_failed_one(rt, status, eventually):
    rt.dashboard()
    failed = rt.submit(fail)
    eventually(failed.done)
    for _ in range(3 * sampler.MOST_ENDED):
        (job := rt.submit(nothing)).result()
    last = weakref.ref(job)
    del job
    eventually(lambda: gc.collect() < 0 or last() is None)
    found = status(rt, failed)
    assert [job["state"] for job in found["jobs"]] == ["done"] * sampler.MOST_ENDED + ["failed"]
    (error,) = found["job"]["errors"]
    assert "ValueError: no luck" in error["title"]
    assert "in fail" in error["text"]


def test_errors_that_a_job_survives_and_its_checkpoints_are_shown(rt, status, eventually, tmp_path):
    rt.dashboard()
    saving = Checkpoint(tmp_path, 3600)
    job = rt.submit(fail, schedule=OFTEN, on_error="continue", checkpoint=saving)
    job.checkpoint()
    shown = eventually(lambda: (one := status(rt)["job"])["errors"] and one["events"] and one)
    assert "no luck" in shown["errors"][0]["text"]
    assert shown["checkpoints"]["count"] == job.stats().checkpoints > 0
    assert shown["events"][0]["text"].startswith("checkpoint ")


def test_a_lost_node_shows_in_the_errors_of_its_job(status, eventually):
    with Runtime(nodes=1) as rt:
        job = rt.submit(lambda ctx: time.sleep(60))
        eventually(lambda: status(rt)["job"]["stacks"])
        psutil.Process(job.stats().nodes[0].pid).kill()
        errors = eventually(lambda: status(rt, job)["job"]["errors"])
        assert errors[0]["title"].startswith("NodeLost: node 0")


def test_the_answer_is_small_with_many_instances_and_stages(rt, status, eventually):
    graph = Graph()
    graph.add(nothing, 10_000, schedule=Schedule(every=0.5), name="wide" * 1000)
    for _ in range(100):
        graph.add(nothing)
    rt.submit(graph, metadata=dict.fromkeys(range(1000), "x" * 10000))
    found = eventually(lambda: (found := status(rt))["job"].get("timeline") and found)
    assert (found["job"]["instances"], found["job"]["more_stages"]) == (10_100, 61)
    assert len(found["job"]["timeline"]["lanes"]) <= timeline.MOST_LANES
    assert len(json.dumps(found)) < 50_000


def test_many_tabs_share_one_sample_and_are_told_to_ask_less_often(rt, get, monkeypatch):
    monkeypatch.setattr(sampler, "INTERVAL", 600)
    monkeypatch.setattr(site, "SLOT", 5)
    counted, count = [], Followed.count
    monkeypatch.setattr(Followed, "count", lambda job: counted.append(job) or count(job))
    rt.submit(nothing, schedule=OFTEN)
    answers = [get(f"{rt.dashboard()}status.json") for _ in range(20)]
    assert len(counted) == len({body for _, _, body in answers}) == 1
    assert float(answers[-1][1]["Granules-Pause"]) == site.LONGEST_PAUSE


def test_costly_counters_wait_while_the_timeline_goes_on(rt, status, eventually, monkeypatch):
    count = Followed.count
    monkeypatch.setattr(jobs, "SECOND_COUNT", 600)
    monkeypatch.setattr(Followed, "count", lambda job: count(job) + 600 * budget.SHARE)
    rt.submit(nothing, schedule=OFTEN)
    first = status(rt)["job"]
    later = eventually(lambda: "round" in kinds(job := status(rt)["job"]) and job)
    assert later["counted"] == first["counted"]
