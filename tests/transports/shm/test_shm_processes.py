import errno
import mmap
import os
import signal
import weakref
from pathlib import Path
from random import Random
from select import select
from tempfile import TemporaryDirectory

import pytest

from granules.plugin import Segment, system
from granules.testing.ranks import Ranks
from granules_transports.shm.link import GREETING
from granules_transports.shm.ring import FRAME, SIZE, Ring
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


def test_a_sender_lets_go_of_a_segment_that_has_arrived(ranks):
    ranks.add(1)
    segment = Segment.create(MIB)
    ranks.ends[0].send(1, b"shared", [segment])
    segment = weakref.ref(segment)
    ranks.take(1, 1)
    ranks.until(lambda: segment() is None, "the sender still has it")


@pytest.mark.parametrize("knows_token", [False, True])
def test_a_caller_is_heard_only_if_it_knows_the_token(ranks, knows_token):
    (place, token), segment = ranks.ends[0].address, Segment.create(SIZE)
    Ring(segment).write(FRAME, b"hello")
    name = system.memory_name(segment.fd).encode()
    with system.local_socket() as sock:
        sock.connect(place)
        system.send_memory(sock, GREETING.pack(token if knows_token else b"", 7, name), segment.fd)
        if knows_token:
            assert ranks.take(0, 1) == [(7, b"hello", ())]
        else:
            ranks.until(lambda: select([sock], [], [], 0)[0], "it was not turned away")
            assert (sock.recv(1), ranks.rest(0)) == (b"", [])


@pytest.mark.posix("Unix sockets")
def test_a_listener_in_a_folder_removes_those_of_dead_processes_only(ranks):
    (dead := ranks.add_echo(1, ranks.ends[0])).kill()
    dead.wait()
    with TemporaryDirectory() as folder:
        Path(folder, f"granules-bell-{dead.pid}-00").touch()
        made = [system.listen_locally(f"{folder}/") for _ in range(2)]
        assert set(map(str, Path(folder).iterdir())) == {name for _, name in made}
        for listener, name in made:
            listener.close()
            system.forget_listener(name)
        assert not os.listdir(folder)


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


@pytest.mark.posix("SIGSTOP")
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
