"""The standard library, and bare numpy."""

import os
from collections import Counter

from benchmarks.contenders import each, main, punctuality, submit_many


def array(n):
    import numpy as np

    source, target = np.arange(float(8 << 20)), np.empty(8 << 20)
    return each(lambda: np.copyto(target, source), n)[0], target[-1]


def _count(span):
    """Counts the lines that start in a span, in blocks that fit the cache."""
    path, start, end = span
    counts = Counter()
    with open(path, "rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        while (left := end - file.tell()) > 0:
            block = file.read(min(left, 1 << 16))
            if not block.endswith(b"\n"):
                block += file.readline()
            counts.update(block.decode().split())
    return counts


def wordcount(path):
    from multiprocessing import Pool

    size, counts = os.path.getsize(path), Counter()
    spans = [(path, size * i // 8, size * (i + 1) // 8) for i in range(8)]
    with Pool(2) as pool:
        for part in pool.imap_unordered(_count, spans):
            counts.update(part)
    return None, [len(counts), counts.total()]


def start():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        futures = [pool.submit(abs, -1) for _ in range(2)]  # it starts a worker for each
        return None, futures[0].result()


def executor(n):
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(2) as pool:
        return submit_many(pool, n)


def pool_map(n):
    from multiprocessing import Pool

    with Pool(2) as pool:
        return each(lambda: pool.map(abs, (-1, -1), 1), n)


def _meet(barrier, n):
    return each(barrier.wait, n)[0]


def superstep(n, size=2):
    from multiprocessing import Barrier, Process

    barrier, n = Barrier(size), max(n // 20, 10)
    others = [Process(target=_meet, args=(barrier, n)) for _ in range(size - 1)]
    for other in others:
        other.start()
    seconds = _meet(barrier, n)
    for other in others:
        other.join()
    return seconds, None


def _echo(pipe):
    while data := pipe.recv_bytes():
        pipe.send_bytes(data)


def round_trip(n, size=100):
    from multiprocessing import Pipe, Process

    (near, far), payload = Pipe(), b"x" * size
    Process(target=_echo, args=(far,), daemon=True).start()

    def ping():
        near.send_bytes(payload)
        return near.recv_bytes()

    seconds, answer = each(ping, max(n // 5, 10))
    return seconds, len(answer)


def timers(tasks, period, rounds, figure):
    import asyncio

    async def ticker():
        loop = asyncio.get_running_loop()
        times = [loop.time()]
        for n in range(1, rounds + 1):
            await asyncio.sleep(times[0] + n * period - loop.time())
            times.append(loop.time())
        return times

    async def everything():
        return await asyncio.gather(*(ticker() for _ in range(tasks)))

    return punctuality(asyncio.run(everything()), period, figure)


def tls_array(n):
    """One TLS 1.3 connection, into a buffer that is used again."""
    import socket
    import struct
    from multiprocessing import Process

    import numpy as np

    from granules_transports.tcp.tls import random_credentials

    credentials, port = random_credentials(), socket.create_server(("127.0.0.1", 0))

    def receive():
        sock = credentials.context(server=True).wrap_socket(port.accept()[0], server_side=True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        target = np.empty(8 << 20)
        while view := target.data.cast("B"):
            while view:
                if not (count := sock.recv_into(view)):
                    return
                view = view[count:]
            sock.sendall(struct.pack("d", target[-1]))

    Process(target=receive, daemon=True).start()
    sock = socket.create_connection(port.getsockname())
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock, source = credentials.context(server=False).wrap_socket(sock), np.arange(float(8 << 20))

    def send():
        sock.sendall(source.data.cast("B"))
        return struct.unpack("d", sock.recv(8))[0]

    return each(send, n)


if __name__ == "__main__":
    main(globals())
