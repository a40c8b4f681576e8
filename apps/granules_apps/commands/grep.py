"""`granules grep`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

import click

from granules import GranulesError
from granules_apps.commands.options import runtime_options
from granules_apps.commands.terminal import note, printable, progress, write_through
from granules_apps.grep import Found, compile_pattern, scan

if TYPE_CHECKING:
    from granules import Runtime


class Trouble(click.ClickException):
    exit_code = 2  # as 1 means that nothing matched


@click.command("grep")
@click.argument("pattern")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("-c", "--count", is_flag=True, help="Print how many lines of each file match.")
@click.option("-i", "--ignore-case", is_flag=True, help="Take upper and lower case as equal.")
@click.option("-n", "--line-number", is_flag=True, help="Print each line's number.")
@runtime_options
def command(
    pattern: str,
    paths: tuple[str, ...],
    count: bool,
    ignore_case: bool,
    line_number: bool,
    start: Callable[[], Runtime],
) -> None:
    """Print the lines that match a regular expression, in file order.

    The exit status is 0 if a line matched, 1 if none did, and 2 after an error.
    """
    named = len(paths) > 1 or os.path.isdir(paths[0])
    named = named or (paths[0] != "-" and not os.path.exists(paths[0]))  # a glob
    try:
        regex = compile_pattern(pattern, ignore_case)
        output = os.fstat(sys.stdout.fileno())
        with start() as runtime, progress("Searching", "lines") as show:
            pieces = scan(regex, paths, runtime, count_only=count, output=output, progress=show)
            with closing(pieces):
                status = _print(pieces, named, count, line_number)
    except BrokenPipeError:
        raise
    except (GranulesError, OSError, MemoryError) as error:
        raise Trouble(printable(str(error) or type(error).__name__)) from error
    sys.exit(status)


def _print(pieces: Iterable[Found], named: bool, count: bool, numbered: bool) -> int:
    """Returns the exit status."""
    matched = failed = False
    matches, binary, quiet = 0, False, False  # of the file in hand
    for found in pieces:
        prefix = f"{found.path}:" if named else ""
        matches += found.matches
        binary |= found.binary
        if quiet:
            pass
        elif found.error:
            note(f"{found.path}: {found.error}")
            failed = quiet = True
        elif count:
            _write([f"{prefix}{matches}"] if found.last else [])
        elif binary and found.matches:
            note(f"{found.path}: binary file matches")
            quiet = True
        elif numbered:
            pairs = zip(found.numbers, found.lines, strict=True)
            _write([f"{prefix}{number}:{line}" for number, line in pairs])
        else:
            _write([prefix + line for line in found.lines])
        matched |= found.matches > 0
        if found.last:
            matches, binary, quiet = 0, False, False
    return 2 if failed else 0 if matched else 1


def _write(lines: list[str]) -> None:
    if lines and sys.stdout.isatty():
        lines = ["\t".join(map(printable, line.removesuffix("\r").split("\t"))) for line in lines]
    write_through(sys.stdout, "\n".join([*lines, ""]).encode(errors="surrogateescape"))
