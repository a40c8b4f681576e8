"""A slip in a call is answered with what was meant."""

import pytest

from granules import GranulesError, GraphError, Task, TaskError, dataset


class Broken(Task):
    def run(self, ctx):
        raise ValueError("the cause")


@pytest.mark.parametrize(
    ("method", "option", "meant"),
    [
        ("submit", "size", "instances"),
        ("submit", "checkpoints", "checkpoint"),
        ("submit", "dataset", "datasets"),
        ("bsp", "instances", "size"),
        ("gang", "instances", "size"),
    ],
)
def test_an_unknown_option_names_the_one_that_was_meant(rt, method, option, meant):
    with pytest.raises(TypeError, match=f"unknown option '{option}': did you mean '{meant}'"):
        getattr(rt, method)(print, **{option: 2})


@pytest.mark.parametrize("task", [Broken, Broken()])
def test_bsp_says_how_to_run_a_task(rt, task):
    with pytest.raises(GraphError, match=r"function of ctx, not Broken.*gang=True"):
        rt.bsp(task)


@pytest.mark.parametrize("mode", ["overwrite", "w"])
def test_another_word_for_a_mode_leads_to_ours(rt, tmp_path, mode):
    with pytest.raises(GranulesError, match="did you mean 'replace'"):
        rt.submit(print, datasets={"out": dataset("text", tmp_path / "out", mode=mode)})


def test_a_call_to_a_job_that_has_failed_gives_the_cause(rt):
    job = rt.submit(Broken())
    with pytest.raises(TaskError):
        job.result(60)
    with pytest.raises(GranulesError, match=r"takes no calls: .*ValueError: the cause"):
        job.call("Broken", "run")
