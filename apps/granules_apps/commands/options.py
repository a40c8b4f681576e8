"""The options that subcommands share."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

import granules
from granules_apps.commands.terminal import note, printable

if TYPE_CHECKING:
    from granules import Runtime


PACKED_RATIO = 10  # how many times its own size a compressed file is taken to hold


class Start:
    """Starts the `Runtime` of a command.

    `asked` says that the user's options call for nodes: they name a deployment or a checkpoint,
    or ask to see what the nodes do. `port` is that of the dashboard, if one is wanted.
    """

    def __init__(
        self, config: str | None, asked: bool, port: int | None = None, **options: Any
    ) -> None:
        self.config, self.asked, self.port = config, asked, port
        self.options = {name: value for name, value in options.items() if value is not None}

    def __call__(self, small: bool = False) -> Runtime:
        """`small` work is done before nodes would be up, so it runs on threads of this process."""
        runtime = self._runtime(small)
        if self.port is not None:
            try:
                note(f"dashboard: {runtime.dashboard(self.port)}")
            except BaseException:
                runtime.close()
                raise
        return runtime

    def _runtime(self, small: bool) -> Runtime:
        try:
            if self.config is not None:
                return granules.Runtime.from_config(self.config, **self.options)
            if small and not self.asked:
                return granules.Runtime(nodes=1, transport="inproc")
            return granules.Runtime(**self.options)
        except ValueError as error:
            raise click.UsageError(str(error)) from error


def smaller_than(limit: int, paths: Iterable[str]) -> bool:
    """Whether files, folders and globs hold fewer than `limit` bytes. A pipe never does."""
    return sum(map(_size, paths)) < limit


def _size(path: str) -> float:
    from granules_plugins.datasets.packing import unpacked_name
    from granules_plugins.datasets.paths import Paths

    try:
        files = Paths("input", [path]).files()
    except granules.DatasetError:  # a pipe, or a fault that the command finds again and reports
        return math.inf if os.path.exists(os.path.expanduser(path)) else 0
    return sum(
        file.size * (1 if unpacked_name(file.path) == file.path else PACKED_RATIO) for file in files
    )


def runtime_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of a deployment. The command gets `start`: a `Start`."""

    @click.option(
        "--nodes",
        callback=_count_or_addresses,
        metavar="N|HOST:PORT,...",
        help="How many nodes to start, or where `granules node` runs, with the secret in "
        "GRANULES_SECRET.  [default: one for each usable core]",
    )
    @click.option(
        "--transport", metavar="NAME", help="shm, inproc, tcp or a plugin's name.  [default: shm]"
    )
    @click.option("--config", metavar="FILE", help="A TOML file of runtime options and datasets.")
    @click.option("--watch", is_flag=True, help="Show live stats, and then name the bottleneck.")
    @click.option("--trace", metavar="FILE", help="Write a timeline that opens in Perfetto.")
    @click.option("--dashboard", is_flag=True, help="Serve a live page, and print its address.")
    @click.option(
        "--dashboard-port",
        type=click.IntRange(0, 65535),
        metavar="N",
        help="As --dashboard, on this port.",
    )
    @functools.wraps(command)
    def with_runtime(
        nodes: int | list[str] | None,
        transport: str | None,
        config: str | None,
        watch: bool,
        trace: str | None,
        dashboard: bool,
        dashboard_port: int | None,
        **arguments: Any,
    ) -> None:
        port = (dashboard_port or 0) if dashboard else dashboard_port
        wishes = nodes, transport, config, trace, port, arguments.get("checkpoint")
        asked = watch or any(wish is not None for wish in wishes)
        start = functools.partial(Start, config, asked, port, nodes=nodes, transport=transport)
        if not watch and trace is None:
            command(start=start(), **arguments)
            return

        from granules_apps.commands.diagnostics import diagnostics

        with diagnostics(watch, trace) as plugin:
            command(start=start(plugins=[plugin]), **arguments)

    return with_runtime


def checkpoint_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --checkpoint. The command gets `checkpoint`: a `Checkpoint`, or None."""

    @click.option(
        "--checkpoint",
        metavar="DIR",
        help="Save progress here, survive a lost node, and resume when run again.",
    )
    @click.option(
        "--checkpoint-every",
        type=click.FloatRange(min=0),
        default=10,
        show_default=True,
        metavar="S",
        help="Seconds between checkpoints.",
    )
    @functools.wraps(command)
    def with_checkpoint(checkpoint: str | None, checkpoint_every: float, **arguments: Any) -> None:
        if checkpoint == "" or not math.isfinite(checkpoint_every):
            raise click.UsageError("--checkpoint takes a folder, and --checkpoint-every seconds")
        saving = None if checkpoint is None else granules.Checkpoint(checkpoint, checkpoint_every)
        try:
            command(checkpoint=saving, **arguments)
        except granules.CheckpointError as error:
            if not error.other_graph:
                raise
            raise click.ClickException(  # an app's stages mean nothing to its user
                f"{printable(str(checkpoint))} holds a checkpoint of a run with other files, "
                "options or cores: repeat that command, or give --checkpoint another folder"
            ) from error

    return with_checkpoint


def _count_or_addresses(ctx: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or text.strip().lstrip("+-").isdecimal():
        return text and click.IntRange(min=1).convert(int(text), option, ctx)
    addresses = [address.strip() for address in text.split(",")]
    if not all(":" in address for address in addresses):
        raise click.BadParameter(f"{text!r} is neither a number nor a list of HOST:PORT")
    return addresses


def _text_encoding(ctx: click.Context, option: click.Parameter, name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise click.BadParameter(f"{name!r} is no text encoding: try cp1252 or utf-16") from None
    return name


encoding_option = click.option(
    "--encoding",
    default="utf-8",
    show_default=True,
    metavar="NAME",
    callback=_text_encoding,
    help="The encoding of text files.",
)
