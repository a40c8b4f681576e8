"""`granules node`."""

import logging
import os
import signal
from pathlib import Path

import click

from granules_transports.standalone.server import Server


@click.command("node")
@click.option(
    "--listen",
    default="127.0.0.1:7400",
    show_default=True,
    metavar="HOST:PORT",
    help="Where hosts and other nodes reach it. 0.0.0.0 is every interface, and port 0 any port.",
)
@click.option(
    "--secret-file",
    type=click.Path(path_type=Path),
    help="A file from `granules secret`.  [default: GRANULES_SECRET, or GRANULES_SECRET_FILE]",
)
@click.option(
    "--nodes",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Processes for each host.  [default: one for each usable core]",
)
def command(listen: str, secret_file: Path | None, nodes: int | None) -> None:
    """Serve this machine's cores to hosts that have the secret, until SIGTERM or Ctrl-C."""
    server = Server(listen, secret_file, nodes)
    for name in "GRANULES_SECRET", "GRANULES_SECRET_FILE":  # tasks have no need of it
        os.environ.pop(name, None)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: server.stop())
    noun = "node" if server.nodes == 1 else "nodes"
    click.echo(f"ready on {server.address}, with {server.nodes} {noun} for each host")
    server.serve()
