"""Results go to standard output. Notes and progress go to standard error."""

import io
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from granules.plugin import system

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

DELAY = 0.3  # seconds before progress shows, so that a quick command never imports rich

watched = threading.Event()
"""Set under --watch, whose view takes the place of the line of progress."""


def printable(text: str) -> str:
    """`text`, with the characters that would steer a terminal spelled as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def output(lines: Iterable[str]) -> None:
    """Prints a result."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", write_through=False)
    with _piped():
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()


def write_through(stream: TextIO, data: bytes) -> None:
    """Passes on bytes as they are. On a terminal they take the place of the line of progress."""
    if not data:
        return
    if stream.isatty() and sys.stderr.isatty():
        data = b"\r\x1b[K" + data.removesuffix(b"\n") + b"\n"
    with _piped():
        stream.buffer.write(data)
        stream.buffer.flush()


@contextmanager
def _piped() -> Iterator[None]:
    """Makes a reader's early leave the same error on every system."""
    try:
        yield
    except OSError as error:
        if system.is_broken_pipe(error):
            raise BrokenPipeError(*error.args) from None
        raise


def note(text: str) -> None:
    """Tells the user something that is no part of the result."""
    print(printable(text), file=sys.stderr)


@contextmanager
def progress(title: str, unit: str) -> Iterator[Callable[[int], None] | None]:
    """Shows a line of progress, and gives a function that sets its count. Off a terminal, None."""
    if watched.is_set() or not sys.stderr.isatty():
        yield None
        return

    counts: deque[int] = deque(maxlen=1)
    done = threading.Event()
    showing = threading.Thread(target=_show, args=(title, unit, counts, done), daemon=True)
    showing.start()
    try:
        yield counts.append
    finally:
        done.set()
        showing.join()


def _show(title: str, unit: str, counts: deque[int], done: threading.Event) -> None:
    if done.wait(DELAY):
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        line = display.add_task(title, total=None)
        ended = False
        while not ended:
            ended = done.wait(0.1)
            if counts:
                display.update(line, description=f"{title}: {counts[0]:,} {unit}")
