"""`Runtime(transport="loopback")`: a socket for each direction, written to be read, not for speed.

A link starts with the receiver's token and the sender's rank. Then come pickles, each after its
length. The token is part of the address, so no other program on the machine can send a pickle.
"""

import hmac
import os
import pickle
import select
import socket
import struct
from contextlib import suppress

from granules.plugin import Transport

HELLO = struct.Struct("16sI")
LENGTH = struct.Struct("Q")


class Link:
    def __init__(self, sock, rank=None):
        sock.setblocking(False)
        self.sock, self.rank, self.data = sock, rank, bytearray()

    def fill(self):
        """Reads what has come. False means that the other end has gone."""
        try:
            while chunk := self.sock.recv(1 << 18):
                self.data += chunk
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def drain(self):
        with suppress(OSError):  # it is full for now, or `fill` will find that it is broken
            while self.data:
                del self.data[: self.sock.send(self.data)]


class LoopbackTransport(Transport):
    def __init__(self, rank):
        super().__init__(rank)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.bell, self.button = socket.socketpair()
        for sock in self.listener, self.bell, self.button:
            sock.setblocking(False)
        self.address = self.listener.getsockname(), os.urandom(16)
        self.addresses, self.outgoing, self.incoming = {}, {}, []
        self.broken, self.lost = set(), set()  # ranks that cannot be sent to; those reported

    def connect(self, rank, address):
        self.addresses[rank] = address

    def send(self, rank, frame, buffers=()):
        if rank in self.broken or not (link := self.outgoing.get(rank) or self._dial(rank)):
            return
        data = pickle.dumps((frame, [bytearray(memoryview(buffer)) for buffer in buffers]), 5)
        link.data += LENGTH.pack(len(data)) + data
        link.drain()
        if link.data:
            self.wake()  # a `wait` that has begun does not watch for room

    def poll(self):
        for rank, link in list(self.outgoing.items()):
            link.drain()
            if not link.fill():
                self.outgoing.pop(rank).sock.close()
                self.broken.add(rank)
        with suppress(BlockingIOError):
            while True:
                self.incoming.append(Link(self.listener.accept()[0]))
                self.wake()  # nor does it watch a new link
        arrivals = []
        for link in list(self.incoming):
            alive = link.fill()
            if not self._parse(link, arrivals) or not alive:
                self.incoming.remove(link)
                link.sock.close()
                self.broken |= {link.rank} - {None}
        # A peer is reported lost only after all that it sent.
        for rank in self.broken - self.lost - {link.rank for link in self.incoming}:
            self.lost.add(rank)
            arrivals.append((rank, None, ()))
        return arrivals

    def wait(self, timeout):
        outgoing = list(self.outgoing.values())
        readable = [self.bell, self.listener, *(link.sock for link in [*self.incoming, *outgoing])]
        with suppress(OSError, ValueError):  # a link has been closed meanwhile, or nobody rang
            select.select(readable, [link.sock for link in outgoing if link.data], [], timeout)
            self.bell.recv(1 << 16)

    def wake(self):
        with suppress(OSError):
            self.button.send(b".")

    def close(self):
        links = [*self.incoming, *self.outgoing.values()]
        for sock in self.listener, self.bell, self.button, *(link.sock for link in links):
            sock.close()

    def _dial(self, rank):
        place, token = self.addresses[rank]
        try:
            link = self.outgoing[rank] = Link(socket.create_connection(place), rank)
        except OSError:
            link = None
            self.broken.add(rank)
        else:
            link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.data += HELLO.pack(token, self.rank)
        self.wake()
        return link

    def _parse(self, link, arrivals):
        """Takes the whole frames from a link. False means that it is a stranger's."""
        data = link.data
        if link.rank is None and len(data) >= HELLO.size:
            token, rank = HELLO.unpack_from(data)
            if not hmac.compare_digest(token, self.address[1]):
                return False
            link.rank = rank
            del data[: HELLO.size]
        while link.rank is not None and len(data) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(data)[0]
            if len(data) < end:
                break
            arrivals.append((link.rank, *pickle.loads(data[LENGTH.size : end])))
            del data[:end]
        return True
