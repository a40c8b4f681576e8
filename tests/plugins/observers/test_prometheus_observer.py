import gc
import importlib
import sys
import weakref
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client import CollectorRegistry

from granules import GranulesError, Runtime, Schedule, TaskError
from granules_plugins.observers.prometheus import PrometheusObserver


def test_totals_count_running_and_ended_jobs_once_and_labels_stay_bounded(eventually):
    registry = CollectorRegistry()

    def value(name, **labels):
        return registry.get_sample_value(f"granules_{name}", labels)

    metrics = PrometheusObserver(registry, most_stages=2)
    with metrics, Runtime(nodes=2, transport="inproc", plugins=[metrics]) as rt:
        job = rt.submit(print, instances=3, name="a", schedule=Schedule(every=1e4, at_start=True))
        eventually(lambda: value("rounds_total", stage="a") == 3)
        assert (value("jobs_running"), value("instances", stage="a")) == (1, 3)
        assert value("node_memory_bytes", node="0") > 1e6
        job.stop()
        job.result()
        gone, job = weakref.ref(job), None
        for name in "abcde":
            rt.submit(lambda ctx: None, name=name).result()
            eventually(lambda: value("jobs_running") == 0)
        with pytest.raises(TaskError):
            rt.submit(lambda ctx: 1 / 0, name="a").result()
        eventually(lambda: value("jobs_ended_total", state="failed") == 1)
        assert [value("rounds_total", stage=s) for s in ("a", "b", "c", "(other)")] == [
            5,
            1,
            None,
            3,
        ]
        assert value("jobs_ended_total", state="done") == 6
        assert value("round_failures_total", stage="a") == 1
        assert (value("jobs_running"), value("instances", stage="a")) == (0, None)
        eventually(lambda: gc.collect() >= 0 and gone() is None)
    assert list(registry.collect()) == []


def test_the_server_listens_on_loopback_until_it_is_closed():
    def listening(port):
        found = psutil.Process().net_connections()
        return [c.laddr.ip for c in found if c.status == "LISTEN" and c.laddr.port == port]

    with PrometheusObserver(CollectorRegistry()) as metrics:
        port = metrics.serve(0)
        assert listening(port) == ["127.0.0.1"]
        with pytest.raises(GranulesError, match="cannot be served"):
            metrics.serve(port)
        with Runtime(nodes=1, transport="inproc") as rt:
            rt.submit(lambda ctx: None, name='a"\nb', observer=metrics).result()
        client = HTTPConnection("127.0.0.1", port)
        client.request("GET", "/metrics")
        assert b'granules_rounds_total{stage="a\\"\\nb"} 1.0' in client.getresponse().read()
        client.close()
    assert listening(port) == []


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, PrometheusObserver.__module__)
    with pytest.raises(ImportError, match=r'pip install "\.\[prometheus\]"'):
        importlib.import_module(PrometheusObserver.__module__)
