from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from granules import Checkpoint, CheckpointError, Schedule, dataset
from granules.testing import VirtualRuntime

DAY = 86400


def tell(ctx):
    ctx.report(f"{ctx.time:%d %H:%M%z}")


def ticks(schedule, start, **options):
    with VirtualRuntime(start=datetime.fromisoformat(start)) as rt:
        return rt.submit(tell, schedule=schedule, **options).result(30)


@pytest.mark.parametrize("daily", [{"cron": "30 2 * * *"}, {"at": "2:30"}, {"at": time(2, 30)}])
def test_a_daily_job_runs_once_on_the_nights_when_clocks_change(daily):
    schedule = Schedule(**daily, tz=ZoneInfo("Europe/Paris"), count=3)
    assert ticks(schedule, "2027-03-27") == ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]
    assert ticks(schedule, "2027-10-30") == ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]
    assert ticks(schedule, "2027-10-31 01:10")[0] == "01 02:30+0100"


def test_an_hourly_job_runs_in_both_passes_of_a_repeated_hour():
    schedule = Schedule(cron="@hourly", tz="Europe/Paris", count=3)
    assert ticks(schedule, "2027-10-30 23:30") == [
        "31 02:00+0200",
        "31 02:00+0100",
        "31 03:00+0100",
    ]


@pytest.mark.parametrize(
    ("missed", "past"), [("skip", []), ("coalesce", ["03 00:00"]), ("all", ["03 00:00"] * 2)]
)
def test_fixed_times_end_the_task_after_the_last(missed, past):
    at = ["2027-01-01", "2027-01-02", datetime(2027, 1, 5, 8), datetime(2027, 1, 4, tzinfo=UTC)]
    found = ticks(Schedule(at=at, missed=missed), "2027-01-03")
    assert [one[:8] for one in found] == [*past, "04 00:00", "05 08:00"]
    assert len(ticks(Schedule(at=at[0], missed=missed), "2027-01-03")) == len(past[:1])


def test_a_gang_runs_once_for_each_tick():
    found = ticks(Schedule(cron="0 2 * * *", count=2), "2027-01-01", instances=2, gang=True)
    assert sorted(found) == ["01 02:00+0000"] * 2 + ["02 02:00+0000"] * 2


def test_it_combines_with_data():
    def task(ctx):
        ctx.report((ctx.read("in"), ctx.tick and ctx.tick.hour))

    with VirtualRuntime() as rt:
        schedule = Schedule(at=datetime(1970, 1, 1, 2), on_data=True)
        job = rt.submit(task, schedule=schedule, datasets={"in": dataset("stream", "s")})
        values = iter(job)
        assert next(values) == ([], 2)
        rt.stream("s").publish(1)
        assert next(values) == ([1], None)
        rt.stream("s").close()
        assert job.result() == [([], None)]


@pytest.mark.parametrize(("missed", "made_up"), [("skip", []), ("coalesce", [2]), ("all", [2, 3])])
def test_it_follows_a_stepped_clock(missed, made_up):
    with VirtualRuntime(start=datetime(2027, 1, 1)) as rt:
        schedule = Schedule(cron="0 2 * * *", missed=missed)
        job = rt.submit(lambda ctx: ctx.report(ctx.tick.day), schedule=schedule)
        rt.set_time(datetime(2027, 1, 1, 1, 59))
        rt.advance(120)
        rt.set_time(datetime(2027, 1, 1, 1))
        rt.advance(3 * 3600)
        rt.set_time(datetime(2027, 1, 3, 12))
        rt.advance(DAY)
        job.stop()
        assert job.result() == [1, *made_up, 4]


@pytest.mark.parametrize("end", ["suspend", "stop"])
@pytest.mark.parametrize(("missed", "made_up"), [("skip", []), ("coalesce", [2]), ("all", [2, 3])])
def test_after_downtime_missed_decides_what_is_made_up(tmp_path, missed, made_up, end):
    def run(start, cron="0 2 * * *", **options):
        with VirtualRuntime(start=start) as rt:
            job = rt.submit(
                lambda ctx: ctx.report(ctx.tick.day),
                schedule=Schedule(cron=cron, missed=missed),
                checkpoint=Checkpoint(tmp_path, **options),
            )
            rt.advance(DAY)
            getattr(job, end)()
            return list(job)

    assert run(datetime(2027, 1, 1)) == [1]
    assert run(datetime(2027, 1, 3, 12)) == [*made_up, 4]
    with pytest.raises(CheckpointError, match="schedule"):
        run(datetime(2027, 1, 9), "0 3 * * *")
    assert run(datetime(2027, 1, 9), "0 3 * * *", upgrade=True) == [9]


def test_it_ticks_on_the_real_clock(rt):
    due = datetime.now(UTC) + timedelta(seconds=0.1)
    (ran,) = rt.submit(lambda ctx: ctx.report(ctx.time), schedule=Schedule(at=due)).result(30)
    assert ran >= due - timedelta(milliseconds=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, "cron='61 .*minute"),
        ({"cron": "0 2 * *"}, "number of fields"),
        ({"cron": "0 0 30 2 *"}, "day"),
        ({"cron": "0 2 * * *", "tz": "Europe/Pariss"}, "unknown zone .* 'Europe/Paris'"),
        ({"cron": "0 2 * * *", "tz": "../etc"}, "unknown zone"),
        ({"cron": "0 2 * * *", "every": 5}, "every"),
        ({"tz": "UTC"}, "pass one of them"),
        ({"at": "noon"}, "'02:00'"),
        ({"at": []}, "no time"),
        ({"at": 5}, "takes a datetime"),
    ],
)
def test_a_mistake_is_refused_when_the_schedule_is_made(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Schedule(**options)
