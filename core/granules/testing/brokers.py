"""The conformance suite of brokers, which uses one through a runtime's streams."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any, ClassVar

from granules import Checkpoint, CheckpointError, Graph, Job, Runtime, TaskError, dataset
from granules.testing.checks import held, require, require_freed, skip


def _echo(ctx: Any) -> None:
    for value in ctx.read("in", limit=7):
        ctx.report((ctx.index, value))


def _count(ctx: Any) -> None:
    """Instances get to different places. Using a key that is another's raises."""
    counts = ctx.state("counts", int)
    for key, number in ctx.read("in", limit=1 + 2 * ctx.index):
        if key is not None:
            counts[key] += 1
        ctx.report((number, None if key is None else counts[key]))
    sleep(0.002)


def _pass_on(topic: str | None, ctx: Any) -> None:
    for value in ctx.read("in", limit=5):
        sleep(0.001)
        ctx.publish(topic, value) if topic else ctx.report((ctx.index, value))


class BrokerSuite:
    """Checks a broker against the contract of `granules.plugin.Broker`.

    Supply the fixture `streams`, with the value of `Runtime(streams=)` for a broker that no one
    else uses. List a plugin that is not installed in `plugins`.
    """

    plugins: ClassVar[Iterable[object]] = ()
    """The plugins that give the broker, if it is not installed."""

    patience: ClassVar[float] = 30.0
    """The seconds after which what has not happened is taken never to happen."""

    def test_values_arrive_once_in_order_and_as_they_were(self, streams: Any) -> None:
        values = [None, "é\n", b"\xff", {"a": [1.5]}, "x" * 200_000, *range(100)]
        with self._runtime(streams) as rt:
            job = _subscribe(rt, "t")
            with rt.stream("t") as stream:
                stream.publish(changing := [1])
                changing.clear()
                for value in values:
                    stream.publish(value)
            self._expect(job, [[1], *values])

    def test_each_subscriber_gets_what_follows_its_submit(self, streams: Any) -> None:
        with self._runtime(streams) as rt:
            early = _subscribe(rt, "t")
            rt.stream("t").publish(0)
            late = _subscribe(rt, "t")
            rt.submit(lambda ctx: ctx.publish("t", 1)).result(self.patience)
            early.stop()
            rt.stream("t").close()
            self._expect(early, [0, 1])
            self._expect(late, [1])

    def test_instances_share_the_values_and_a_key_stays_with_one(self, streams: Any) -> None:
        keys = [None, "a", "two words", "é", -1, 2**70, ("a", 1), *range(21)]
        with self._runtime(streams) as rt:
            job = _subscribe(rt, "t", instances=3)
            with rt.stream("t") as stream:
                for number, key in [*enumerate(keys)] * 3:
                    stream.publish(number, key=key)
            got = job.result(self.patience)
        require(sorted(n for _, n in got) == sorted([*range(len(keys))] * 3), "not once each")
        require(len({pair for pair in got if pair[1]}) == len(keys) - 1, "a key was split")
        require(len({index for index, _ in got}) == 3, "an instance got nothing")

    def test_a_pattern_selects_topics_and_ends_only_with_a_pattern(self, streams: Any) -> None:
        with self._runtime(streams) as rt:
            every, one = _subscribe(rt, "a*", topics=True), _subscribe(rt, "a.b")
            other = _subscribe(rt, "b")
            for topic in "a.b", "b":
                with rt.stream(topic) as stream:
                    stream.publish(1)
            self._expect(one, [1])
            self._expect(other, [1])
            rt.stream("a >%..").publish(2)
            rt.stream("a*").close()
            self._expect(every, [("a.b", 1), ("a >%..", 2)])

    def test_values_that_are_never_taken_fail_the_job(self, streams: Any) -> None:
        with self._runtime(streams) as rt:
            job = rt.submit(lambda ctx: None, datasets={"in": dataset("stream", "t")})
            with rt.stream("t") as stream:
                stream.publish(1)
            try:
                job.result(self.patience)
            except TaskError as error:
                require("never took" in str(error), f"it failed otherwise: {error}")
            require(job.state == "failed", "`state` did not show the value that waited")

    def test_a_stop_lets_what_stages_publish_to_each_other_arrive(self, streams: Any) -> None:
        graph = Graph()
        for topic, to in ("c", None), ("b", "c"), ("a", "b"):
            graph.add(partial(_pass_on, to), name=topic, datasets={"in": dataset("stream", topic)})
        with self._runtime(streams) as rt:
            job = rt.submit(graph)
            rt.stream("c").publish(0)
            rt.stream("a").publish_many(range(1, 50))
            job.stop()
            self._expect(job, list(range(50)))

    def test_a_suspended_job_resumes_where_it_was(self, streams: Any, tmp_path: Path) -> None:
        for values, last in (range(50), False), (range(50, 100), True):
            with self._runtime(streams) as rt:
                job = _subscribe(rt, "t", checkpoint=Checkpoint(tmp_path / "saved"))
                for value in values:
                    rt.stream("t").publish(value)
                if last:
                    rt.stream("t").close()
                    self._expect(job, list(range(100)))
                else:
                    job.suspend()

    def test_waiting_values_follow_their_keys_to_a_new_size(
        self, streams: Any, tmp_path: Path
    ) -> None:
        keys, sizes = [None, "a", "two words", -1, 2**70, 0.5, *range(4)], (2, 5, 1, 3)
        checkpoint = Checkpoint(tmp_path / "saved", upgrade=True)
        bound = {"in": dataset("stream", "t")}
        with self._runtime(streams) as rt:
            for turn, size in enumerate(sizes):
                try:
                    job = rt.submit(_count, instances=size, datasets=bound, checkpoint=checkpoint)
                except CheckpointError as error:
                    if "not numbered" in str(error):
                        skip("the broker is not `numbered`, so a stage cannot change its size")
                    raise
                values = [(keys[n % 10], n) for n in range(100 * turn, 100 * turn + 100)]
                rt.stream("t").publish_many(values, key=lambda value: value[0])
                if size != sizes[-1]:
                    job.suspend()
            rt.stream("t").close()
            got = sorted(job.result(self.patience), key=lambda pair: pair[0])
        require([number for number, _ in got] == list(range(400)), "not once each")
        require(all(seen in (None, n // 10 + 1) for n, seen in got), "a key's order was lost")

    def test_close_frees_threads_and_descriptors(self, streams: Any) -> None:
        for _ in range(2):  # the first time, for whatever is made once for a process
            before = held()
            with self._runtime(streams, transport="inproc") as rt:
                _subscribe(rt, "t")
                rt.stream("t").publish(1)
        require_freed(before, self.patience)

    def _runtime(self, streams: Any, transport: str | None = None) -> Runtime:
        return Runtime(nodes=2, transport=transport, streams=streams, plugins=self.plugins)

    def _expect(self, job: Job, values: list[Any]) -> None:
        got = [value for _, value in job.result(self.patience)]
        require(got == values, f"{values!r:.200} was published, and {got!r:.200} arrived")


def _subscribe(rt: Runtime, topic: str, topics: bool = False, **options: Any) -> Job:
    return rt.submit(_echo, datasets={"in": dataset("stream", topic, topics=topics)}, **options)
