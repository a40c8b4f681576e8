"""`granules checkpoint`."""

import json
from datetime import datetime

import attrs
import click

from granules import describe_checkpoint
from granules_apps.commands.terminal import output, printable


@click.group("checkpoint")
def command() -> None:
    """Look into a job's checkpoint folder."""


@command.command()
@click.argument("folder", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with sizes in bytes.")
def show(folder: str, as_json: bool) -> None:
    """List the checkpoints, stages and datasets in DIR.

    It only reads, so a job may be using DIR. It runs none of the job's code, and prints none of its
    values.
    """
    summary = describe_checkpoint(folder)
    if as_json:
        output([json.dumps(attrs.asdict(summary), default=datetime.isoformat)])
    else:
        output(map(printable, str(summary).split("\n")))
