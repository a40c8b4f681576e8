import subprocess
from pathlib import Path

import pytest

from granules import Checkpoint, Runtime, TaskError, dataset

LOGIN = {"username": "ann", "password": "open-sesame"}


@pytest.fixture
def rt(serve):
    with Runtime(nodes=1, launcher="thread") as runtime:
        yield runtime


def read(rt, source, **options):
    def echo(ctx):
        for record in ctx.read("in"):
            ctx.report(record)

    return rt.submit(echo, datasets={"in": source}, **options)


def write(rt, target, records, **options):
    job = rt.submit(lambda ctx: ctx.write("out", records), datasets={"out": target}, **options)
    return job.result(timeout=30)


def drained(job):
    job.stop()
    return list(job)


def passwords(folder):
    subprocess.run(["mosquitto_passwd", "-b", "-c", folder / "users", *LOGIN.values()], check=True)
    return f"password_file {folder}/users\n"


def test_with_no_broker_reading_and_writing_fail_and_name_the_address(rt, broker):
    broker.kill()
    message = f"cannot reach the MQTT broker at 127.0.0.1:{broker.port}: Connection refused"
    with pytest.raises(TaskError, match=message):
        read(rt, broker.dataset(timeout=0.1))
    with pytest.raises(TaskError, match=message):
        write(rt, broker.dataset(timeout=0.1, mode="write"), [1])


def test_a_silent_broker_is_given_up(rt, broker):
    with broker.frozen(), pytest.raises(TaskError, match="it did not answer"):
        read(rt, broker.dataset(timeout=0.1))


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_wrong_credentials_are_refused_and_not_shown(rt, serve, tmp_path, protocol):
    source = serve(passwords(tmp_path)).dataset(
        username="ann", password="shut-sesame", protocol=protocol
    )
    with pytest.raises(TaskError, match=r"refused the connection .*password=") as raised:
        read(rt, source)
    assert "sesame" not in str(raised.value)


def test_tls_checks_both_sides_and_the_checkpoint_has_no_password(rt, serve, tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=plant -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    broker = serve(
        f"cafile {tmp_path}/cert.pem\ncertfile {tmp_path}/cert.pem\nkeyfile {tmp_path}/key.pem\n"
        f"require_certificate true\n{passwords(tmp_path)}"
    )
    with pytest.raises(TaskError, match="is not trusted"):
        read(rt, broker.dataset(tls=True, **LOGIN))
    with pytest.raises(TaskError, match="cannot load ca_file"):
        read(rt, broker.dataset(ca_file="absent.pem", **LOGIN))
    options = {"ca_file": "cert.pem", "cert_file": "cert.pem", "key_file": "key.pem"} | LOGIN
    job, values = read(rt, broker.dataset(**options), checkpoint="saved"), [*range(99), "x" * 99999]
    write(rt, broker.dataset(mode="write", **options), values)
    assert drained(job) == values
    stored = b"".join(path.read_bytes() for path in Path("saved").rglob("*") if path.is_file())
    assert b"mqtt" in stored
    assert b"sesame" not in stored


def test_the_login_stays_out_of_a_checkpoint_and_may_change(rt, broker):
    for name in "login-one", "login-two":
        job = read(rt, broker.dataset(username=name, password=name[::-1]), checkpoint="saved")
        broker.send(["1"])
        assert next(iter(job)) == 1
        job.suspend(30)
    assert not any(b"login-" in f.read_bytes() for f in Path("saved").rglob("*") if f.is_file())


@pytest.mark.parametrize("checkpoint", [None, "saved"])
def test_a_write_without_a_mode_fails_and_names_the_cure(rt, broker, checkpoint):
    with pytest.raises(TaskError, match=r"'out' is an input: .* pass mode='append'\n"):
        write(rt, broker.dataset(), [1], checkpoint=checkpoint)


def test_a_subscription_without_qos_1_is_refused(rt, serve):
    with pytest.raises(TaskError, match="refused a subscription to 't' with QoS 1"):
        read(rt, serve("max_qos 0").dataset())


@pytest.mark.parametrize("checkpoint", [None, "saved"])
def test_records_are_published_in_order_to_their_topics(rt, broker, checkpoint):
    job = read(rt, broker.dataset("a/#", topics=True))
    pairs = [(f"a/{n % 3}", {"n": n}) for n in range(300)]
    write(rt, broker.dataset("a/+", topics=True, mode="write"), pairs, checkpoint=checkpoint)
    write(rt, broker.dataset("a/#", source="to", mode="append"), [{"to": "a/b", "n": 0}])
    assert drained(job) == [*pairs, ("a/b", {"n": 0})]


def test_a_writer_may_retain_bytes(rt, broker):
    write(rt, broker.dataset(format="bytes", retain=True, mode="write"), [b"\0", b"\xff"])
    assert drained(read(rt, broker.dataset(format="bytes"))) == [b"\xff"]


@pytest.mark.parametrize(
    ("topic", "options", "record", "message"),
    [
        ("a/+", {}, 1, "not a single topic"),
        ("a/+", {"topics": True}, ("b/c", 1), "'b/c' is not a single topic that the dataset"),
        ("a", {}, {1, 2}, "JSON has no set"),
        ("a", {"max_bytes": 5}, "long text", "max_bytes is 5"),
    ],
)
def test_a_record_that_cannot_be_published_is_named(rt, broker, topic, options, record, message):
    with pytest.raises(TaskError, match=message):
        write(rt, broker.dataset(topic, mode="write", **options), [record], checkpoint="saved")


@pytest.mark.parametrize(
    ("config", "protocol", "message"),
    [
        ("max_packet_size 200", "5", "at most 200 bytes"),
        ("max_packet_size 200", "3.1.1", "hangs up on a message of 502 bytes"),
        ("message_size_limit 200", "5", "a message of 502 bytes"),
    ],
)
def test_a_message_that_is_too_large_for_the_broker_fails_the_job(
    rt, serve, config, protocol, message
):
    with pytest.raises(TaskError, match=message):
        write(rt, serve(config).dataset(mode="write", protocol=protocol), ["x" * 500])


@pytest.fixture(params=[False, True], ids=["plain", "checkpointed"])
def waiting(request, rt, broker, eventually, caplog):
    """A job that has written 1, and cannot write 2 as the broker has gone."""
    bound = {"in": dataset("stream", "s"), "out": broker.dataset(mode="write", retain=True)}
    job = rt.submit(
        lambda ctx: ctx.write("out", ctx.read("in")),
        datasets=bound,
        checkpoint=Checkpoint("saved", every=0.02) if request.param else None,
    )
    reader = read(rt, broker.dataset())
    rt.stream("s").publish(1)
    assert next(iter(reader)) == 1
    drained(reader)
    broker.kill()
    rt.stream("s").publish(2)
    eventually(lambda: "is waited for" in caplog.text)
    return job


def test_a_writer_waits_for_a_broker_that_has_gone(rt, broker, waiting):
    waiting.stop()
    broker.start()
    waiting.result(timeout=20)
    assert drained(read(rt, broker.dataset())) == [2]


def test_a_writer_that_waits_can_be_cancelled(waiting, eventually):
    waiting.cancel()
    eventually(lambda: waiting.state == "cancelled")
