import json
import os
import signal
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from granules import DatasetError, Runtime, dataset
from granules_plugins.streams.nats import writer
from granules_plugins.streams.nats.broker import NatsBroker


@pytest.fixture
def broker():
    with ExitStack() as stack:

        def connect(server, **options):
            made = stack.enter_context(closing(NatsBroker(servers=server.url, **options)))
            made.open()
            return made

        yield connect


@pytest.fixture
def replies(monkeypatch):
    """What is put in this list answers the next publishes, which the server then never sees."""
    from nats.aio.client import Client

    async def request(self, subject, *args, real=Client.request, **options):
        if waiting and subject == "granules.t":
            return SimpleNamespace(data=json.dumps(waiting.pop(0)))
        return await real(self, subject, *args, **options)

    waiting = []
    monkeypatch.setattr(Client, "request", request)
    return waiting


def stored(server, subject="granules.t"):
    async def read(js):
        last = (await js.stream_info("GRANULES")).state.last_seq
        messages = [await js.get_msg("GRANULES", n + 1) for n in range(last)]
        return [json.loads(one.data) for one in messages if one.subject == subject]

    return server.outside(read)


def keyless(*span):
    return [(n, None) for n in range(*span)]


def make_stream(server, **config):
    server.outside(lambda js: js.add_stream(name="GRANULES", subjects=["granules.>"], **config))


def refusal(code, err_code, description):
    error = {"code": code, "err_code": err_code, "description": description}
    return {"error": error, "stream": "GRANULES", "seq": 0}


@pytest.mark.parametrize(
    "reply",
    [
        {"stream": "GRANULES", "seq": 0, "duplicate": True},
        refusal(409, 10158, "duplicate message id is in process"),
        refusal(429, 10167, "too many requests"),
        {"stream": "GRANULES", "seq": 1, "duplicate": True},
        {"stream": "GRANULES", "seq": 9, "duplicate": True},
        {"ok": True},
    ],
    ids=["2.10", "later", "busy", "another message", "no message", "no JetStream"],
)
def test_only_a_real_acknowledgement_counts_as_stored(server, broker, replies, reply):
    nats = broker(server, timeout=1)
    nats.publish("t", keyless(1)).result()
    replies += [reply] * 2
    nats.publish("t", keyless(1, 3)).result()
    assert stored(server) == [0, 1, 2]


def test_a_value_that_is_never_confirmed_is_an_error(server, broker, replies):
    replies += [{"stream": "GRANULES", "seq": 0, "duplicate": True}] * 100
    with pytest.raises(DatasetError, match=r"failed for 1 s .* has not confirmed"):
        broker(server, timeout=1).publish("t", keyless(1)).result()


def test_a_stall_of_the_followers_is_waited_out_and_the_value_is_stored_once(serve, broker):
    servers = serve(count=3)
    broker(servers[0], timeout=90)
    leader = servers.pop(int(servers[0].info().cluster.leader[1]))
    nats = broker(leader, timeout=90)
    nats.publish("t", keyless(1)).result()
    for follower in servers:
        follower.process.send_signal(signal.SIGSTOP)
        os.waitpid(follower.process.pid, os.WUNTRACED)  # its threads run on until they get to it
    waiting = nats.publish("t", keyless(1, 3))
    try:
        with pytest.raises(TimeoutError):
            waiting.result(2.6)  # by when it has been tried again
    finally:
        for follower in servers:
            follower.process.send_signal(signal.SIGCONT)
    waiting.result()
    assert stored(leader) == [0, 1, 2]


@pytest.mark.parametrize(
    ("topic", "value", "message"),
    [
        ("t", {1}, "must be JSON or bytes"),
        ("t", "x" * 1000, "takes 1,000: nothing was published"),
        ("t" * 3000, 1, "bytes long"),
        ("\ud800", 1, "cannot be written in UTF-8"),
    ],
    ids=["a set", "too large", "a long topic", "a surrogate"],
)
def test_check_raises_what_publishing_would_and_stores_nothing(
    server, broker, topic, value, message
):
    make_stream(server, max_msg_size=1000)
    nats, values = broker(server), [(1, None), (value, "key")]
    nats.check("t", keyless(3))
    for call in (
        lambda: nats.check(topic, values),
        lambda: nats.publish(topic, values).result(),
        lambda: nats.publish_once(topic, values, "w", 0).result(),
    ):
        with pytest.raises(DatasetError, match=message):
            call()
    assert server.info().state.messages == 0


def test_the_largest_value_that_check_passes_can_be_published(serve, broker):
    nats = broker(serve("max_payload: 2048"))
    with pytest.raises(DatasetError, match="2,049 bytes"):
        nats.check("t", [(bytes(1958), None)])
    nats.check("t", values := [(bytes(1957), None)])
    nats.publish_once("t", values, "a long name " * 99, 10**15).result()


@pytest.mark.parametrize("period", [0, 5], ids=["a mark for each", "one mark"])
def test_a_repeat_is_stored_once_even_after_the_duplicate_window(
    server, broker, monkeypatch, period
):
    monkeypatch.setattr(writer, "PERIOD", period)
    make_stream(server, duplicate_window=1)
    first = broker(server, timeout=1)
    first.publish_once("t", keyless(3), "w", 0).result()
    first.publish_once("t", keyless(100, 102), "another", 0).result()
    server.send(("granules.t", b"200", {"Nats-Msg-Id": "é"}))
    first.publish_once("t", keyless(1, 5), "w", 1).result()
    first.publish_once("u", keyless(5, 6), "w", 5).result()
    time.sleep(1.3)
    second = broker(server, timeout=1)
    second.publish_once("t", keyless(2, 5), "w", 2).result()
    second.publish_once("u", keyless(5, 6), "w", 5).result()
    second.publish_once("t", keyless(6, 8), "w", 6).result()
    first.publish_once("t", keyless(7, 9), "w", 7).result()
    assert stored(server) == [0, 1, 2, 100, 101, 200, 3, 4, 6, 7, 8]
    assert stored(server, "granules.u") == [5]


def test_a_writer_cannot_pass_a_value_that_failed(server, broker, replies):
    nats = broker(server)
    nats.publish_once("t", keyless(2), "w", 0).result()
    replies.append(refusal(503, 10077, "maximum messages exceeded"))
    failed, later = (nats.publish_once("t", keyless(n, n + 2), "w", n) for n in (2, 4))
    with pytest.raises(DatasetError, match="maximum messages"):
        failed.result()
    with pytest.raises(DatasetError, match="an earlier value"):
        later.result()
    nats.publish_once("t", keyless(6), "w", 0).result()
    assert stored(server) == [0, 1, 2, 3, 4, 5]


def test_a_full_stream_does_not_take_the_repeat_of_a_refused_value_for_stored(server, broker):
    make_stream(server, max_msgs=2, discard="new", duplicate_window=1)
    nats = broker(server, timeout=1)
    with pytest.raises(DatasetError, match="maximum messages"):
        nats.publish_once("t", keyless(2), "w", 0).result()
    roomy = {"name": "GRANULES", "subjects": ["granules.>"], "duplicate_window": 1}
    server.outside(lambda js: js.update_stream(**roomy))
    broker(server, timeout=1).publish_once("t", keyless(2), "w", 0).result()
    assert stored(server) == [0, 1]


def test_no_subscriber_sees_a_writers_marks(server, broker, on):
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        bound = {"in": dataset("stream", "*", topics=True)}
        job = rt.submit(lambda ctx: [ctx.report(pair) for pair in ctx.read("in")], datasets=bound)
        broker(server).publish_once("t", keyless(2), "w", 0).result()
        rt.stream("*").close()
        assert job.result() == [("t", 0), ("t", 1)]
