"""Event time in one instance's share of a dataset: how far each partition has come."""

import logging
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from math import inf
from operator import attrgetter, itemgetter
from typing import Any

from granules.kernel.watermark import Mark, least
from granules.model.errors import DatasetError
from granules.model.times import epoch_seconds
from granules.plugin.dataset import Reader
from granules.wire.datasets import EventTime


class Track:
    """A sequence of records that are in order, but for `lateness`."""

    __slots__ = ("empty", "heard", "latest")

    def __init__(self, now: float, latest: float = -inf) -> None:
        self.latest = latest
        self.heard = self.empty = now  # when it last gave records, and was last found to have none


class Timeline:
    """A partition has a track of its own, under None, and one for each file that it follows."""

    def __init__(
        self, name: str, options: EventTime, parts: Iterable[str], now: float, lenient: bool
    ) -> None:
        """If it is `lenient`, a record whose time cannot be read is left to the task."""
        self.name, self.options, self.lenient, self.warned = name, options, lenient, False
        self.tracks: dict[str, dict[str | None, Track]] = {p: {None: Track(now)} for p in parts}
        self.unfed: set[str] = set()  # partitions that have no file to follow
        self.remembered: dict[str, float] = {}  # by origin, from a checkpoint
        self.furthest = -inf

    def latest(self, part: str, origin: str | None = None) -> float:
        track = self.tracks[part].get(origin)
        return track.latest if track else self.remembered.get(origin or "", -inf)

    def behind(self, latest: float) -> float:
        """The watermark for a latest time. Rounding must not put it past a record at the bound."""
        time = latest - self.options.lateness
        return min(time, round(time, 6))

    def latest_in(self, records: Any) -> float:
        """A record whose time is missing moves nothing."""
        try:
            times = self._times(records)
            with suppress(TypeError, ValueError):
                return epoch_seconds(max(times))
            return max((epoch_seconds(t) for t in times if t is not None and t == t), default=-inf)
        except Exception as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            message = f"time= of dataset {self.name!r} failed on a record: {cause}"
            if not self.lenient:
                advice = "To pass over such a record, make time= a function that gives None for it"
                raise DatasetError(f"{message}. {advice}", outage=True) from error
        if not self.warned:
            self.warned = True
            logging.getLogger("granules").warning("%s. Such records move no watermark", message)
        if len(records) == 1:
            return -inf
        return max(self.latest_in(records[at : at + 1]) for at in range(len(records)))

    def foresee(self, part: str, first: float) -> None:
        self.tracks[part][None].latest = first

    def note(self, part: str, latest: float | None, now: float, reader: Reader) -> None:
        """A read has given records up to `latest`, or with None has given none."""
        tracks = self.tracks[part]
        if (origins := reader.origins()) is not None:
            self._follow(part, origins, now)
            # The file that is furthest behind goes first, so those behind this one had nothing.
            passed = inf if latest is None else self.latest(part, reader.origin)
            for track in tracks.values():
                track.empty = now if track.latest < passed else track.empty
        if latest is not None:
            self.furthest = max(self.furthest, latest)
            for own in filter(None, (tracks[None], tracks.get(reader.origin))):
                own.latest, own.heard = max(own.latest, latest), now

    def followed(self, parts: Iterable[tuple[str, bool]], now: float) -> tuple[Mark, float]:
        """The mark of partitions that may have records or have none, and when one will be idle."""
        marks, idle_at, patience = [], inf, self.options.idle
        for part, stocked in parts:
            tracks = list(self.tracks[part].values())
            for track in tracks[1:] or tracks:
                until = track.heard + patience
                idle = until <= now and (not stocked or track.heard < track.empty >= until)
                marks.append((self.behind(track.latest), idle or part in self.unfed))
                idle_at = until if now < until < idle_at else idle_at
        return least([*marks, (self.behind(self.furthest), True)]), idle_at

    def save(self) -> dict[str, dict[str | None, float]]:
        return {
            part: {origin: track.latest for origin, track in tracks.items()}
            for part, tracks in self.tracks.items()
        }

    def restore(self, saved: dict[str, dict[str | None, float]]) -> None:
        for part, origins in saved.items():
            self.remembered |= {origin: t for origin, t in origins.items() if origin is not None}
            self.furthest = max(self.furthest, *origins.values(), -inf)
            if part in self.tracks:
                self.tracks[part][None].latest = origins.get(None, -inf)
        # Until a read has said which files a partition follows, it may have the slowest.
        slowest = min(self.remembered.values(), default=inf)
        for tracks in self.tracks.values():
            tracks[None].latest = min(tracks[None].latest, slowest)

    def _follow(self, part: str, origins: Collection[str], now: float) -> None:
        tracks = self.tracks[part]
        for gone in tracks.keys() - origins - {None}:
            del tracks[gone]
        for origin in origins:
            if origin not in tracks:
                tracks[origin] = Track(now, self.remembered.pop(origin, -inf))
        if not origins:
            self.unfed.add(part)
        else:
            self.unfed.discard(part)

    def _times(self, records: Any) -> Any:
        time = self.options.time
        if hasattr(records, "column_names"):  # an Arrow table
            if callable(time):
                return list(map(time, records.to_pylist()))
            import pyarrow.compute

            return [pyarrow.compute.max(records[time]).as_py()]
        if callable(time):
            return list(map(time, records))
        if (numpy := sys.modules.get("numpy")) and isinstance(records, numpy.ndarray):
            column = records[time] if isinstance(time, str) else records[:, time]
            return column[column == column].max(keepdims=True) if (column == column).any() else []
        by_item = hasattr(records[0], "keys") or not isinstance(time, str)
        return list(map(itemgetter(time) if by_item else attrgetter(time), records))
