"""`granules mpi`."""

import atexit
import os
import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import click

from granules_transports.mpi.launcher import begin, finish


@click.command("mpi", context_settings={"allow_interspersed_args": False})
@click.option("-m", "as_module", is_flag=True, help="SCRIPT names a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(as_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run a script on rank 0 of an MPI job, with the other ranks as its nodes.

    \b
    mpiexec -n 5 granules mpi script.py
    """
    begin()
    atexit.register(finish)  # before the script's own, and so after its runtimes have closed
    sys.argv[:] = [script, *arguments]
    sys.path[: 0 if sys.flags.safe_path else 1] = [
        os.getcwd() if as_module else str(Path(script).resolve().parent)
    ]
    if as_module and not find_spec(script.partition(".")[0]):
        raise click.ClickException(f"{script}: no such module")
    source = None if as_module else _read(script)
    try:
        if source is None:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:  # `runpy` would take `__main__` away while the script's threads still need it
            main = sys.modules["__main__"] = ModuleType("__main__")
            main.__file__ = os.path.abspath(script)
            exec(compile(source, main.__file__, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        assert error.__traceback__ is not None
        traceback.print_exception(error.with_traceback(error.__traceback__.tb_next))
        sys.exit(1)


def _read(script: str) -> bytes:
    try:
        return Path(script).read_bytes()
    except OSError as error:
        raise click.ClickException(f"{script}: {error.strerror}") from None
