"""The grep app on a server's log. Whole commands are timed, and their outputs must be the same."""

import hashlib
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import inputs
from benchmarks.contenders import main, timed
from benchmarks.harness.workload import EXTRA, Contender, Row, Workload

COMMANDS = {
    "Granules": [sys.executable, "-m", "granules_apps", "grep"],
    "GNU grep": ["env", "LC_ALL=C", "grep", "-E"],
    "ripgrep": ["rg", "--no-config"],
}
PATTERNS = {
    "rare literal": ["disk full"],
    "-i literal": ["-i", "timed out"],
    "alternation": ["refused|disk full|Timed"],
    "class first": ["[0-9]{4}ms"],
    "-n, 30% of lines": ["-n", "DEBUG"],
}


def workloads(size):
    def rows(label, blocks, **more):
        path = partial(inputs.log, blocks, size)
        for name, pattern in PATTERNS.items():
            yield Row(f"{name}, {label}", {"pattern": pattern, "path": path}, **more)

    contenders = [Contender(name, __name__, "search", {"tool": name}) for name in COMMANDS]
    both = [*rows("118MB", 6), *rows("1GB", 50, targets={"GNU grep": 2}, group=EXTRA)]
    yield Workload("grep", "The grep command", {}, contenders, rows=both)


def search(tool, pattern, path):
    with tempfile.TemporaryFile() as out:
        command = [*COMMANDS[tool], *pattern, path]
        seconds, _ = timed(subprocess.run, command, stdout=out, check=True)
        out.seek(0)
        return seconds, hashlib.file_digest(out, "sha256").hexdigest()


if __name__ == "__main__":
    main(globals())
