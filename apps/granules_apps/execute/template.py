"""A command with `{}` in it. It is split into words once, before any file's name is put in."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence

from granules import GranulesError

SHELLS = {"ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "sh", "tcsh", "zsh"}
_EXAMPLE = """sh -c 'sort "$1" > "$1.out"' sh {}"""
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def parse(command: str | Sequence[str]) -> list[str]:
    """The words of a command that can be run safely. Without a `{}`, one is added."""
    if isinstance(command, str):
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise GranulesError(f"the command cannot be split: {str(error).lower()}") from None
        if found := re.search(r"[|&;<>`$]|(?<!\S)~(?=/)", _QUOTED.sub("_", command)):
            raise GranulesError(
                f"the command has {found[0]}, but no shell reads it: quote it, or write {_EXAMPLE}"
            )
    else:
        words = [os.fspath(word) for word in command]
    if not words:
        raise GranulesError("the command is empty")
    if "{}" not in words[0] and shutil.which(words[0]) is None:
        if re.match(r"\w+=", words[0]):
            raise GranulesError(f"no shell reads the command: write env before {words[0]}")
        cause = "is not executable" if os.path.exists(words[0]) and "/" in words[0] else None
        raise GranulesError(f"{words[0]}: {cause or 'no such program'}")
    if not any("{}" in word for word in words):
        words.append("{}")
    for at, word in enumerate(words):
        if os.path.basename(word) in SHELLS and "{}" in _script(words[at + 1 :]):
            raise GranulesError(
                f"{word} would read a file's name as code: pass it after the script, "
                f"as in {_EXAMPLE}"
            )
    return words


def fill(words: Sequence[str], file: str) -> list[str]:
    """The arguments for one file, whose name is taken neither as an option nor from `PATH`."""
    if file.startswith(("-", "+", "@")) or (words[0] == "{}" and "/" not in file):
        file = f"./{file}"
    return [word.replace("{}", file) for word in words]


def _script(arguments: Sequence[str]) -> str:
    """What a shell with these arguments is given to run with -c."""
    given, rest = False, iter(arguments)
    for word in rest:
        if not word.startswith(("-", "+")):
            return word if given else ""
        given = given or bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", word))
        if re.fullmatch(r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file", word):
            next(rest, None)
    return ""
