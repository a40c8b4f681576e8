"""`granules calibrate`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from granules_apps.commands.options import runtime_options
from granules_apps.commands.terminal import output, progress

if TYPE_CHECKING:
    from granules import Runtime


@click.command("calibrate")
@click.option("--json", "as_json", is_flag=True, help="Print it for Calibration.from_json.")
@click.option(
    "--passes",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    metavar="N",
    help="How often each experiment runs. It keeps its least time.",
)
@runtime_options
def command(as_json: bool, passes: int, start: Callable[[], Runtime]) -> None:
    """Measure the BSP parameters of a deployment.

    For each level and number of parties p: the computing rate r, the cost g of sending, and the
    cost l of a barrier. Run it while the machines are quiet.
    """
    with start() as runtime, progress("Calibrating", ""):
        found = runtime.calibrate(passes)
    output([found.to_json() if as_json else str(found)])
