"""A plant's monitor inside a web service: `uvicorn service:app`.

    POST /sensors/NAME   [{"time": "2013-07-04 00:00:00", "value": 69.9}, ...]
    GET  /sensors/NAME   {"count": 1, "mean": 69.9, "deviation": 0.0, "alarms": 0}

Unusual readings go to the table `alarms` of `plant.db`, and each hour's count and total to `hours`.
A sensor that falls silent is logged at once. The state is saved in the folder `saved`, so the
service goes on after a restart or a crash, even with another LIMIT or on more cores.
"""

import asyncio
import logging
import os
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from datetime import datetime

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, FiniteFloat

from granules import Checkpoint, Graph, Runtime, Task, dataset
from granules.operators import Tumbling, Windows

LIMIT = float(os.environ.get("LIMIT", "3"))  # standard deviations
SILENCE = float(os.environ.get("SILENCE", "60"))  # seconds without a reading
WARM_UP = 500  # readings before the first alarm


@dataclass
class Detector:
    """One sensor's running mean and deviation, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    alarms: int = 0

    def is_alarmed_by(self, value, limit):
        step = value - self.mean
        alarm = self.count >= WARM_UP and abs(step) > limit * self.deviation
        squares = self.deviation**2 * self.count
        self.count += 1
        self.mean += step / self.count
        self.deviation = ((squares + step * (value - self.mean)) / self.count) ** 0.5
        self.alarms += alarm
        return alarm


class Detectors(Task):
    """Keeps a detector and a timer for each sensor whose name belongs to this instance."""

    def __init__(self, limit):
        self.limit = limit

    def setup(self, ctx):
        self.sensors = ctx.state("sensors", default=Detector)

    def run(self, ctx):
        for reading in ctx.read("readings"):
            sensor = reading["sensor"]
            if self.sensors[sensor].is_alarmed_by(reading["value"], self.limit):
                ctx.write("alarms", [reading])
            ctx.set_timer(sensor, after=SILENCE)
            ctx.emit(reading, key=sensor)
        for sensor in ctx.fired():
            ctx.report(sensor, now=True)  # without waiting for a checkpoint

    def status(self, sensor):
        return asdict(self.sensors[sensor]) if sensor in self.sensors else None


def store_hours(ctx):
    """A reading that comes too late for its hour gives a further row, so sum an hour's rows."""
    for hour in ctx.receive():
        count, total = hour.value
        row = {"sensor": hour.key, "start": hour.start, "count": count, "total": total}
        ctx.write("hours", [row])


def monitor(instances):
    readings = dataset("stream", "readings", time="time", lateness=600, idle=SILENCE)
    alarms, hours = (dataset("sqlite", "plant.db", table=name) for name in ("alarms", "hours"))
    hourly = Windows(
        Tumbling(3600),
        time=lambda reading: reading["time"],
        start=lambda: (0, 0.0),
        fold=lambda sums, reading: (sums[0] + 1, sums[1] + reading["value"]),
    )
    graph = Graph()
    graph.add(Detectors(LIMIT), instances, datasets={"readings": readings, "alarms": alarms})
    graph.connect("Detectors", graph.add(hourly, instances, name="hourly"), route="key")
    graph.connect("hourly", graph.add(store_hours, datasets={"hours": hours}), route="key")
    return graph


async def log_silences(job):
    async for sensor in job:
        logging.warning("sensor %r has fallen silent", sensor)


@asynccontextmanager
async def lifespan(app):
    async with Runtime() as rt:
        saved = Checkpoint("saved", upgrade=True)
        job = app.state.job = await rt.asubmit(monitor(rt.cores), checkpoint=saved)
        app.state.readings = rt.stream("readings")
        logger = asyncio.create_task(log_silences(job))
        yield
        await asyncio.to_thread(job.suspend)  # which keeps the hours that are still open
        await logger


app = FastAPI(lifespan=lifespan)


class Reading(BaseModel):
    time: datetime
    value: FiniteFloat


@app.post("/sensors/{sensor}", status_code=202)
async def add(sensor: str, readings: list[Reading]):
    for reading in readings:
        await app.state.readings.apublish({"sensor": sensor, **dict(reading)}, key=sensor)


@app.get("/sensors/{sensor}")
async def status(sensor: str):
    found = await asyncio.wrap_future(app.state.job.call("Detectors", "status", sensor, key=sensor))
    if found is None:
        raise HTTPException(404, f"no readings from {sensor!r}")
    return found
