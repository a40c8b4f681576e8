import asyncio
import json
import pickle
from datetime import date

import pytest

from granules import DatasetError, GranulesError, Runtime, Schedule, Task, TaskError, dataset


def echo(ctx):
    for value in ctx.read("in"):
        ctx.report(value)


def stream(topic, **options):
    return {"in": dataset("stream", topic, **options)}


class Located(Task):
    def run(self, ctx):
        for value in ctx.read("in", limit=2):
            ctx.report((ctx.index, value))

    def where(self):
        return self.index

    def setup(self, ctx):
        self.index = ctx.index


def program(rt):
    """Uses all that streams offer. What it returns does not depend on what carries them."""
    keys = ["a", "b", "two words", "é", "", 1, 2.0, -1, ("a", 1), b"x", date(2020, 1, 2)]
    keyed = rt.submit(Located(), instances=3, datasets=stream("keyed"))
    owners = [keyed.call(keyed.stage, "where", key=key).result() for key in keys]
    with rt.stream("keyed") as out:
        for n, key in enumerate(keys):
            out.publish(n, key=key)
    found = {"keyed": sorted(keyed.result())}
    assert found["keyed"] == sorted(zip(owners, range(len(keys)), strict=True))

    def source(ctx):
        ctx.write("out", [{"from": ctx.index}, b"\xff"])
        ctx.publish("odd topic..>%41", ctx.index)

    rows = rt.submit(Located(), instances=2, datasets=stream("row.{index}"))
    wild = rt.submit(echo, instances=2, datasets=stream("r*1", topics=True))
    odd = rt.submit(echo, datasets=stream("odd*", topics=True))
    rt.submit(
        source, instances=2, datasets={"out": dataset("stream", "row.{index}", mode="write")}
    ).result()
    asyncio.run(rt.stream("row.0").apublish("last"))
    rt.stream("row.0").close()
    rt.stream("row.1").publish("still open")
    rt.stream("r*").close()
    odd.stop()
    jobs = {"rows": rows, "wild": wild, "odd": odd}
    return found | {name: sorted(map(repr, job.result())) for name, job in jobs.items()}


def test_a_program_gives_the_same_results_on_nats_as_on_built_in_streams(server, tmp_path):
    config = tmp_path / "granules.toml"
    config.write_text(f'nodes = 2\n[streams]\nbroker = "nats"\nservers = "{server.url}"\n')
    with Runtime.from_config(config) as rt:
        on_nats = program(rt)
    with Runtime(nodes=2, transport="inproc") as rt:
        assert on_nats == program(rt)
    assert [len(values) for values in on_nats.values()] == [11, 6, 3, 2]
    assert server.info().state.messages > 20


def test_an_outside_program_produces_and_consumes_by_subject(server, on, eventually):
    def double(ctx):
        ctx.write("out", [[ctx.index, value * 2] for value in ctx.read("in")])

    async def filters(js):
        return {one.config.filter_subject for one in await js.consumers_info("GRANULES")}

    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        rt.stream("plant.early").publish(100)
        out = {"out": dataset("stream", "doubled", mode="write")}
        job = rt.submit(double, instances=5, datasets=stream("plant.*") | out)
        server.send(
            ("granules.plant.a", b"1", {"Granules-Key": "é x"}),
            ("granules.office.a", b"not for it"),
            ("granules.plant.b.c", b"2", {"Granules-Key-Number": "7"}),
        )
        rt.stream("plant.a").publish(3, key="é x")
        rt.stream("plant.a").publish(4, key=7)
        eventually(lambda: server.outside(filters) == {"granules.plant.>"})
        job.stop()
        job.result()
        eventually(lambda: server.info().state.consumer_count == 0)

    async def consume(js):
        pull = await js.pull_subscribe("granules.doubled")
        return [json.loads(message.data) for message in await pull.fetch(5, timeout=0.3)]

    where = {value: index for index, value in server.outside(consume)}
    assert sorted(where) == [2, 4, 6, 8]
    assert (where[2], where[4]) == (where[6], where[8])


def test_a_value_that_nats_cannot_carry_is_refused_and_the_rest_go_on(serve, on):
    server = serve("max_payload: 2048")
    with Runtime(nodes=1, transport="inproc", streams=on(server)) as rt:
        job = rt.submit(echo, datasets=stream("t"))
        with rt.stream("t") as out:
            for value in {1}, float("nan"), {1: 2}, [b"x"], "\ud800":
                with pytest.raises(DatasetError, match="must be JSON or bytes"):
                    out.publish(value)
            with pytest.raises(DatasetError, match=r"2,049 bytes with its headers.*takes 2,048"):
                out.publish(b"x" * 1958)
            out.publish(b"x" * 1957)
            bound = {"out": dataset("stream", "t", mode="write")}
            both = rt.submit(lambda ctx: ctx.write("out", [1, "x" * 3000]), datasets=bound)
            with pytest.raises(TaskError, match="nothing was published"):
                both.result()
        assert job.result() == [b"x" * 1957]
    with pytest.raises(GranulesError, match="closed"):
        rt.stream("t").publish(1)


def test_a_malformed_message_is_named_or_counted_and_never_unpickled(server, on):
    messages = [
        ("granules.t", b"1"),
        ("granules.t", pickle.dumps([2])),
        ("granules.t", b"NaN"),
        ("granules.t", b"3", {"Granules-Key-Number": "x"}),
        ("granules.t", b"4"),
    ]
    with (
        Runtime(nodes=1, transport="inproc", streams=on(server)) as strict,
        Runtime(nodes=1, transport="inproc", streams=on(server, on_malformed="skip")) as lenient,
    ):
        failing = strict.submit(echo, datasets=stream("t"), on_error="continue")
        skipping = lenient.submit(echo, instances=2, datasets=stream("t"), name="echo")
        server.send(*messages)
        seen = []
        with pytest.raises(TaskError, match=r"'granules\.t' at sequence 2 is malformed"):
            seen.extend(failing)
        assert seen == [1]
        skipping.stop()
        assert sorted(skipping.result()) == [1, 4]
        assert [one.skipped for one in skipping.stats().stages["echo"].datasets.values()] == [3]


def test_a_lost_server_fails_a_publisher_that_passes_over_bad_values(server, on):
    def publish(ctx):
        ctx.publish("t", ctx.round or object())
        ctx.report(ctx.round)

    with Runtime(nodes=1, transport="inproc", streams=on(server, timeout=1)) as rt:
        job = rt.submit(publish, schedule=Schedule(every=0.01), on_error="continue")
        assert next(iter(job)) == 1
        server.kill()
        with pytest.raises(TaskError, match="failed for 1 s"):
            job.result(30)


def test_a_backlog_of_many_pulls_comes_whole_and_in_order(server, on):
    async def flood(js):
        for n in range(10_000):
            await js.publish_async("granules.t", json.dumps([n, "x" * (n < 30) * 400_000]).encode())
        await js.publish_async_completed()

    def slow(ctx):
        ctx.report([n for n, _ in ctx.read("in", limit=500)])

    with Runtime(nodes=1, streams=on(server)) as rt:
        job = rt.submit(slow, datasets=stream("t"), schedule=Schedule(on_data=True, delay=0.8))
        server.outside(flood)
        rt.stream("t").close()
        assert [n for part in job.result() for n in part] == list(range(10_000))
