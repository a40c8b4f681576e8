import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from granules import Runtime
from granules.host.dashboard import budget, sampler, site


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """Samples come twenty times as often, whatever they cost."""
    monkeypatch.setattr(sampler, "INTERVAL", 0.05)
    monkeypatch.setattr(site, "INTERVAL", 0.05)
    monkeypatch.setattr(site, "SLOT", 0.01)
    monkeypatch.setattr(budget, "SHARE", 1.0)


@pytest.fixture
def rt():
    with Runtime(nodes=2, transport="inproc") as runtime:
        yield runtime


@pytest.fixture
def get():
    def get(address, method="GET", **headers):
        url = urlsplit(address)
        with closing(HTTPConnection(url.netloc, timeout=20)) as connection:
            connection.request(method, f"{url.path}?{url.query}", headers=headers)
            answer = connection.getresponse()
            return answer.status, answer.headers, answer.read()

    return get


@pytest.fixture
def status(get):
    def status(rt, job=None):
        return json.loads(get(f"{rt.dashboard()}status.json?job={job.id if job else ''}")[2])

    return status
