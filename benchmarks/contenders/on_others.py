"""pyzmq, APScheduler and scikit-learn."""

from time import monotonic, perf_counter

from benchmarks.contenders import batches, count_each, main, punctuality


def stream(n):
    from multiprocessing import Process

    import zmq

    address = "ipc://@granules-bench"

    def source():
        with zmq.Context() as context, context.socket(zmq.PUSH) as sock:
            sock.connect(address)
            sock.send(b"")
            for batch in batches(n):
                sock.send_pyobj(batch)

    Process(target=source).start()
    with zmq.Context() as context, context.socket(zmq.PULL) as sock:
        sock.bind(address)
        sock.recv()
        start, count = perf_counter(), 0
        while count < n:
            count += count_each(sock.recv_pyobj())
        return (perf_counter() - start) / n, count


def timers(tasks, period, rounds, figure):
    """Each timer counts from when it was made, as each task's does from its own `setup`."""
    import threading
    from datetime import UTC, datetime, timedelta

    from apscheduler.schedulers.background import BackgroundScheduler

    scheduler, done = BackgroundScheduler(timezone=UTC), threading.Semaphore(0)

    def tick(times):
        if len(times) <= rounds:
            times.append(monotonic())
            if len(times) > rounds:
                done.release()

    every = []
    for _ in range(tasks):
        times, first = [monotonic()], datetime.now(UTC) + timedelta(seconds=period)
        every.append(times)
        options = {"seconds": period, "start_date": first, "misfire_grace_time": None}
        scheduler.add_job(tick, "interval", [times], coalesce=False, **options)
    scheduler.start()
    for _ in every:
        done.acquire()
    scheduler.shutdown(wait=False)
    return punctuality(every, period, figure)


def kmeans_fit(count):
    from sklearn.cluster import KMeans

    from benchmarks.common.blobs import blobs

    rows, first = blobs(count)
    model = KMeans(16, init=first, n_init=1, tol=0, copy_x=False)
    model.fit(rows[:1000])
    start = perf_counter()
    model.fit(rows)
    return perf_counter() - start, float(abs(model.cluster_centers_).sum())


if __name__ == "__main__":
    main(globals())
