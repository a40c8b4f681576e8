"""`granules matmul`."""

from __future__ import annotations

from time import perf_counter

import click

from granules_apps.commands.options import Start, runtime_options
from granules_apps.commands.terminal import note, output, progress


@click.command("matmul")
@click.argument("a")
@click.argument("b")
@click.option("-o", "--output", "out", metavar="C.npy", help="Where the product goes.")
@click.option(
    "--mode",
    type=click.Choice(["bsp", "stream"]),
    default="bsp",
    show_default=True,
    help="A gang, or maps that wake as rows and columns arrive.",
)
@click.option(
    "--maps",
    type=click.IntRange(1, 16_000),
    metavar="N",
    help="The most maps in stream mode.  [default: one for each tile of 512 x 512]",
)
@click.option(
    "--predict", "forecast", is_flag=True, help="First predict the time. Without -o, only that."
)
@runtime_options
def command(
    a: str,
    b: str,
    out: str | None,
    mode: str,
    maps: int | None,
    forecast: bool,
    start: Start,
) -> None:
    """Multiply the matrices in the .npy files A and B."""
    if out is None and not forecast:
        raise click.UsageError("give -o C.npy, or --predict to only predict the time")
    if maps is not None and mode != "stream":
        raise click.UsageError("--maps goes with --mode stream")
    from granules_apps.matmul import gains_from_nodes, matmul, predict  # numpy is slow to import

    with start(not (forecast or gains_from_nodes(a, b, mode))) as runtime:
        cold = 0.0
        if forecast:
            with progress("Calibrating", ""):
                predicted = predict(a, b, runtime, to_file=True, mode=mode, maps=maps)
            cold = sum(predicted.startup_parts[part] for part in ("launching", "connecting"))
            # The product may be on its way to standard output.
            tell = (lambda line: output([line])) if out != "/dev/stdout" else note
            tell(f"predicted {predicted}")
        if out is not None:
            began = perf_counter()
            with progress("Multiplying", "%") as show:
                matmul(a, b, runtime, out=out, mode=mode, maps=maps, progress=show)
            if forecast:
                tell(f"measured {cold + perf_counter() - began:.3g} s")
