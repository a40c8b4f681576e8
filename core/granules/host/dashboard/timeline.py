"""The recent rounds and supersteps of a watched job, joined from what its nodes have recorded.

A node records up to a number of spans after each sample, and then stops. So slow rounds are shown
without a gap, and fast ones as a short burst, which costs them next to nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from granules.host.jobs.looking import inquire
from granules.host.jobs.run import Run
from granules.wire.protocol import orders
from granules.wire.protocol.tracks import KINDS, Span, Track, step_spans

WINDOW: Final = 20.0  # the most seconds that are shown
MOST_SPANS: Final = 600  # of rounds, shared among the nodes; a gang's supersteps have as many
MOST_NODES: Final = 8
MOST_LANES: Final = 32
FEW: Final = 8  # instances of a stage that get a lane each; more share one for each node
PARTS: Final = 10_000


class Timeline:
    def __init__(self) -> None:
        self._tracks: dict[tuple[int, int | None], Track] = {}  # by node and gang

    def sample(self, run: Run, names: Sequence[str]) -> dict[str, Any] | None:
        with run.cluster.lock:
            plan, ranks, totals = run.plan, sorted(run.working)[:MOST_NODES], dict(run.totals)
            ended = run.finished
        room = MOST_SPANS // max(len(ranks), 1)
        found = [totals[rank]["recorded"] for rank in ranks if rank in totals]
        if not ended:
            busy = [rank for rank in ranks if rank not in totals]
            found += inquire(run.cluster, busy, orders.Record(plan.id, room))[0].values()
        tracks = [Track(*fields) for node in found for fields in node]
        if ended and not tracks:
            tracks = [one for rank in ranks if rank in totals for one in _kept(totals[rank], room)]
        self._tracks = {(one.node, one.gang): self._joined(one, room) for one in tracks}
        sizes = [len(stage.ranks) for stage in plan.stages]
        return _drawn(list(self._tracks.values()), names, sizes)

    def _joined(self, new: Track, room: int) -> Track:
        old = self._tracks.get((new.node, new.gang))
        if old is not None and new.until <= old.until:  # its node has ended, and said so before
            return old
        if old is None or old.cut or new.cut:
            return new
        spans = [*old.spans, *new.spans]
        since = old.since if len(spans) <= room else spans[-room - 1][4]
        return new._replace(since=since, spans=spans[-room:])


def _kept(node: dict[str, Any], room: int) -> Iterator[Track]:
    """Of a job that nobody watched: the end of its trace, and of the supersteps in its stats."""
    epoch = node["epoch"]
    found: dict[int | None, list[Span]] = {
        stage: step_spans(stage, steps[-room // 2 :], epoch) for stage, steps, *_ in node["gangs"]
    }
    found[None] = [
        (stage, index, what if what in KINDS else "round", start + epoch, end + epoch)
        for stage, index, what, start, end in node["spans"][-room:]
    ]
    for gang, spans in found.items():
        if spans:
            since, until = min(span[3] for span in spans), max(span[4] for span in spans)
            yield Track(node["node"][0], gang, since, until, len(spans) >= room, spans, [])


def _drawn(
    tracks: Sequence[Track], names: Sequence[str], sizes: Sequence[int]
) -> dict[str, Any] | None:
    if not tracks:
        return None
    if cut := [track for track in tracks if track.cut]:
        start = min(max(track.since, track.spans[0][3]) for track in cut)
        end = max(track.until for track in cut)
    else:
        start, end = max(track.since for track in tracks), max(track.until for track in tracks)
    start = min(max(start, end - WINDOW), end - 1e-6)

    def part(time: float) -> int:
        return round(min(max((time - start) / (end - start), 0), 1) * PARTS)

    lanes: dict[tuple[int, bool, int], tuple[str, Track, list[Span]]] = {}
    for track in tracks:
        for span in (*track.spans, *track.unfinished):
            stage, index = span[:2]
            if stage >= len(names):  # of the graph before an update
                continue
            if track.gang is not None:
                key, name = (stage, True, track.node), f" steps, node {track.node}"
            elif sizes[stage] <= FEW:
                key, name = (stage, False, index), f"[{index}]"
            else:
                key, name = (stage, False, track.node), f", node {track.node}"
            spans = lanes.setdefault(key, (names[stage] + name, track, []))[2]
            if span[4] >= start and span[3] <= end:
                spans.append(span)
    shown = [lanes[key] for key in sorted(lanes)[:MOST_LANES]]
    if not shown:
        return None
    blocks = {
        (lane, KINDS.index(kind), part(began), part(ended))
        for lane, (_, _, spans) in enumerate(shown)
        for _, _, kind, began, ended in spans
    }
    return {
        "seconds": end - start,
        "parts": PARTS,
        "kinds": KINDS,
        "sampled": bool(cut),
        "lanes": [{"name": n, "start": part(t.since), "end": part(t.until)} for n, t, _ in shown],
        "more_lanes": len(lanes) - len(shown),
        "spans": sorted(blocks)[: 4 * MOST_SPANS],
    }
