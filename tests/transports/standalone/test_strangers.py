"""What a caller without the secret can do to a server, or to a node's own port."""

import pickle
import socket
import ssl
import struct
from contextlib import ExitStack, closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules_transports.framing import HEAD
from granules_transports.standalone.protocol import SERVER, hear
from granules_transports.standalone.server import MOST_STRANGERS
from granules_transports.tcp import transport as tcp
from granules_transports.tcp.tls import derive, random_credentials


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module()


@pytest.fixture(scope="module")
def member(secret):
    return derive(secret).context(server=False)


def outsider(certificate):
    """A client that accepts any server, and shows a certificate of its own or none."""
    if certificate:
        context = random_credentials().context(server=False)
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def client_hello():
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        outsider(False).wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()


HELLO = client_hello()


@st.composite
def openings(draw):
    """Noise, or a real start of a handshake that is damaged, cut short or followed by noise."""
    data = bytearray(draw(st.sampled_from([b"", HELLO])))
    for at, byte in draw(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3)):
        if data:
            data[at % len(data)] = byte
    return bytes(data[: draw(st.none() | st.integers(0, 600))]) + draw(st.binary(max_size=100))


def greeting(server, context):
    with socket.create_connection(server.where, 20) as sock:
        sock.sendall(SERVER)
        with context.wrap_socket(sock) as secure, secure.makefile("rb") as stream:
            return hear(stream)


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@settings(max_examples=100)
@given(st.just(SERVER) | st.binary(max_size=16), openings(), st.booleans())
def test_no_opening_harms_a_server(server, member, route, opening, abruptly):
    with socket.create_connection(server.where, 20) as sock, suppress(ConnectionError):
        sock.sendall(route + opening)
        if abruptly:
            reset(sock)
    assert greeting(server, member)["nodes"] == 1


@pytest.mark.parametrize("certificate", [False, True])
def test_a_server_tells_an_outsider_nothing(server, certificate):
    with pytest.raises(OSError, match=r"alert|closed|reset|EOF"):
        greeting(server, outsider(certificate))


def test_a_crowd_of_strangers_costs_bounded_memory_and_keeps_no_host_out(
    server, connect, eventually
):
    record = b"\x16\x03\x01\x40\x00"  # of 16 KiB, in a hello that claims 128 KiB and never ends
    endless = SERVER + record + b"\x01\x02\x00\x00" + bytes(16380) + (record + bytes(16384)) * 6
    oversized = SERVER + HEAD.pack(2**32 - 1, 2**32 - 1) + bytes(100_000)
    memory, descriptors = server.system.memory_info().rss, server.system.num_fds()
    with ExitStack() as crowd:
        for n in range(MOST_STRANGERS + 300):
            sock = crowd.enter_context(socket.create_connection(server.where, 20))
            with suppress(ConnectionError):
                sock.sendall([b"", b"gran", SERVER, endless, SERVER + HELLO][n % 5])
            if n % 10 == 0:
                with socket.create_connection(server.where) as sock, suppress(ConnectionError):
                    sock.sendall(oversized)
        with connect(server) as rt:
            assert rt.bsp(lambda ctx: 1, size=1) == [1]
        assert server.system.num_fds() <= descriptors + MOST_STRANGERS + 10
        assert server.system.memory_info().rss - memory < 100 << 20
    eventually(lambda: server.system.num_fds() <= descriptors)


def test_strangers_cannot_use_up_a_low_limit_of_descriptors(serve, connect):
    server = serve(prelude="import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (128, 128))")
    with ExitStack() as crowd:
        for _ in range(200):
            crowd.enter_context(socket.create_connection(server.where, 20))
        with connect(server) as rt:
            assert rt.bsp(lambda ctx: 1, size=1) == [1]


@pytest.mark.parametrize("manner", ["plain", "no certificate", "own certificate", "the secret's"])
def test_a_node_unpickles_nothing_from_one_who_only_knows_its_route(
    server, connect, member, tmp_path, manner
):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    with connect(server) as rt:
        (peer,) = rt._cluster.peers.values()
        frames = [struct.pack("<qq", 0, peer.rank), trap]
        sock = socket.create_connection(server.where, 20)
        with pytest.raises(OSError) as refused, ExitStack() as stack:
            stack.enter_context(sock).sendall(peer.handle.address.route)
            if manner != "plain":
                context = member if manner == "the secret's" else outsider(manner[0] == "o")
                sock = stack.enter_context(context.wrap_socket(sock))
            sock.sendall(b"".join(HEAD.pack(len(frame), 0) + frame for frame in frames))
            while sock.recv(1000):
                pass
            raise ConnectionResetError
        assert not isinstance(refused.value, TimeoutError)
        assert rt.bsp(lambda ctx: 1, size=1) == [1]
        assert list(rt._cluster.peers.values()) == [peer]
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def ranks():
    options = tcp.TcpTransport.prepare(15)
    with closing(tcp.TcpTransport(0, **options)) as a, closing(tcp.TcpTransport(1, **options)) as b:
        b.connect(0, a.address)
        yield a, b


def heard(ranks, eventually):
    a, b = ranks
    b.send(0, b"real")
    return [arrival[:2] for arrival in eventually(lambda: b.poll() or a.poll())]


def test_no_opening_reaches_or_harms_a_transport(ranks, eventually):
    @given(openings(), st.booleans())
    def call(opening, abruptly):
        with socket.create_connection(ranks[0].address[:2], 20) as sock:
            sock.sendall(opening)
            if abruptly:
                reset(sock)
            else:
                for _ in range(2):
                    ranks[0].wait(0.001)
                    assert not ranks[0].poll()
        ranks[0].wait(0.001)
        assert not ranks[0].poll()

    call()
    assert heard(ranks, eventually) == [(1, b"real")]


def test_a_transport_drops_its_oldest_silent_callers(ranks, eventually):
    with ExitStack() as crowd:
        socks = []
        for _ in range(tcp.MOST_STRANGERS + 50):
            socks.append(crowd.enter_context(socket.create_connection(ranks[0].address[:2], 20)))
            assert not ranks[0].poll()
        assert heard(ranks, eventually) == [(1, b"real")]
        assert [sock.recv(1) for sock in socks[:50]] == [b""] * 50
