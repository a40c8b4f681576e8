"""Granules, through its public API and with its default settings."""

from itertools import pairwise
from time import monotonic, perf_counter, sleep

from benchmarks.contenders import count_each, each, main, messages, points, punctuality, submit_many
from granules import Graph, Runtime, Schedule, Task


def runtime(transport="shm", nodes=2):
    return Runtime(nodes=nodes, transport=transport)


def superstep(n, size=2, **where):
    with runtime(**where) as rt:
        return rt.bsp(lambda ctx: each(ctx.sync, n)[0], size=size)[0], None


def allreduce(n, **where):
    def program(ctx):
        import numpy as np

        array, out = np.full((16, 8), ctx.index + 1.0), np.empty((16, 8))
        seconds, total = each(lambda: ctx.allreduce(array, out=out), n)
        return seconds, total.sum()

    with runtime(**where) as rt:
        return rt.bsp(program, size=2)[0]


class Ping(Task):
    """Sends a value, and sends it again whenever it is answered."""

    schedule = Schedule(on_data=True, at_start=True)

    def __init__(self, n, make):
        self.n, self.make, self.trips = n, make, -max(n // 10, 3)

    def setup(self, ctx):
        self.value = self.make()

    def run(self, ctx):
        for answer in ctx.receive():
            self.trips += 1
            if self.trips == 0:
                self.start = perf_counter()
            elif self.trips == self.n:
                ctx.report(((perf_counter() - self.start) / self.n, answer))
                ctx.finish()
                return
        ctx.emit(self.value)


def _ping_pong(ping, pong, where):
    graph = Graph()
    a, b = graph.add(ping), graph.add(pong)
    graph.connect(a, b)
    graph.connect(b, a, feedback=True)
    with runtime(**where) as rt:
        return rt.submit(graph).result()[0]


def round_trip(n, size=100, **where):
    def echo(ctx):
        for value in ctx.receive():
            ctx.emit(value)

    seconds, answer = _ping_pong(Ping(n, lambda: b"x" * size), echo, where)
    return seconds, len(answer)


def array(n, **where):
    import numpy as np

    def acknowledge(ctx):
        for value in ctx.receive():
            ctx.emit(float(value[-1]))

    return _ping_pong(Ping(n, lambda: np.arange(float(8 << 20))), acknowledge, where)


class Drain(Task):
    count = 0

    def run(self, ctx):
        self.count += count_each(ctx.receive())
        if ctx.inputs_ended:
            ctx.report((monotonic(), self.count))


def stream(n, **where):
    def source(ctx):
        ctx.report((monotonic(), 0))
        for message in messages(n):
            ctx.emit(message)

    graph = Graph()
    graph.connect(graph.add(source), graph.add(Drain()))
    with runtime(**where) as rt:
        (start, _), (end, count) = sorted(rt.submit(graph).result())
    return (end - start) / n, count


class Assign(Task):
    def __init__(self, count):
        self.count = count

    def setup(self, ctx):
        import numpy as np

        from granules_apps.kmeans.kernel import Points

        self.points = Points(points(self.count, ctx.index, ctx.size)[0], np.zeros(8))

    def run(self, ctx):
        for centroids in ctx.receive():
            ctx.emit(self.points.totals(centroids))


class Update(Task):
    schedule = Schedule(on_data="all", at_start=True)

    def __init__(self, centroids, n):
        self.centroids, self.n = centroids, n

    def setup(self, ctx):
        import numpy as np

        from granules_apps.kmeans.kernel import means

        self.means, self.origin = means, np.zeros(8)

    def run(self, ctx):
        if parts := ctx.receive():
            self.centroids = self.means(parts[0] + parts[1], self.origin, self.centroids)
        if ctx.round == 2:
            self.start = perf_counter()
        if ctx.round == self.n + 2:
            ctx.report(((perf_counter() - self.start) / self.n, self.centroids.sum()))
            ctx.finish()
        else:
            ctx.emit(self.centroids)


def kmeans(count, n, **where):
    graph = Graph()
    assign, update = graph.add(Assign(count), 2), graph.add(Update(points(count)[1], n))
    graph.connect(assign, update)
    graph.connect(update, assign, route="broadcast", feedback=True)
    with runtime(**where) as rt:
        return rt.submit(graph).result()[0]


def kmeans_gang(count, n, **where):
    def program(ctx):
        from benchmarks.common.lloyd import iterate

        return iterate(count, n, ctx.index, ctx.size, ctx.allreduce)

    with runtime(**where) as rt:
        return rt.bsp(program, size=2)[0]


def wordcount(path):
    from granules_apps.wordcount import wordcount

    counts = wordcount(path)
    return None, [len(counts), counts.total()]


def start():
    with runtime() as rt:
        return None, rt.submit(lambda ctx: ctx.report(abs(-1))).result()[0]


class Ticker(Task):
    def setup(self, ctx):
        self.times = [monotonic()]  # its grid starts when this returns

    def run(self, ctx):
        self.times.append(monotonic())

    def teardown(self, ctx):
        ctx.report(self.times[:-1])  # the last round shares its node with the others' teardown


def timers(tasks, period, rounds, figure):
    with runtime() as rt:
        job = rt.submit(
            Ticker(), instances=tasks, schedule=Schedule(every=period, count=rounds + 1)
        )
        return punctuality(job.result(), period, figure)


def spacings(tasks, period, rounds):
    """For each hundred tasks, the least and the most time between two rounds of one."""
    with runtime() as rt:
        job = rt.submit(
            Ticker(), instances=tasks, schedule=Schedule(every=period, count=rounds + 1)
        )
        gaps = [[b - a for a, b in pairwise(times[1:])] for times in job.result()]
    groups = [gaps[at : at + 100] for at in range(0, tasks, 100)]
    return 0, [(min(map(min, group)), max(map(max, group))) for group in groups]


def pure_python(threads, steps):
    """A gang on the threads of one node, with nothing that would release a GIL."""

    def program(ctx):
        start, total = perf_counter(), 0
        for _ in range(steps):
            total += ctx.allreduce(sum(n * n % 7 for n in range(ctx.index, 200_000, ctx.size)))
        return perf_counter() - start, total

    with Runtime(nodes=1, threads=threads) as rt:
        return rt.bsp(program, size=threads)[0]


class Counter(Task):
    schedule = Schedule(on_data=True)

    def echo(self, value):
        return value

    def run(self, ctx):
        pass


def call(n):
    with runtime() as rt:
        job = rt.submit(Counter())
        return each(lambda: job.call(job.stage, "echo", 1).result(), n)


def executor(n):
    with runtime() as rt, rt.executor() as pool:
        return submit_many(pool, n)


def kmeans_fit(count):
    from benchmarks.common.blobs import blobs
    from granules_apps.kmeans import kmeans

    rows, first = blobs(count)
    with runtime() as rt:
        kmeans(rows[:1000], 16, rt, init=first)  # as the peer, it has imported what it needs
        start = perf_counter()
        found = kmeans(rows, 16, rt, init=first)
        return perf_counter() - start, float(abs(found.centroids).sum())


def idle_memory():
    from benchmarks.common.usage import proportional_memory

    with runtime() as rt:
        job = rt.submit(Counter(), instances=2)
        job.call(job.stage, "echo", 1, index=1).result()
        return proportional_memory(), None


def idle(seconds):
    from benchmarks.common.usage import cpu_seconds

    with runtime() as rt:
        rt.submit(lambda ctx: None, instances=2, schedule=Schedule(on_data=True))
        sleep(0.5)
        before = cpu_seconds()
        sleep(seconds)
        return (cpu_seconds() - before) / seconds, None


def backlog(n):
    """The growth in memory between a short run of a fast producer and one ten times as long."""
    from benchmarks.common.usage import peak_memory

    def slow(ctx):
        ctx.receive(limit=50)
        sleep(0.001)

    def peak(count):
        def fast(ctx):
            for _ in range(count):
                ctx.emit(bytes(10_000))

        graph = Graph()
        graph.connect(graph.add(fast), graph.add(slow))
        with runtime() as rt:
            rt.submit(graph).result()
            return peak_memory()

    short = peak(n // 10)
    return peak(n) / short, None


def wordcount_memory(path, large):
    """The growth in memory between a word count and one of ten times the text."""
    from benchmarks.common.usage import peak_memory
    from granules_apps.wordcount import wordcount

    def peak(text):
        with runtime() as rt:
            wordcount(text, rt)
            return peak_memory()

    short = peak(path)
    return peak(large) / short, None


if __name__ == "__main__":
    main(globals())
