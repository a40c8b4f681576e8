"""A job's stats as tables, for a terminal or a notebook."""

import html
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from typing import Any, Final, NamedTuple

from granules.model.stats import JobRecord, StageStats

MOST_INSTANCES: Final = 8  # of a stage, with a row each
MOST_ROWS: Final = 60
LONGEST_NAME: Final = 40
NOTHING: Final = "-"
TIMES: Final = ("queued", "cpu", "busy", "held", "synced", "setup", "teardown", "total")


class Table(NamedTuple):
    """The first `words` columns hold text, and the others numbers."""

    head: list[str]
    rows: list[list[str]]
    words: int = 1

    def __str__(self) -> str:
        import rich.console  # here, as it would slow every start by 30 ms
        import rich.table

        table = rich.table.Table(*self.head, box=None, pad_edge=False)
        for column in table.columns[self.words :]:
            column.justify = "right"
        for row in self.rows:
            table.add_row(*row)
        plain: dict[str, Any] = dict.fromkeys(
            ("markup", "emoji", "force_terminal", "force_jupyter"), False
        )
        rich.console.Console(file=(text := StringIO()), width=1000, **plain).print(table)
        return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def duration(seconds: float) -> str:
    for unit, scale in ("ns", 1e9), ("us", 1e6), ("ms", 1e3), ("s", 1):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}" if seconds >= 1e-9 else "0 s"
    return f"{seconds:,.0f} s"


def amount(size: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def as_text(stats: JobRecord) -> str:
    return "\n\n".join([_title(stats), *map(str, _tables(stats))])


def as_html(stats: JobRecord, footer: str) -> str:
    def line(tag: str, row: list[str], words: int) -> str:
        cells = (
            f'<{tag} style="text-align:{"left" if at < words else "right"};white-space:pre">'
            f"{html.escape(cell)}</{tag}>"
            for at, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    parts = [f"<p><b>{html.escape(_title(stats))}</b></p>"]
    for head, rows, words in _tables(stats):
        body = "".join(line("td", row, words) for row in rows)
        parts.append(f"<table><thead>{line('th', head, words)}</thead>{body}</table>")
    parts.append(f"<p>{html.escape(footer)}</p>")
    # These classes keep a notebook from reading a name's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _title(stats: JobRecord) -> str:
    state = "running for" if stats.state == "running" else f"{stats.state} after"
    return f"job {stats.id}: {state} {duration(stats.elapsed)}"


def _tables(stats: JobRecord) -> Iterator[Table]:
    """Those that have rows, without the columns that have nothing to say."""
    for head, rows, words in _everything(stats):
        kept = [at for at in range(len(head)) if any(row[at] != NOTHING for row in rows)]
        shown = [[row[at] for at in kept] for row in rows[:MOST_ROWS]]
        if len(rows) > MOST_ROWS:
            shown.append([f"and {len(rows) - MOST_ROWS:,} more", *[""] * (len(kept) - 1)])
        if rows:
            yield Table([head[at] for at in kept], shown, words)


def _everything(stats: JobRecord) -> Iterator[Table]:
    stages = [(_name(name), stage) for name, stage in stats.stages.items()]
    each = len(stages) * MOST_INSTANCES <= 2 * MOST_ROWS
    rows = [row for name, stage in stages for row in _stage(name, stage, each)]
    yield Table(["stage", "state", "node", "rounds", "failures", *TIMES], rows, 2)
    rows = []
    for e in stats.edges:
        counts = map(_count, (e.received, e.backlog, e.dropped, e.duplicates))
        rows.append([_name(e.name), f"{e.sent:,}", _size(e.bytes), *counts, _time(e.full)])
    head = ["edge", "sent", "bytes", "received", "backlog", "dropped", "duplicates", "full"]
    yield Table(head, rows)
    rows = [
        [name, _count(s.reports), _size(s.report_bytes), _count(s.published), _size(size)]
        for name, s in stages
        if (size := s.published_bytes) or s.reports
    ]
    yield Table(["output of", "reports", "bytes", "published", "bytes"], rows)
    rows = []
    for name, stage in stages:
        for key, d in stage.datasets.items():
            share = NOTHING if d.share is None else f"{int(d.share * 100)}%"
            rest = _count(d.skipped), _size(d.bytes), _count(d.backlog)
            rows.append([f"{name}.{_name(key)}", f"{d.records:,}", share, *rest])
    yield Table(["dataset", "records", "read", "skipped", "bytes", "backlog"], rows)
    rows = [
        [name, f"{g.count:,}", _time(g.w), _time(g.mean_w), _size(g.h), _time(g.wait)]
        for name, stage in stages
        if (g := stage.gang)
    ]
    yield Table(["gang", "supersteps", "w", "mean w", "h", "wait"], rows)
    rows = [
        [str(n.node), _name(n.machine), str(n.pid), _time(n.cpu), _time(n.crowded), _size(n.memory)]
        for n in stats.nodes
    ]
    yield Table(["node", "machine", "pid", "cpu", "crowded", "memory"], rows, 2)


def _stage(name: str, stage: StageStats, each: bool) -> Iterator[list[str]]:
    """The stage's sums, and then its instances: of many, the three busiest and the least busy."""
    instances = stage.instances
    states = Counter(instance.state for instance in instances)
    state = ", ".join(f"{n:,} {s}" if len(states) > 1 else s for s, n in states.most_common(2))
    if len(instances) == 1 and not instances[0].index:
        yield _row(name, state, str(instances[0].node), stage)
        return
    yield _row(f"{name} x{len(instances):,}" if instances else name, state or "lost", "", stage)
    if not each:
        return
    if len(instances) <= MOST_INSTANCES:
        notes = [(instance, "") for instance in instances]
    else:
        ranked = sorted(instances, key=lambda instance: -instance.work)
        notes = [*((instance, " busiest") for instance in ranked[:3]), (ranked[-1], " least busy")]
    for instance, note in notes:
        yield _row(f"  [{instance.index}]{note}", instance.state, str(instance.node), instance)


def _row(name: str, state: str, node: str, numbers: Any) -> list[str]:
    times = [_time(getattr(numbers, field)) for field in TIMES]
    return [name, state, node, f"{numbers.rounds:,}", _count(numbers.failures), *times]


def _name(name: str) -> str:
    """Characters that would steer a terminal are spelled as escapes."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
    half = LONGEST_NAME // 2 - 1
    return text if len(text) <= LONGEST_NAME else f"{text[:half]}..{text[-half:]}"


def _time(seconds: float) -> str:
    return duration(seconds) if seconds >= 50e-6 else NOTHING


def _size(size: int) -> str:
    return amount(size) if size else NOTHING


def _count(count: int) -> str:
    return f"{count:,}" if count else NOTHING
