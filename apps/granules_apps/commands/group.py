"""The list of subcommands, and how each of them ends."""

import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Final

import click

from granules import DatasetError, GranulesError, TaskError, __version__
from granules_apps.commands.terminal import printable

COMMANDS = (
    "calibrate",
    "checkpoint",
    "exec",
    "graph",
    "grep",
    "kmeans",
    "matmul",
    "mpi",
    "node",
    "plugins",
    "run",
    "secret",
    "status",
    "wordcount",
)
"""Each is a module of this package, with a click command named `command`."""


class Commands(click.Group):
    """Imports only the subcommand that runs, and turns its failure into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"{__package__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1
            ctx.exit(130)
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            _discard_output()
            ctx.exit(0)
        except (GranulesError, OSError, MemoryError) as error:
            _discard_output()
            command = self.get_command(ctx, ctx.invoked_subcommand or "")
            options = [str(option.name) for option in command.params] if command else []
            raise click.ClickException(_one_line(error, options)) from error


def _discard_output() -> None:
    """Keeps the interpreter's last flush from failing as a write has."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _one_line(error: BaseException, options: list[str]) -> str:
    """The error's text. Advice on how to read a file names flags, in place of keywords."""
    if isinstance(error, TaskError) and isinstance(error.__cause__, DatasetError):
        error = error.__cause__

    def as_flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        flag = name.replace("_", "-")
        plain = {"True": f"--{flag}", "False": f"--no-{flag}", "": f"--{flag}"}
        return plain.get(value, f"--{flag} {value}") if name in options else found[0]

    cause, mark, advice = (str(error) or type(error).__name__).rpartition("; ")
    if mark and isinstance(error, DatasetError):
        advice = re.sub(r"(?<= )(\w+)=('[^']+'|\w*)", as_flag, advice)
    return printable(cause + mark + advice)


BUILD: Final = "compiled" if find_spec("granules.engine__mypyc") else "plain Python"


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message=f"%(prog)s, version %(version)s ({BUILD})")
def granules() -> None:
    """Parallel programs that run on all your cores."""
