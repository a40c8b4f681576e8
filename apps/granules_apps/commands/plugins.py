"""`granules plugins`."""

import logging

import click

from granules import GranulesError
from granules.plugin import Plugins
from granules_apps.commands.terminal import output, printable


@click.command("plugins")
def command() -> None:
    """List the installed transports, datasets, launchers and brokers, and any broken plugin."""
    logging.getLogger("granules").setLevel(logging.ERROR)  # the list says what its warnings would
    plugins = Plugins()
    rows, faults = [], []
    for what in "transport", "dataset", "launcher", "broker":
        for name, (plugin, _) in plugins.table(what).items():
            rows.append((what, name, plugin))
            try:
                plugins.load(what, name)
            except GranulesError as error:
                faults.append(f"broken: {plugin}: {error}")
    rows += [("observer", type(one).__name__, type(one).__module__) for one in plugins.observers()]
    faults += [f"broken: {plugin}: {why}" for plugin, why in plugins.broken.items()]
    width = max(len(name) for _, name, _ in rows)
    lines = [f"{what:<9}  {name:<{width}}  {plugin}" for what, name, plugin in sorted(rows)]
    output(map(printable, lines + faults))
