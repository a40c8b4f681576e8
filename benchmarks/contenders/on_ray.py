"""Ray on two cores: plain actors, and compiled graphs. Slow ways take fewer turns."""

import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.contenders import batches, count_each, each, main, points
from benchmarks.contenders.on_stdlib import _count
from benchmarks.harness.isolation import require_isolation

FEW, SOME = 1000, 10_000
OBJECT_STORE = 2 << 30  # by default it may fill 30% of the machine


@contextmanager
def cluster():
    require_isolation()
    with TemporaryDirectory() as home:  # without this file, Ray asks cloud metadata addresses
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_worker_niceness="0",  # as the other contenders run
        )
        import ray

        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init("local", num_cpus=2, object_store_memory=OBJECT_STORE, **local)
        try:
            yield ray
        finally:
            ray.shutdown()


class Worker:
    def __init__(self, index):
        self.index, self.count = index, 0

    def echo(self, value):
        return value

    def take(self, batch):
        self.count += count_each(batch)
        return self.count

    def last(self, array):
        return float(array[-1])

    def fill(self):
        import numpy as np

        self.array = np.full((16, 8), self.index + 1.0)

    def part(self, total):
        return self.array

    def load(self, count):
        import numpy as np

        from granules_apps.kmeans.kernel import Points

        self.points = Points(points(count, self.index, 2)[0], np.zeros(8))

    def totals(self, centroids):
        return self.points.totals(centroids)


@contextmanager
def workers(count):
    with cluster() as ray:
        actors = [ray.remote(num_cpus=1)(Worker).remote(index) for index in range(count)]
        ray.get([actor.echo.remote(None) for actor in actors])
        yield ray, actors


@contextmanager
def calling(method, count, compiled, prepare=lambda actor: actor.echo.remote(None), **options):
    """A function that gives one value to a method of every actor, and returns their answers."""
    with workers(count) as (ray, actors):
        ray.get([prepare(actor) for actor in actors])
        methods = [getattr(actor, method) for actor in actors]
        if compiled:
            graph = _compile(methods, **options)
            yield lambda value: ray.get(graph.execute(value))
            graph.teardown()
        else:
            yield lambda value: ray.get([method.remote(value) for method in methods])


def _compile(methods, **options):
    from ray.dag import InputNode, MultiOutputNode

    with InputNode() as value:
        graph = MultiOutputNode([method.bind(value) for method in methods])
    return graph.experimental_compile(**options)


def superstep(n, compiled=False):
    with calling("echo", 2, compiled) as step:
        return each(lambda: step(b""), min(n, SOME if compiled else FEW))[0], None


def allreduce(n, compiled=False):
    """The driver adds the parts, and the total goes out with the next step."""
    total = None

    def reduce():
        nonlocal total
        first, second = step(total)
        total = first + second
        return total

    with calling("part", 2, compiled, lambda actor: actor.fill.remote()) as step:
        seconds, total = each(reduce, min(n, SOME if compiled else FEW))
        return seconds, total.sum()


def round_trip(n, size=100, compiled=False):
    payload = b"x" * size
    with calling("echo", 1, compiled) as trip:
        seconds, (answer,) = each(lambda: trip(payload), min(n, SOME if compiled else FEW))
        return seconds, len(answer)


def stream(n, compiled=False):
    """Many batches are in flight at once."""
    window = 16
    with workers(1) as (ray, (actor,)):
        if compiled:
            from ray.dag import InputNode

            with InputNode() as value:
                graph = actor.take.bind(value)
            graph = graph.experimental_compile(
                _max_inflight_executions=window, _buffer_size_bytes=200_000
            )
        send = graph.execute if compiled else actor.take.remote
        start, waiting = perf_counter(), []
        for batch in batches(n):
            if compiled and len(waiting) == window:
                waiting.pop(0).get()
            waiting.append(send(batch))
        count = ray.get(waiting if compiled else waiting[-1:])[-1]
        return (perf_counter() - start) / n, count


def array(n, compiled=False):
    import numpy as np

    source = np.arange(float(8 << 20))
    with calling("last", 1, compiled, _buffer_size_bytes=65 << 20, _max_inflight_executions=1) as f:
        seconds, (last,) = each(lambda: f(source), n)
        return seconds, last


def kmeans(count, n, compiled=False):
    import numpy as np

    from granules_apps.kmeans.kernel import means

    centroids, origin = points(count)[1], np.zeros(8)
    with calling("totals", 2, compiled, lambda actor: actor.load.remote(count)) as totals:
        for iteration in range(n + 2):
            if iteration == 2:
                start = perf_counter()
            centroids = means(np.add(*totals(centroids)), origin, centroids)
        return (perf_counter() - start) / n, centroids.sum()


def wordcount(path):
    size, counts = os.path.getsize(path), Counter()
    with cluster() as ray:
        count = ray.remote(_count)
        parts = [count.remote((path, size * i // 8, size * (i + 1) // 8)) for i in range(8)]
        while parts:
            (done,), parts = ray.wait(parts)
            counts.update(ray.get(done))
    return None, [len(counts), counts.total()]


def start():
    with cluster() as ray:
        return None, ray.get(ray.remote(lambda: abs(-1)).remote())


def call(n):
    with workers(1) as (ray, (actor,)):
        return each(lambda: ray.get(actor.echo.remote(1)), min(n, FEW))


def idle_memory():
    from benchmarks.common.usage import proportional_memory

    with workers(2):
        return proportional_memory(), None


def granules_superstep(n):
    """Granules, on nodes that Ray placed."""
    from granules import Runtime

    with cluster() as ray:
        from granules_transports.ray import RayLauncher

        launcher = RayLauncher(ray.get_runtime_context().gcs_address)
        with Runtime(nodes=2, launcher=launcher) as rt:
            return rt.bsp(lambda ctx: each(ctx.sync, n)[0], size=2)[0], None


if __name__ == "__main__":
    from functools import partial

    both = [superstep, allreduce, round_trip, stream, array, kmeans]
    main(globals() | {f"{f.__name__}_compiled": partial(f, compiled=True) for f in both})
