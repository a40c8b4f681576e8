"""Much keyed state: what a checkpoint of a few changes, a rescaling and many timers cost."""

from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, perf_counter, sleep

from benchmarks.contenders import main
from benchmarks.harness.workload import Contender, Workload

NEVER = 3600  # seconds between checkpoints, so that only those asked for are taken
CHANGES = 5  # checkpoints that each follow a change to 1% of the keys
VALUE = 1000  # bytes for each key that is rescaled


def workloads(size):
    def ours(function, label="Granules", most=None, **options):
        return Contender(label, __name__, function, options, most=most)

    keys, moved = size.of(1_000_000, least=1000), size.of(100_000)
    title = f"A checkpoint with 1% of {keys:,} keys changed"
    pause, share = ours("checkpoint", figure="pause"), ours("checkpoint", figure="bytes")
    yield Workload("keyed-pause", f"{title}: the pause", {"n": keys}, [pause], most=0.02)
    yield Workload(
        "keyed-bytes", f"{title}: its bytes over the first's", {"n": keys}, [share], "x", 0.05, 1
    )
    title = f"Time without output, from 2 to 4 instances with {moved * VALUE / 1e6:g} MB of state"
    yield Workload("rescale", title, {"n": moved}, [ours("rescale")], most=2)
    contenders = [
        ours("timers", f"Granules, {keys:,}", n=keys),
        ours("timers", f"Granules, {keys // 10:,}", 1.5, n=keys // 10),
    ]
    yield Workload("keyed-timers", "Setting and firing a keyed timer", {}, contenders)


def _folder():
    """Beside the user's files, as the temporary folder may be in memory."""
    return TemporaryDirectory(prefix=".checkpoints-", dir=Path.cwd())


def _files(folder):
    return {file: file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def _await(reports, count):
    """Takes reports, which are counts, until they add up to this one."""
    while count > 0:
        count -= next(reports)


def checkpoint(n, figure):
    """The pause is the longest wait for a round, of a task that asks for one each millisecond."""
    from granules import Checkpoint, Graph, Runtime, Schedule, Task

    class Source(Task):
        schedule, sent = Schedule(every=0.01), 0

        def __init__(self, orders):
            self.orders = orders

        def run(self, ctx):
            if self.sent < self.orders.stat().st_size:
                for i in range(self.sent, n, 100 if self.sent else 1):
                    ctx.emit(i * 0.5 + self.sent, key=f"sensor-{i}")
                self.sent += 1

    class Keeper(Task):
        schedule, transient = Schedule(every=0.001, on_data=True), ("rounds",)

        def setup(self, ctx):
            self.rounds = []

        def run(self, ctx):
            self.rounds.append(monotonic())
            latest = ctx.state("latest")
            if messages := ctx.messages():
                latest.update({message.key: message.value for message in messages})
                ctx.report(len(messages), now=True)
            if ctx.inputs_ended:
                ctx.report((self.rounds, len(latest)))

    with _folder() as path, Runtime(nodes=2) as rt:
        saved, orders, graph = Path(path, "saved"), Path(path, "orders"), Graph()
        orders.touch()
        graph.connect(graph.add(Source(orders)), graph.add(Keeper(), 2), route="key")
        job = rt.submit(graph, checkpoint=Checkpoint(saved, NEVER))
        reports, spans, written = iter(job), [], []
        for turn in range(CHANGES + 1):
            orders.write_text("." * (turn + 1))
            _await(reports, len(range(turn, n, 100 if turn else 1)))
            sleep(0.1)
            before, start = _files(saved), monotonic()
            job.checkpoint()
            spans.append((start, monotonic()))
            written.append(sum(max(s - before.get(f, 0), 0) for f, s in _files(saved).items()))
        sleep(0.1)
        job.stop()
        rounds, counts = zip(*reports, strict=True)
    gaps = [gap for own in rounds for gap in pairwise(own)]
    pauses = [max(b - a for a, b in gaps if b > start and a < end) for start, end in spans[1:]]
    return median(pauses) if figure == "pause" else median(written[1:]) / written[0], sum(counts)


def rescale(n):
    """A probe goes through the stage every 5 ms. The figure is the longest time between two."""
    from granules import Checkpoint, Graph, Runtime, Schedule

    def source(ctx):
        if not ctx.round:
            for i in range(n):
                ctx.emit(ctx.rng.bytes(VALUE), key=f"sensor-{i}")
        ctx.emit(None, key=f"sensor-{ctx.round % n}")

    def keeper(ctx):
        values, messages = ctx.state("values"), ctx.messages()
        for message in messages:
            if message.value is not None:
                values[message.key] = message.value
            elif message.key in values:
                ctx.report(("probe", monotonic()), now=True)
        if ctx.inputs_ended:
            ctx.report(("bytes", sum(map(len, values.values()))))

    def graph(instances):
        made = Graph()
        first = made.add(source, schedule=Schedule(every=0.005))
        made.connect(first, made.add(keeper, instances), route="key")
        return made

    with _folder() as path, Runtime(nodes=2) as rt:
        job = rt.submit(graph(2), checkpoint=Checkpoint(path, NEVER))
        next(reports := iter(job))
        job.checkpoint()  # as a service that has been running has had one
        sleep(0.2)
        start = monotonic()
        job.update(graph(4))
        end, probes = monotonic(), []
        while not probes or probes[-1] < end + 0.2:
            probes.append(next(reports)[1])
        job.stop()
        held = sum(number for kind, number in reports if kind == "bytes")
    assert held == n * VALUE, held
    return max(b - a for a, b in pairwise(sorted(probes)) if b > start), held


def timers(n):
    """They are set in no order, for times that have passed, so nothing waits."""
    from granules import Runtime, Schedule, Task

    class Timers(Task):
        schedule, fired = Schedule(on_data=True, at_start=True), 0

        def run(self, ctx):
            if not ctx.round:
                keys, times = [f"sensor-{i}" for i in range(n)], ctx.now - ctx.rng.random(n)
                pairs, self.start = zip(keys, times.tolist(), strict=True), perf_counter()
                for key, time in pairs:
                    ctx.set_timer(key, at=time)
                return
            self.fired += len(ctx.fired())
            if self.fired >= n:
                ctx.report(((perf_counter() - self.start) / n, self.fired / n))
                ctx.finish()

    with Runtime(nodes=1) as rt:
        return rt.submit(Timers()).result()[0]


if __name__ == "__main__":
    main(globals())
