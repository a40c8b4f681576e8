"""Power by room and minute, from meters that speak MQTT.

    granules run pipeline.py --config granules.toml --checkpoint saved

A reading is `{"meter": "m1", "at": 1700000000, "kwh": 0.4}`. A web service knows each meter's room,
and fails now and then. Readings that are not JSON, or whose room cannot be found, are set aside.
"""

import os
from urllib.parse import quote
from urllib.request import urlopen

from granules import Graph
from granules.operators import Map, Retry, Tumbling, Windows

ROOMS = os.environ.get("ROOMS", "http://127.0.0.1:8000/rooms/")


def with_room(reading):
    with urlopen(ROOMS + quote(reading["meter"], safe=""), timeout=5) as answer:
        return {"room": answer.read().decode(), "at": reading["at"], "kwh": float(reading["kwh"])}


def add(kwh, reading):
    return kwh + reading["kwh"]


def store(ctx):
    ctx.write("power", [{"room": w.key, "start": w.start, "kwh": w.value} for w in ctx.receive()])


retry = Retry(4, backoff=0.05, on=OSError)
look_up = Map(with_room, retry, dead_letter="unplaced", concurrency=8)
by_minute = Windows(Tumbling(60), time="at", key="room", start=float, fold=add)

graph = Graph()
graph.add(look_up, name="look up", datasets=["readings", "unplaced"])
graph.add(by_minute, name="by minute")
graph.add(store, datasets=["power"])
graph.connect("look up", "by minute")
graph.connect("by minute", "store")
