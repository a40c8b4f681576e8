"""Anomaly detectors inside a web service: `uvicorn service:app`.

    POST /sensors/NAME   [{"time": "2013-07-04 00:00:00", "value": 69.9}, ...]
    GET  /sensors/NAME   {"count": 1, "mean": 69.9, "deviation": 0.0, "alarms": 0}

Alarms go to the table `alarms` of `alarms.db`, in the current directory.
"""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, FiniteFloat

from granules import Runtime, Task, dataset

WARM_UP = 500  # readings before the first alarm
LIMIT = 3  # standard deviations


@dataclass
class Detector:
    """One sensor's running mean and deviation, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    alarms: int = 0

    def is_alarmed_by(self, value):
        step = value - self.mean
        alarm = self.count >= WARM_UP and abs(step) > LIMIT * self.deviation
        squares = self.deviation**2 * self.count
        self.count += 1
        self.mean += step / self.count
        self.deviation = ((squares + step * (value - self.mean)) / self.count) ** 0.5
        self.alarms += alarm
        return alarm


class Detectors(Task):
    """The detectors of the sensors whose names belong to this instance."""

    def __init__(self):
        self.sensors = {}

    def run(self, ctx):
        for sensor, time, value in ctx.read("readings"):
            if self.sensors.setdefault(sensor, Detector()).is_alarmed_by(value):
                ctx.write("alarms", [{"sensor": sensor, "time": time, "value": value}])

    def status(self, sensor):
        return asdict(self.sensors[sensor]) if sensor in self.sensors else None


@asynccontextmanager
async def lifespan(app):
    datasets = {
        "readings": dataset("stream", "readings"),
        "alarms": dataset("sqlite", "alarms.db", table="alarms"),
    }
    async with Runtime() as rt:
        job = app.state.job = await rt.asubmit(Detectors(), instances=rt.cores, datasets=datasets)
        with rt.stream("readings") as app.state.readings:
            yield
        await job  # the stream is closed, and what it holds is drained


app = FastAPI(lifespan=lifespan)


class Reading(BaseModel):
    time: str
    value: FiniteFloat


@app.post("/sensors/{sensor}", status_code=202)
async def add(sensor: str, readings: list[Reading]):
    for reading in readings:
        await app.state.readings.apublish((sensor, reading.time, reading.value), key=sensor)


@app.get("/sensors/{sensor}")
async def status(sensor: str):
    job = app.state.job
    found = await asyncio.wrap_future(job.call(job.stage, "status", sensor, key=sensor))
    if found is None:
        raise HTTPException(404, f"no readings from {sensor!r}")
    return found
