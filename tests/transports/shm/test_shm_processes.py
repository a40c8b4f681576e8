import errno
import mmap
import os
import signal
from random import Random

import pytest

from granules.plugin import Segment
from granules.testing.ranks import Ranks
from granules_transports.shm.transport import ShmTransport

MIB = 1 << 20


@pytest.fixture
def ranks():
    ranks = Ranks(ShmTransport, 30)
    ranks.add(0)
    yield ranks
    ranks.close_all()


def contents(arrivals):
    return [(frame, [bytes(buffer) for buffer in buffers]) for _, frame, buffers in arrivals]


def test_a_segment_that_went_to_another_process_and_back_is_the_same_memory(ranks):
    ranks.add_echo(1, host := ranks.ends[0])
    segment = Segment.create(MIB)
    host.send(1, b"shared", [segment])
    ((_, _, (returned,)),) = ranks.take(0, 1)
    segment[-5:] = b"later"
    assert returned[-5:] == b"later"


def test_two_processes_at_full_speed_keep_order_over_many_laps(ranks):
    ranks.add_echo(1, host := ranks.ends[0])
    random = Random(0)
    sizes = random.choices([0, 9, 100, 3000, 140_000], [20, 20, 200, 50, 1], k=20_000)
    sent = [(b"%d" % n + random.randbytes(size), []) for n, size in enumerate(sizes)]
    for number, (frame, _) in enumerate(sent):
        host.send(1, frame)
        if number % 64 == 0:
            ranks.poll()
    assert contents(ranks.take(0, len(sent))) == sent


def test_a_stopped_process_holds_no_sender_up_and_gets_everything_later(ranks):
    process = ranks.add_echo(1, host := ranks.ends[0])
    os.kill(process.pid, signal.SIGSTOP)
    sent = [(b"%d" % n, [bytes([n]) * MIB]) for n in range(20)]
    for message in sent:
        host.send(1, *message)
    os.kill(process.pid, signal.SIGCONT)
    assert contents(ranks.take(0, len(sent))) == sent


def test_a_buffer_outlives_the_process_that_sent_it(ranks):
    process = ranks.add_echo(1, host := ranks.ends[0])
    data = Random(0).randbytes(4 * MIB)
    host.send(1, b"keep", [data])
    ((_, _, (kept,)),) = ranks.take(0, 1)
    process.kill()
    assert ranks.take(0, 1) == [(1, None, ())]
    assert bytes(kept) == data


def test_a_sleeping_process_hears_that_its_peer_has_closed(ranks):
    process = ranks.add_echo(1, ranks.ends[0])
    ranks.close(0)
    assert process.wait(30) == 0


def test_large_buffers_go_in_pieces_when_no_segment_can_be_had(ranks, monkeypatch):
    ranks.add_echo(1, host := ranks.ends[0])
    host.send(1, b"link")
    ranks.take(0, 1)
    refused = []

    def refuse(size):
        refused.append(size)
        raise OSError(errno.ENOSPC, "no space")

    monkeypatch.setattr(Segment, "create", refuse)
    message = (b"large", [Random(0).randbytes(5 * MIB + mmap.PAGESIZE - 1)])
    host.send(1, *message)
    assert contents(ranks.take(0, 1)) == [message]
    assert refused
