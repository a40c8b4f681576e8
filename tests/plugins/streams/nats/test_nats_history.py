import shutil
from contextlib import closing

import pytest

from granules import Checkpoint, DatasetError, Runtime, TaskError, dataset
from granules.plugin import Selection
from granules_plugins.streams.nats.broker import NatsBroker


def echo(ctx):
    for value in ctx.read("in"):
        ctx.report(value)


@pytest.fixture
def submit(tmp_path):
    saved = Checkpoint(tmp_path / "saved", every=0.05)
    return lambda rt: rt.submit(echo, datasets={"in": dataset("stream", "t")}, checkpoint=saved)


def counts(job):
    return job.stats().stages["echo"].datasets["in"]


def send(server, *span):
    server.send(*[("granules.t", b"%d" % n) for n in range(*span)])


def back_up(server):
    """Returns the power cut, which leaves only what is on the server's disk now."""
    live, synced = server.folder / "jetstream", server.folder / "synced"
    server.process.terminate()
    server.process.wait()
    shutil.copytree(live, synced)
    server.start()

    def cut():
        server.kill()
        shutil.rmtree(live)
        synced.rename(live)
        server.start()

    return cut


@pytest.mark.parametrize("new", [0, 3, 5, 9], ids=["none", "fewer", "as many", "more"])
def test_a_lost_end_fails_a_resumed_job_which_can_then_go_on(server, on, submit, eventually, new):
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        job = submit(rt)
        send(server, 5)
        cut = back_up(server)
        send(server, 5, 10)
        eventually(lambda: counts(job).records == 10)
        job.suspend()
        cut()
        send(server, 10, 10 + new)
        with pytest.raises(TaskError, match=r"what followed sequence 10 is lost.*on_lost"):
            submit(rt).result(30)
    with Runtime(nodes=1, transport="inproc", streams=on(server, on_lost="skip")) as rt:
        job = submit(rt)
        job.stop()
        assert job.result(30) == list(range(10 + new))
        assert counts(job).skipped == 1


def test_a_running_job_and_a_publisher_both_notice_a_lost_end(server, on, caplog):
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        reports, stream = (
            iter(rt.submit(echo, datasets={"in": dataset("stream", "t")})),
            rt.stream("t"),
        )
        stream.publish(0)
        cut = back_up(server)
        stream.publish(1)
        assert [next(reports), next(reports)] == [0, 1]
        cut()
        with stream:
            stream.publish(2)
            stream.publish(3)
        with pytest.raises(TaskError, match="what followed sequence 2 is lost"):
            next(reports)
    assert "has lost messages that it had acknowledged" in caplog.text


async def remake(js):
    await js.delete_stream("GRANULES")
    await js.add_stream(name="GRANULES", subjects=["granules.>"])
    await js.publish("granules.t", b"6")


@pytest.mark.parametrize(
    ("damage", "rest"),
    [
        (lambda js: js.purge_stream("GRANULES", seq=6), [5, 6]),
        (lambda js: js.delete_msg("GRANULES", 5), [3, 5, 6]),
        (remake, [6]),
    ],
    ids=["trimmed", "deleted", "made anew"],
)
def test_a_job_may_be_told_to_go_on_without_lost_messages(
    server, on, submit, eventually, damage, rest
):
    with Runtime(nodes=1, transport="inproc", streams=on(server, on_lost="skip")) as rt:
        job = submit(rt)
        send(server, 3)
        eventually(lambda: counts(job).records == 3)
        job.suspend()
        send(server, 3, 7)
        server.outside(damage)
        job = submit(rt)
        job.stop()
        assert job.result(30) == [0, 1, 2, *rest]


def test_a_stream_made_anew_is_read_whole_after_a_change_of_size(server, on, tmp_path, eventually):
    saved, bound = Checkpoint(tmp_path / "saved", upgrade=True), {"in": dataset("stream", "t")}
    with Runtime(nodes=1, transport="inproc", streams=on(server, on_lost="skip")) as rt:
        job = rt.submit(echo, datasets=bound, checkpoint=saved)
        send(server, 3)
        eventually(lambda: counts(job).records == 3)
        job.suspend()
        server.outside(remake)
        job = rt.submit(echo, instances=2, datasets=bound, checkpoint=saved)
        job.stop()
        assert job.result(30) == [0, 1, 2, 6]


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("purge", [False, True], ids=["kept", "purged"])
def test_a_restart_that_loses_nothing_is_no_loss(server, on, submit, eventually, before, purge):
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        job = submit(rt)
        send(server, before)
        eventually(lambda: counts(job).records == before)
        job.suspend()
        if purge:
            server.outside(lambda js: js.purge_stream("GRANULES"))
        back_up(server)
        server.kill()
        server.start()
        send(server, before, 5)
        job = submit(rt)
        job.stop()
        assert job.result(30) == list(range(5))


def test_a_position_of_format_1_still_opens(server, eventually):
    with closing(NatsBroker(servers=server.url)) as broker:
        broker.open()
        send(server, 5)
        created = broker.position()[1]
        everything = Selection("t", lambda *_: True, lambda _: False, False)
        resumed, ahead = (broker.subscribe(everything, (n, created), lambda: None) for n in (3, 9))
        resumed.stop()
        eventually(lambda: not resumed.state()[1] and ahead.state()[0])
        assert resumed.take(None) == [3, 4]
        with pytest.raises(DatasetError, match="gone back from sequence 9 to 5"):
            ahead.take(None)
