"""The entry point of the `granules` command."""

import gc
import sys


def main() -> None:
    """Runs the command line, and exits."""
    try:
        gc.disable()  # imports make many objects and no garbage
        # Imported here so that a Ctrl-C during the import is as quiet as any other.
        from granules.plugin import system
        from granules_apps.commands.group import granules

        gc.freeze()
        gc.enable()
        system.prepare_output()
        # The commands expand their own paths. Click would take grep's pattern for a glob too.
        granules(prog_name="granules", windows_expand_args=False)
    except KeyboardInterrupt:
        sys.exit(130)
