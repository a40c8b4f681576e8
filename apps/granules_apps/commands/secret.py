"""`granules secret`."""

import os
import secrets

import click


@click.command("secret")
@click.option(
    "-o", "--output", metavar="FILE", help="Write it to a new file that only you can read."
)
def command(output: str | None) -> None:
    """Make a secret for hosts and nodes to share. Whoever has it can run code on the nodes."""
    secret = secrets.token_urlsafe(32)
    if output is None:
        click.echo(secret)
        return
    with open(output, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        print(secret, file=file)
