"""`granules grep`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

import click

from granules import GranulesError
from granules_apps.commands.options import Start, runtime_options
from granules_apps.commands.terminal import note, printable, progress, write_through

if TYPE_CHECKING:
    from granules_apps.grep.search import Found


class Trouble(click.ClickException):
    exit_code = 2  # as 1 means that nothing matched


@click.command("grep")
@click.argument("pattern")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("-c", "--count", is_flag=True, help="Print how many lines of each file match.")
@click.option("-i", "--ignore-case", is_flag=True, help="Take upper and lower case as equal.")
@click.option("-n", "--line-number", is_flag=True, help="Print each line's number.")
@click.option(
    "--backtrack",
    is_flag=True,
    help="Allow back-references and look-around, with which a search may never end.",
)
@runtime_options
def command(
    pattern: str,
    paths: tuple[str, ...],
    count: bool,
    ignore_case: bool,
    line_number: bool,
    backtrack: bool,
    start: Start,
) -> None:
    """Print the lines that match a regular expression, in file order.

    The exit status is 0 if a line matched, 1 if none did, and 2 after an error.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's would spin on the searching cores
    first = os.path.expanduser(paths[0])
    named = len(paths) > 1 or os.path.isdir(first)
    named = named or (first != "-" and not os.path.exists(first))  # a glob
    try:
        from granules_apps.grep import scan
        from granules_apps.grep.pattern import Pattern
        from granules_apps.grep.search import Search

        search = Search(Pattern(pattern, ignore_case, backtrack), not count, line_number)
        pieces = scan(search, paths, start, nodes=start.asked, output=os.fstat(sys.stdout.fileno()))
        with progress("Searching", "matches") as show, closing(pieces):
            status = _print(pieces, named, count, line_number, show)
    except BrokenPipeError:
        raise
    except (GranulesError, OSError, MemoryError) as error:
        raise Trouble(printable(str(error) or type(error).__name__)) from error
    sys.exit(status)


def _print(
    pieces: Iterable[Found],
    named: bool,
    count: bool,
    numbered: bool,
    show: Callable[[int], None] | None,
) -> int:
    """Returns the exit status."""
    total, failed = 0, False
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
            _write(os.fsencode(f"{prefix}{matches}\n") if found.last else b"")
        elif binary and found.matches:
            note(f"{found.path}: binary file matches")
            quiet = True
        elif found.matches:
            _write(_labelled(found, os.fsencode(prefix), numbered))
        total += found.matches
        if show:
            show(total)
        if found.last:
            matches, binary, quiet = 0, False, False
    return 2 if failed else 0 if total else 1


def _labelled(found: Found, prefix: bytes, numbered: bool) -> bytes:
    """The lines, each after the prefix and its number. They are not taken apart for that."""
    text = found.text
    if numbered:
        text, prefix = text.replace(b"%", b"%%"), prefix.replace(b"%", b"%%") + b"%d:"
    if prefix:
        text = prefix + text.replace(b"\n", b"\n" + prefix, found.matches - 1)
    return text % tuple(found.numbers) if numbered else text


def _write(text: bytes) -> None:
    if text and sys.stdout.isatty():
        lines = text.decode(errors="surrogateescape").split("\n")
        lines = ["\t".join(map(printable, line.removesuffix("\r").split("\t"))) for line in lines]
        text = "\n".join(lines).encode(errors="surrogateescape")
    write_through(sys.stdout, text)
