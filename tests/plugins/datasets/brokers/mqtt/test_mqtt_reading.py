import json
import re
from itertools import islice
from pathlib import Path

import pytest

from granules import DatasetError, Runtime, TaskError, dataset


def echo(ctx):
    for record in ctx.read("in"):
        ctx.report(record)


def submit(rt, source, **options):
    return rt.submit(echo, datasets={"in": source}, **options)


def drained(job):
    job.stop()
    return list(job)


@pytest.fixture
def rt(serve):
    with Runtime(nodes=1, launcher="thread") as runtime:
        yield runtime


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_all_that_is_sent_between_submit_and_stop_is_read_once(rt, broker, protocol):
    job = submit(rt, broker.dataset(protocol=protocol), instances=3)
    broker.send([0], qos=0)
    broker.send(range(1, 300))
    assert sorted(drained(job)) == list(range(300))


def test_wildcards_match_and_the_topic_comes_on_request(rt, broker):
    pairs = submit(rt, broker.dataset(["a/+/heat", "b/#"], topics=True))
    keyed = submit(rt, broker.dataset("a/#", source="topic"))
    raw = submit(rt, broker.dataset("b/#", format="bytes"))
    for topic in "a/1/heat", "a/1/flow", "b/2/3":
        broker.send(['{"n": 1}'], topic)
    assert sorted(drained(pairs)) == [("a/1/heat", {"n": 1}), ("b/2/3", {"n": 1})]
    assert drained(keyed) == [{"n": 1, "topic": "a/1/heat"}, {"n": 1, "topic": "a/1/flow"}]
    assert drained(raw) == [b'{"n": 1}']


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_a_retained_message_comes_first_unless_it_is_declined(rt, broker, protocol):
    broker.send([1], retain=True)
    jobs = [submit(rt, broker.dataset(retained=r, protocol=protocol)) for r in (True, False)]
    broker.send([2], retain=True)
    assert list(map(drained, jobs)) == [[1, 2], [2]]


def test_the_deletion_of_a_retained_message_is_no_record(rt, broker):
    job = submit(rt, broker.dataset())
    broker.send([1, b"", 2], retain=True)
    assert drained(job) == [1, 2]


def test_a_job_without_checkpoints_leaves_no_session(rt, broker):
    stopped, cancelled = (submit(rt, broker.dataset()) for _ in range(2))
    assert b"granules" in broker.saved()
    drained(stopped)
    cancelled.cancel()
    broker.eventually(lambda: b"granules" not in broker.saved())


@pytest.mark.parametrize(
    ("payload", "cause"), [(b"{oops", "is not JSON"), (b"1" * 200, "200 bytes, and max_bytes")]
)
def test_a_bad_message_fails_the_job_and_stays_on_the_broker(rt, broker, payload, cause):
    options = {"client_id": "mine", "max_bytes": 100}
    job = submit(rt, broker.dataset(**options))
    broker.send([1, payload, 2])
    reports = iter(job)
    assert next(reports) == 1
    with pytest.raises(TaskError, match=f"MQTT topic 't': .*{cause}.*on_malformed"):
        next(reports)
    letters = dataset("jsonl", "bad.jsonl")
    assert drained(submit(rt, broker.dataset(on_malformed=letters, **options))) == [2]
    assert json.loads(Path("bad.jsonl").read_text())["record"] == payload.decode()


def test_skipped_messages_leave_the_others_their_topics(rt, broker):
    pairs = submit(rt, broker.dataset("#", topics=True, on_malformed="skip"))
    keyed = submit(rt, broker.dataset("#", source="at", on_malformed="skip"))
    for topic, payload in zip("abcd", ["oops", "1", '{"at": 0}', "{}"], strict=True):
        broker.send([payload], topic)
    assert drained(pairs) == [("b", 1), ("c", {"at": 0}), ("d", {})]
    assert drained(keyed) == [{"at": "d"}]


def test_event_time_moves_the_watermark(rt, broker):
    def watch(ctx):
        if ctx.read("in"):
            ctx.report(ctx.watermark)

    job = rt.submit(watch, datasets={"in": broker.dataset(time="at", lateness=5)})
    for at in 100, 200, 300:
        broker.send([json.dumps({"at": at})])
        marks = list(islice(job, 1))
    assert marks[0] in (195, 295)
    job.cancel()


@pytest.mark.parametrize(
    ("topic", "options", "message"),
    [
        ("a/#/b", {}, "whole last level"),
        ("a+", {}, "whole level"),
        ("", {}, "a string such as"),
        ("t", {"host": "mqtt://ann:sesame@127.0.0.1"}, "IP address alone"),
        ("t", {"port": "1883"}, "port must be a number"),
        ("t", {"password": "sesame"}, "needs username="),
        ("t", {"source": "topic", "format": "bytes"}, "topics=True"),
        ("t", {"format": "pickle"}, "'json' or 'bytes'"),
    ],
)
def test_a_bad_option_is_refused(rt, broker, topic, options, message):
    with pytest.raises(DatasetError, match=message) as raised:
        submit(rt, broker.dataset(topic, **options))
    assert "sesame" not in str(raised.value)


def test_the_manuals_example_prints_what_it_shows(broker, output):
    page = (Path(__file__).parents[5] / "docs" / "mqtt.md").read_text()
    code, shown = re.search(r"```py\n(.*?)```\n\n```output\n(.*?)```", page, re.S).groups()
    assert output(code.replace("1883", str(broker.port))) == shown.splitlines()


def test_a_stop_does_not_wait_long_for_a_silent_broker(rt, broker, caplog):
    job = submit(rt, broker.dataset(timeout=0.5))
    with broker.frozen():
        job.stop()
        assert job.result(timeout=10) == []
    assert "the job stops without what the MQTT broker" in caplog.text


def test_two_readers_with_one_client_id_are_told_so(rt, broker, eventually, caplog):
    jobs = [submit(rt, broker.dataset(client_id="twin")) for _ in range(2)]
    eventually(
        lambda: "client id 'twin'" in caplog.text or any(job.state == "failed" for job in jobs)
    )
    for job in jobs:
        job.cancel()
