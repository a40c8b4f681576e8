from contextlib import closing
from types import SimpleNamespace

from granules_plugins.datasets.brokers.mqtt import inbox as limits
from granules_plugins.datasets.brokers.mqtt.dataset import MqttDataset
from granules_plugins.datasets.brokers.mqtt.inbox import Inbox


def message(id, payload=b"1", dup=False):
    return SimpleNamespace(mid=id, qos=min(id, 1), topic="t", payload=payload, dup=dup)


def resumed(*taken, same_session=True):
    first = Inbox(None)
    first.receive(taken, ())
    second = Inbox(first.take(len(taken)))
    second.reconnect(same_session)
    return second


def test_a_message_that_comes_again_is_acknowledged_but_not_given():
    inbox = resumed(message(1), message(2))
    inbox.receive([message(2, dup=True), message(3, dup=True), message(0)], ())
    assert inbox.peek(9).payloads == [None, b"1", b"1"]
    assert inbox.acknowledge(inbox.take(3)[0]) == [2, 3]


def test_a_packet_id_that_is_used_anew_is_no_repeat():
    for inbox, new in [
        (resumed(message(1)), [message(1, b"2", dup=True)]),
        (resumed(message(1)), [message(1)]),
        (resumed(message(1)), [message(9), message(1, dup=True)]),
        (resumed(message(1), same_session=False), [message(1, dup=True)]),
    ]:
        inbox.receive(new, ())
        assert None not in inbox.peek(9).payloads


def test_stamps_go_once_the_broker_has_the_acknowledgements_of_all_repeats():
    inbox = resumed(message(1), message(2))
    inbox.receive([message(1, dup=True), message(2, dup=True)], ())
    inbox.forget(inbox.take(1)[0])
    assert len(inbox.stamps) == 4
    inbox.forget(inbox.take(1)[0])
    assert inbox.take(0) == (4, b"")


def test_a_full_inbox_leaves_the_rest_with_the_broker(broker, eventually, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 1 << 20)
    source = MqttDataset("t", host="127.0.0.1", port=broker.port, format="bytes")
    payloads, found = [bytes([n]) * 100_000 for n in range(80)], []
    with closing(source.open(source.partitions(1)[0], None, lambda: None)) as feed:
        feed.wait_ready()
        broker.send(payloads)
        eventually(feed.inbox.is_full)
        while len(found) < len(payloads):
            assert eventually(lambda: feed.traffic()[1]) <= 22
            found += feed.read(None).records
    assert found == payloads
