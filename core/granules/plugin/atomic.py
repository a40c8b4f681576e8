"""Output files that appear whole or not at all."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from granules.model.errors import GranulesError
from granules.plugin import system


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A file that takes the place of `path` if the block succeeds. `"-"` is standard output."""
    if path in ("-", "/dev/stdout"):
        yield sys.stdout
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".granules-{os.urandom(6).hex()}")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe is written, not replaced
            with open(path, "w", encoding="utf-8", newline="\n") as file:
                yield file
            return
        with open(temporary, "x", encoding="utf-8", newline="\n") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        system.replace(temporary, target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise GranulesError(f"{path}: cannot be written: {error.strerror}") from error
    finally:
        with suppress(OSError):
            os.unlink(temporary)
