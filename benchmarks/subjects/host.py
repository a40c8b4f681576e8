"""Records from the host to two workers, and back. The peers pickle and send once for each call."""

import tempfile
from pickle import dumps, loads
from time import perf_counter
from uuid import uuid4

from benchmarks.common import warm
from benchmarks.common.records import shaped, summing
from benchmarks.contenders import BATCH, main
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload


def workloads(size):
    contenders = [
        Contender("Granules", __name__, "granules"),
        Contender("pyzmq", __name__, "pyzmq"),
        Contender("Pipe", __name__, "pipe"),
    ]
    shapes, few, many = ("tuple", "dict"), size.of(60_000), size.of(300_000)
    rows = [
        Row(f"{call} {shape}", {"call": call, "shape": shape, "n": few}, {"pyzmq": 1})
        for call in ("publish", "report")
        for shape in shapes
    ]
    rows += [
        Row(f"publish_many {shape}", {"call": "many", "shape": shape, "n": many}, group=EXTRA)
        for shape in shapes
    ]
    title = "To and from the host, for each record"
    yield Workload("host", title, {"seed": size.seed}, contenders, rows=rows)


def _lists(make, n):
    return ([make(i) for i in range(low, min(low + BATCH, n))] for low in range(0, n, BATCH))


def granules(call, shape, n, seed):
    from granules import dataset

    rt, (keys, make, number, key) = warm.runtime(), shaped(shape, seed)

    def source(ctx):
        for i in range(ctx.index, n, ctx.size):
            ctx.report(make(i))

    if call == "report":
        start = perf_counter()
        total = sum(map(number, rt.submit(source, instances=2)))
        return (perf_counter() - start) / n, total
    topic = uuid4().hex
    job = rt.submit(summing(number, "in"), instances=2, datasets={"in": dataset("stream", topic)})
    start = perf_counter()
    with rt.stream(topic) as stream:
        if call == "many":
            for records in _lists(make, n):
                stream.publish_many(records, key=key)
        else:
            for i in range(n):
                stream.publish(make(i), key=keys[i % 1000])
    total = sum(job.result())
    return (perf_counter() - start) / n, total


def _over(connect, call, shape, n, seed):
    """`connect(index, is_worker)` gives the send and the receive of one end of a worker's link."""
    _, make, number, key = shaped(shape, seed)

    def work(index):
        send, receive = connect(index, True)
        send(b"ready")
        receive()
        if call == "report":
            for i in range(index, n, 2):
                send(dumps(make(i)))
        elif call == "publish":
            send(dumps(sum(number(loads(receive())) for _ in range(index, n, 2))))
        else:
            send(dumps(sum(sum(map(number, loads(receive()))) for _ in range(0, n, BATCH))))
        receive()

    workers = [warm.FORK.Process(target=work, args=[index]) for index in range(2)]
    for worker in workers:
        worker.start()
    sends, receives = zip(connect(0, False), connect(1, False), strict=True)
    for receive in receives:
        receive()
    start = perf_counter()
    for send in sends:
        send(b"go")
    if call == "publish":
        for i in range(n):
            sends[i & 1](dumps(make(i)))
    elif call == "many":
        for records in _lists(make, n):
            lists = [], []
            for record in records:
                lists[hash(key(record)) & 1].append(record)
            for send, own in zip(sends, lists, strict=True):
                send(dumps(own))
    if call == "report":
        total = sum(number(loads(receives[i & 1]())) for i in range(n))
    else:
        total = sum(loads(receive()) for receive in receives)
    seconds = perf_counter() - start
    for send, worker in zip(sends, workers, strict=True):
        send(b"end")
        worker.join()
    return seconds / n, total


def pyzmq(**row):
    import zmq

    folder = tempfile.mkdtemp()

    def connect(index, is_worker):
        sock = zmq.Context.instance().socket(zmq.PAIR)
        sock.hwm = 100_000
        (sock.connect if is_worker else sock.bind)(f"ipc://{folder}/{index}")
        return sock.send, sock.recv

    outcome = _over(connect, **row)
    zmq.Context.instance().destroy(linger=0)
    return outcome


def pipe(**row):
    pipes = warm.FORK.Pipe(), warm.FORK.Pipe()

    def connect(index, is_worker):
        end = pipes[index][is_worker]
        return end.send_bytes, end.recv_bytes

    return _over(connect, **row)


if __name__ == "__main__":
    main(globals())
