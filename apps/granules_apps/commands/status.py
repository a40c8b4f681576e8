"""`granules status`."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

import click

from granules_apps.commands.terminal import output, printable

MOST_JOBS = 5  # that are shown in full
PATIENCE = 15.0
SECOND_LOOK = 1.2  # seconds


@click.command("status")
@click.argument("address")
@click.option("--job", metavar="ID", help="Show this job in full.  [default: the running ones]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(address: str, job: str | None, as_json: bool) -> None:
    """Print what the dashboard at ADDRESS shows.

    ADDRESS comes from --dashboard or rt.dashboard(), and includes the token.
    """
    try:
        status = _status(address, job)
        lines = [json.dumps(status)] if as_json else list(_lines(status))
    except (ValueError, LookupError, TypeError, HTTPException):
        raise click.ClickException("what answers at that address is no dashboard") from None
    output(map(printable, lines))


def _status(address: str, job: str | None) -> dict[str, Any]:
    status = _fetch(address, job or "")
    if any(node["cpu"] is None for node in status["nodes"]):  # its use takes two samples
        time.sleep(SECOND_LOOK)
        _fetch(address, job or "")
        time.sleep(SECOND_LOOK / 4)
        status = _fetch(address, job or "")
    first = status.pop("job")
    if job and (not first or first["id"] != job):
        raise click.ClickException(printable(f"the runtime remembers no job {job}"))
    running = [one["id"] for one in status["jobs"] if one["state"] == "running" and not job]
    others = [_fetch(address, id)["job"] for id in running[:MOST_JOBS] if id != first["id"]]
    return status | {"details": [one for one in (first, *others) if one]}


def _fetch(address: str, job: str) -> dict[str, Any]:
    """It follows no redirect and uses no proxy, so that the token goes nowhere else."""
    try:
        url = urlsplit(address if "//" in address else f"http://{address}")
        kind = {"http": HTTPConnection, "https": HTTPSConnection}[url.scheme]
        if not url.hostname:
            raise ValueError(address)
        connection = kind(url.netloc, timeout=PATIENCE)
    except (ValueError, KeyError, HTTPException):
        raise click.UsageError("ADDRESS looks like http://127.0.0.1:PORT/TOKEN/") from None
    path = f"{quote(url.path.rstrip('/'), '/%')}/status.json?fresh=1&job={quote(job)}"
    try:
        with closing(connection):
            connection.request("GET", path, headers={"Granules-Token": quote(url.fragment)})
            answer = connection.getresponse()
            body = answer.read()
    except OSError as error:
        why = f"nothing answers at {url.netloc} ({error.strerror or error})"
        raise click.ClickException(printable(f"the runtime is gone: {why}")) from None
    if answer.status == 403:
        raise click.ClickException("the token or the host name was refused: give the whole address")
    if answer.status == 503:
        raise click.ClickException("the runtime is gone: it has closed")
    return dict(json.loads(body))


def _lines(status: dict[str, Any]) -> Iterator[str]:
    nodes = [
        [n["node"], n["machine"], n["pid"], _cpu(n), f"{n['memory'] / 1e6:,.0f} MB"]
        for n in status["nodes"]
    ]
    yield from _table(["node", "machine", "pid", "cpu", "memory"], nodes, 2)
    jobs = [[j["id"], j["name"], j["state"], f"{j['elapsed']:,.1f} s"] for j in status["jobs"]]
    yield ""
    yield from _table(["job", "stages", "state", "time"], jobs, 3) if jobs else ["No job yet."]
    if status["more_jobs"]:
        yield f"{status['more_jobs']:,} more are running."
    for job in status["details"]:
        yield from ("", f"Job {job['id']}: {job['state']}")
        yield from (f"{key}: {value}" for key, value in job["metadata"])
        yield from _job(job) if "stages" in job else ["Its nodes have not answered yet."]


def _cpu(node: dict[str, Any]) -> str:
    return "lost" if node["lost"] else "-" if node["cpu"] is None else f"{node['cpu']:.0%}"


def _job(job: dict[str, Any]) -> Iterator[str]:
    yield from (job["explanation"], "")
    stages = [
        [
            s["name"] + " (bottleneck)" * s["bottleneck"],
            *(f"{s[key]:,.0f}" for key in ("instances", "rounds", "rate", "failures")),
            f"{s['working']:.0%}",
            f"{s['supersteps']:,}" if s["gang"] else "-",
        ]
        for s in job["stages"]
    ]
    head = ["stage", "instances", "rounds", "rounds/s", "failures", "busy", "supersteps"]
    yield from _table(head, stages, 1)
    edges = [
        [
            " -> ".join(job["stages"][e[end]]["name"] for end in ("source", "target"))
            + " (bottleneck)" * e["bottleneck"],
            *(f"{e[key]:,.0f}" for key in ("sent", "rate", "backlog")),
        ]
        for e in job["edges"]
    ]
    if edges:
        yield from ("", *_table(["edge", "sent", "messages/s", "backlog"], edges, 1))
    if job["more_stages"] or job["more_edges"]:
        yield f"Not shown: {job['more_stages']:,} stages and {job['more_edges']:,} edges."
    if saved := job["checkpoints"]:
        age = saved["count"] and saved["age"]
        yield ""
        yield f"Checkpoints: {saved['count']:,}" + (f", the last {age:,.1f} s ago" if age else "")
    for error in job["errors"]:
        yield from ("", f"Error: {error['title']}")
        yield from (f"  {line}" for line in error["text"].rstrip("\n").split("\n") if line)
    for stack in job["stacks"]:
        first, *rest = stack["text"].split("\n")
        yield from ("", first, *(f"  {line}" for line in rest))
        if stack["others"]:
            yield f"  and {stack['others']:,} more at this line"


def _table(head: list[str], rows: list[list[Any]], words: int) -> Iterator[str]:
    """The first `words` columns hold text, and the others numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            cell.ljust(widths[n]) if n < words else cell.rjust(widths[n])
            for n, cell in enumerate(row)
        )
