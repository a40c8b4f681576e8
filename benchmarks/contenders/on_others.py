"""pyzmq, APScheduler and scikit-learn."""

from time import monotonic, perf_counter

from benchmarks.contenders import PAYLOAD, main, punctuality


def stream(n):
    from multiprocessing import Process

    import zmq

    address = "ipc://@granules-bench"

    def source():
        with zmq.Context() as context, context.socket(zmq.PUSH) as sock:
            sock.connect(address)
            send = sock.send
            for _ in range(n + 1):
                send(PAYLOAD)

    Process(target=source).start()
    with zmq.Context() as context, context.socket(zmq.PULL) as sock:
        sock.bind(address)
        receive, count = sock.recv, 0
        receive()
        start = perf_counter()
        for _ in range(n):
            receive()
            count += 1
        return (perf_counter() - start) / n, count


def timers(tasks, period, rounds, figure):
    import threading
    from datetime import UTC, datetime, timedelta

    from apscheduler.schedulers.background import BackgroundScheduler

    scheduler, done = BackgroundScheduler(timezone=UTC), threading.Semaphore(0)

    def tick(times):
        if len(times) <= rounds:
            times.append(monotonic())
            if len(times) > rounds:
                done.release()

    start, first = monotonic(), datetime.now(UTC) + timedelta(seconds=period)
    every = [[start] for _ in range(tasks)]
    for times in every:
        options = {"seconds": period, "start_date": first, "misfire_grace_time": None}
        scheduler.add_job(tick, "interval", [times], coalesce=False, **options)
    scheduler.start()
    for _ in every:
        done.acquire()
    scheduler.shutdown(wait=False)
    return punctuality(every, period, figure)


def kmeans_fit(count):
    from sklearn.cluster import KMeans

    from benchmarks.contenders.blobs import blobs

    rows, first = blobs(count)
    model = KMeans(16, init=first, n_init=1, tol=0, copy_x=False)
    model.fit(rows[:1000])
    start = perf_counter()
    model.fit(rows)
    return perf_counter() - start, float(abs(model.cluster_centers_).sum())


if __name__ == "__main__":
    main(globals())
