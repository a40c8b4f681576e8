import os
import sqlite3
from contextlib import closing, suppress
from itertools import islice
from math import inf

import pytest

from granules import Cancelled, Checkpoint, GranulesError, Graph, dataset
from granules_plugins.datasets.brokers.kafka import fetcher, monitor

UNKNOWN_TOPIC, PRODUCE, TOO_LARGE = 3, 0, 10  # the protocol's numbers


def echo(ctx):
    for record in ctx.read("in"):
        ctx.report(record)


def read(rt, spec, **options):
    return rt.submit(echo, datasets={"in": spec}, **options)


def write(rt, spec, records, **options):
    job = rt.submit(lambda ctx: ctx.write("out", records), datasets={"out": spec}, **options)
    return job.result(30)


def take(job, count):
    return list(islice(job, count))


def finish(job):
    job.stop()
    return job.result(30)


def test_keys_and_timestamps_are_written_and_read(kafka, local, tmp_path):
    topic = kafka.topic(4)
    rows = [{"id": f"é{i % 5}", "at": 100.5 + i, "v": i or None} for i in range(20)]
    out = kafka.spec(topic, mode="append", key="id", value="v", timestamp="at")
    write(local, out, rows, checkpoint=tmp_path / "saved")
    found = read(local, kafka.spec(topic, follow=False, metadata=True), instances=2).result(30)
    found.sort(key=lambda one: one["timestamp"])
    assert [{"id": m["key"], "at": m["timestamp"], "v": m["value"]} for m in found] == rows
    assert len({(m["key"], m["partition"]) for m in found}) == 5
    raw = read(local, kafka.spec(topic, follow=False, format="bytes")).result(30)
    assert set(raw) == {None, *(b"%d" % i for i in range(1, 20))}


def test_a_finite_read_resumes_to_the_end_that_it_first_found(kafka):
    kafka.send(topic := kafka.topic(1), 0, range(5))
    [partition] = (data := kafka.build(topic, follow=False)).partitions(1)
    kafka.send(topic, 0, range(5, 9))
    with closing(data.open(partition, {0: 2}, lambda: None)) as reader:
        found, more = [], True
        while more:
            records, cursor, more = reader.read(None)
            found += records
    assert (found, cursor) == ([2, 3, 4], {0: 5})


@pytest.mark.parametrize("follow", [True, False])
def test_a_group_goes_on_from_what_was_committed(kafka, local, follow):
    topic = kafka.topic(2)
    for turn in 1, 2:
        sent = kafka.send(topic, 0, [turn, -turn]) + kafka.send(topic, 1, [10 * turn])
        job = read(local, kafka.spec(topic, group="billing", start="committed", follow=follow))
        assert sorted(take(job, 3)) == sorted(sent)
        assert (finish(job) if follow else job.result(30)) == []
        assert kafka.committed(topic, 2, "billing") == [2 * turn, turn]


def test_offsets_are_committed_only_after_a_checkpoint(kafka, local, tmp_path, eventually):
    kafka.send(topic := kafka.topic(1), 0, range(3))

    def alarm(ctx):
        for record in ctx.read("in"):
            ctx.report(record, now=True)

    saved = Checkpoint(tmp_path / "saved", every=1000)
    job = local.submit(alarm, datasets={"in": kafka.spec(topic)}, checkpoint=saved)
    assert take(job, 3) == [0, 1, 2]
    assert kafka.committed(topic, 1)[0] <= 0
    job.suspend(30)
    eventually(lambda: kafka.committed(topic, 1) == [3])


def test_start_at_the_end_gives_what_follows_submit(kafka, local):
    kafka.send(topic := kafka.topic(1), 0, ["old"])
    job = read(local, kafka.spec(topic, start="end"))
    kafka.send(topic, 0, ["new"])
    assert take(job, 1) + finish(job) == ["new"]


def test_the_end_that_it_started_at_is_saved_at_once(kafka, local, tmp_path, eventually):
    kafka.send(topic := kafka.topic(1), 0, ["old"])
    spec = kafka.spec(topic, start="end")
    job = read(local, spec, checkpoint=Checkpoint(tmp_path / "saved", every=1000))
    eventually(lambda: kafka.committed(topic, 1) == [1])
    job.cancel()
    with pytest.raises(Cancelled):
        job.result(30)
    kafka.send(topic, 0, ["new"])
    job = read(local, spec, checkpoint=Checkpoint(tmp_path / "saved", every=0.02))
    assert take(job, 1) + finish(job) == ["new"]


def test_new_partitions_are_read_whole_through_restarts_and_rescaling(kafka, local, tmp_path):
    topic = kafka.topic(1)

    def start(instances):
        saved = Checkpoint(tmp_path / "saved", every=0.02, upgrade=True)
        return read(local, kafka.spec(topic, start="end"), instances=instances, checkpoint=saved)

    job = start(2)
    kafka.widen(topic, 2)
    assert kafka.send(topic, 1, ["running"]) == take(job, 1)
    job.suspend(30)
    kafka.widen(topic, 5)
    kafka.send(topic, 1, ["running"])
    sent = [value for n in range(5) for value in kafka.send(topic, n, [f"down {n}"])]
    job = start(3)
    assert sorted(take(job, 5) + finish(job)) == sent


def test_a_partition_that_is_far_behind_in_time_has_no_late_records(kafka, local, monkeypatch):
    monkeypatch.setattr(fetcher, "ROOM", 20_000)
    monkeypatch.setattr(fetcher, "TAKE", 50)
    topic = kafka.topic(3)
    for number, step in enumerate((100, 1, 10)):
        for low in range(0, 600, 200):
            kafka.send(topic, number, [{"at": step * i} for i in range(low, low + 200)])
        kafka.send(topic, number, [{"at": 1e6}])

    def check(ctx):
        for record in ctx.read("in"):
            ctx.report((record["at"], ctx.watermark))

    job = local.submit(check, datasets={"in": kafka.spec(topic, time="at")})
    found = take(job, 1803)
    assert finish(job) == []
    assert sorted(at for at, _ in found)[:-3] == sorted(
        s * i for s in (100, 1, 10) for i in range(600)
    )
    assert all(at >= watermark for at, watermark in found)
    assert found[-1][1] > 50_000


def test_the_first_records_of_a_new_partition_are_not_late(kafka, local, monkeypatch, eventually):
    monkeypatch.setattr(monitor, "PERIOD", 1000)  # so that no regular look comes in time

    def check(ctx):
        if not ctx.round:
            ctx.report("round")
        for record in ctx.read("in"):
            ctx.report((record["at"], ctx.watermark))

    topic = kafka.topic(1)
    job = local.submit(check, datasets={"in": kafka.spec(topic, time="at", lateness=5)})
    assert take(job, 1) == ["round"]
    eventually(lambda: job.stats().stages["check"].instances[0].state == "dormant")
    kafka.widen(topic, 2)
    kafka.send(topic, 1, [{"at": 100}])
    kafka.send(topic, 0, [{"at": 200}])
    eventually(lambda: job.stats().stages["check"].watermark not in (None, -inf))
    assert job.stats().stages["check"].watermark == 95
    assert sorted(finish(job)) == [(100, -inf), (200, -inf)]


def test_a_new_partition_is_not_late_if_its_instance_had_none(
    kafka, local, monkeypatch, eventually
):
    monkeypatch.setattr(monitor, "PERIOD", 1)  # so that the other instance hears of it first

    def forward(ctx):
        if not ctx.round:
            ctx.report("round")
        ctx.emit_many(ctx.read("in"))

    def check(ctx):
        for record in ctx.receive():
            ctx.report((record["at"], record["at"] < ctx.watermark))

    topic, graph = kafka.topic(1), Graph()
    source = graph.add(forward, 2, datasets={"in": kafka.spec(topic, time="at")})
    graph.connect(source, graph.add(check))
    job = local.submit(graph)
    assert take(job, 2) == ["round"] * 2
    eventually(lambda: {i.state for i in job.stats().stages["forward"].instances} == {"dormant"})
    kafka.widen(topic, 2)
    kafka.send(topic, 1, [{"at": 100}])
    kafka.send(topic, 0, [{"at": 200}])
    assert sorted(take(job, 2)) == [(100, False), (200, False)]
    eventually(lambda: job.stats().stages["check"].watermark == 100, 30)
    assert finish(job) == []


def test_a_partition_that_is_ahead_is_paused_and_loses_nothing(kafka, monkeypatch, eventually):
    monkeypatch.setattr(fetcher, "ROOM", 10_000)
    monkeypatch.setattr(fetcher, "TAKE", 10)
    topic, found, paused = kafka.topic(2), {"0": [], "1": []}, set()
    for low in range(0, 400, 100):
        for number in 0, 1:
            kafka.send(topic, number, range(low, low + 100))
    data = kafka.build(topic)
    with closing(data.open(data.partitions(1)[0], None, lambda: None)) as reader:
        eventually(lambda: reader.fetcher.size >= 10_000)
        queues = reader.fetcher.queues  # the client chooses which partition it delivers first
        behind, ahead = sorted(found, key=lambda origin: len(queues[int(origin)]))
        reader.order_by([behind, ahead].index)
        while sum(map(len, found.values())) < 800:
            if records := reader.read(None).records:
                assert reader.origin == behind or len(found[behind]) == 400
                found[reader.origin] += records
            paused |= reader.fetcher.paused
            assert reader.fetcher.size < 30_000
    assert int(ahead) in paused
    assert found["0"] == found["1"] == list(range(400))


def test_a_reader_that_is_not_read_stops_fetching(kafka, monkeypatch, eventually):
    monkeypatch.setattr(fetcher, "ROOM", 100_000)
    monkeypatch.setattr(fetcher, "TAKE", 10)
    kafka.send(topic := kafka.topic(1), 0, [b"x" * 1000] * 2000)
    data, taken = kafka.build(topic, format="bytes"), 0
    with closing(data.open(data.partitions(1)[0], None, lambda: None)) as reader:
        eventually(lambda: reader.fetcher.size >= 100_000)
        while taken < 2000:
            assert reader.fetcher.size < 120_000
            taken += len(reader.read(None).records)


def test_an_offset_that_retention_removed_is_an_error(kafka, local, tmp_path):
    kafka.send(topic := kafka.topic(1), 0, [1])
    saved = Checkpoint(tmp_path / "saved", every=0.02)
    job = read(local, kafka.spec(topic), checkpoint=saved)
    assert take(job, 1) == [1]
    job.suspend(30)
    kafka.send(topic, 0, ["x" * 900_000] * 8)  # more than the mock keeps
    with pytest.raises(GranulesError, match=r"partition 0 no longer has offset 1.*retention"):
        read(local, kafka.spec(topic), checkpoint=saved).result(30)


@pytest.mark.parametrize(("bad", "cause"), [(b"{", "is not JSON"), (b"1" * 99, "max_bytes is 50")])
def test_a_bad_message_fails_the_job_or_becomes_a_dead_letter(kafka, local, tmp_path, bad, cause):
    kafka.send(topic := kafka.topic(1), 0, [1, bad, None, 2])
    with pytest.raises(GranulesError, match=f"partition 0, offset 1: .*{cause}"):
        read(local, kafka.spec(topic, max_bytes=50)).result(30)
    assert kafka.committed(topic, 1)[0] <= 1
    letters = dataset("jsonl", tmp_path / "bad.jsonl")
    job = read(local, kafka.spec(topic, max_bytes=50, follow=False, on_malformed=letters))
    assert job.result(30) == [1, None, 2]
    [letter] = read(local, letters).result(30)
    assert (letter["record"], cause in letter["error"]) == (bad.decode(), True)


def test_a_binary_key_needs_its_format(kafka, local):
    kafka.send(topic := kafka.topic(1), 0, [1], key=b"\xff")
    with pytest.raises(GranulesError, match="key_format='bytes'"):
        read(local, kafka.spec(topic, metadata=True)).result(30)
    spec = kafka.spec(topic, metadata=True, key_format="bytes", follow=False)
    assert [one["key"] for one in read(local, spec).result(30)] == [b"\xff"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [({"k": "x" * 600_000}, "message.max.bytes is 1,000,000"), ({}, "for key=, it has no 'k'")],
    ids=["oversized", "keyless"],
)
def test_a_write_with_a_bad_record_sends_nothing(kafka, local, record, cause):
    topic = kafka.topic(1)
    with pytest.raises(GranulesError, match=cause):
        write(local, kafka.spec(topic, mode="append", key="k"), [{"k": 1}, record])
    assert read(local, kafka.spec(topic, follow=False)).result(30) == []


def test_what_the_broker_refuses_fails_the_job_and_is_sent_on_resuming(kafka, local, tmp_path):
    out = kafka.spec(topic := kafka.topic(1), mode="append")
    kafka.call("push_request_errors", PRODUCE, 1, TOO_LARGE)
    with pytest.raises(GranulesError, match=r"not delivered: .*too large"):
        write(local, out, [1], checkpoint=tmp_path / "saved")
    write(local, out, [1], checkpoint=tmp_path / "saved")
    assert read(local, kafka.spec(topic, follow=False)).result(30) == [1]


@pytest.mark.parametrize("fault", ["down", "missing", "login"])
def test_a_topic_that_cannot_be_reached_is_named(kafka, local, fault, capfd, caplog):
    topic, config = kafka.topic(1), {}
    caplog.set_level("DEBUG", "granules.kafka")
    if fault == "down":
        kafka.call("broker_set_down", 1)
    elif fault == "missing":
        kafka.call("topic_set_error", topic, UNKNOWN_TOPIC)
        kafka.call("broker_set_rtt", 1, 50)  # so that the deadline cuts the last question short
    else:
        sasl = {"mechanism": "PLAIN", "username": "ann", "password": "hunter2"}
        config = {"security.protocol": "SASL_PLAINTEXT", "sasl": sasl}
    cause = {"down": "no answer within 0.3 s", "missing": "no such topic", "login": "login failed"}
    # On a busy machine a refusal is slow to come. A writer waits all the time for a missing topic.
    timeout = {"down": 0.3, "missing": 4, "login": 20}[fault]
    for act in (
        lambda: read(local, kafka.spec(topic, config, timeout=timeout)).result(30),
        lambda: write(local, kafka.spec(topic, config, timeout=timeout, mode="append"), [1]),
    ):
        with pytest.raises(GranulesError, match=f"{topic}' at 127.*{cause[fault]}") as raised:
            act()
        assert "hunter2" not in str(raised.value) + caplog.text
    assert capfd.readouterr().err == ""


def test_a_login_that_the_broker_quotes_is_hidden(kafka):
    config = {"sasl.username": "ann", "sasl.password": "hunter2"}
    error = kafka.build("any", config=config).cluster.error("cannot admit 'ann' with hunter2")
    assert str(error).endswith(": cannot admit '***' with ***")


@pytest.mark.parametrize("there", [True, False])
def test_a_write_without_a_mode_fails_and_names_the_cure(kafka, local, there):
    topic = kafka.topic(1)
    if not there:
        kafka.call("topic_set_error", topic, UNKNOWN_TOPIC)
    with pytest.raises(GranulesError, match=r"'out' is an input: .* pass mode='append'\n"):
        write(local, kafka.spec(topic), [1])


@pytest.mark.parametrize("nested", [False, True])
def test_credentials_stay_out_of_a_checkpoint_and_may_change(kafka, local, tmp_path, nested):
    topic = kafka.topic(1)
    for secret in "hunter2", "hunter3":
        kafka.send(topic, 0, [1])
        names = "username", "password", "oauthbearer.config", "oauthbearer.client.id"
        config = {f"sasl.{name}": secret for name in names}
        if nested:  # as TOML gives them
            config = {"sasl": dict.fromkeys(names, secret)}
        job = read(local, kafka.spec(topic, config), checkpoint=Checkpoint(tmp_path / "s", 0.02))
        assert take(job, 1) == [1]
        job.suspend(30)
    assert not any(b"hunter" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_broker_that_goes_away_is_waited_for(kafka, local, caplog, capfd, eventually):
    source, target = kafka.topic(1), kafka.topic(1)
    kafka.send(source, 0, [1])
    jobs = [read(local, kafka.spec(source)) for _ in range(3)]
    assert [take(job, 1) for job in jobs] == [[1]] * 3

    def forward(ctx):
        if values := ctx.read("in"):
            ctx.write("out", values)

    datasets = {"in": dataset("stream", "s"), "out": kafka.spec(target, mode="append")}
    writer, copy = local.submit(forward, datasets=datasets), read(local, kafka.spec(target))
    local.stream("s").publish("before")
    assert take(copy, 1) == ["before"]
    kafka.call("broker_set_down", 1)
    local.stream("s").publish("during")
    eventually(lambda: caplog.text.count(f"'{source}' at {kafka.servers} is out of reach") >= 3)
    assert finish(jobs[0]) == []
    jobs[1].cancel()
    with pytest.raises(Cancelled):
        jobs[1].result(30)
    kafka.call("broker_set_up", 1)
    assert kafka.send(source, 0, [2]) == take(jobs[2], 1)
    assert take(copy, 1) == ["during"]
    eventually(lambda: "is back" in caplog.text)
    assert [finish(job) for job in (jobs[2], writer, copy)] == [[]] * 3
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": "committed"}, "needs group="),
        ({"key": True}, "metadata=True reads keys"),
        ({"config": {"group.id": "a"}}, "pass group="),
        ({"config": {"sasl.pasword": "a"}}, "No such configuration property"),
    ],
)
def test_bad_options_are_named(kafka, local, options, cause):
    with pytest.raises(GranulesError, match=cause):
        read(local, kafka.spec("any", **options)).result(30)


COPY = """
    from granules import Checkpoint, Runtime, dataset
    import os

    def copy(ctx):
        for record in ctx.read("in", 20):
            ctx.write("out", [record | {{"pid": os.getpid()}}])

    datasets = {{
        "in": dataset("kafka", "{topic}", servers="{servers}", config={{"fetch.wait.max.ms": 10}}),
        "out": dataset("sqlite", "out.db", table="t", mode="append"),
    }}
    with Runtime(nodes=2) as rt:
        job = rt.submit(copy, instances=2, datasets=datasets, checkpoint=Checkpoint("saved", 0.05))
        input()
        job.stop()
        job.result()
"""


def test_kills_of_a_node_and_the_host_lose_and_double_nothing(kafka, host, tmp_path, eventually):
    topic, sent = kafka.topic(3), []
    script = COPY.format(topic=topic, servers=kafka.servers)

    def rows():
        with (
            suppress(sqlite3.OperationalError),
            closing(sqlite3.connect(tmp_path / "out.db")) as db,
        ):
            return db.execute("SELECT n, pid FROM t ORDER BY rowid").fetchall()
        return []

    def send():
        for number in range(3):
            sent.extend(kafka.send(topic, number, [{"n": len(sent) + i} for i in range(200)]))

    process = host(script)
    for victim in "node", "host":
        send()
        eventually(lambda: len(rows()) >= len(sent), 60)
        send()
        os.kill(rows()[-1][1] if victim == "node" else process.pid, 9)
    process.wait()
    process = host(script)
    eventually(lambda: len(rows()) >= len(sent), 60)
    process.communicate("\n", timeout=60)
    assert process.returncode == 0
    assert sorted(n for n, _ in rows()) == list(range(2400))
    assert kafka.committed(topic, 3) == [800] * 3
