"""The entry point of the `granules` command."""

import sys


def main() -> None:
    """Runs the command line, and exits."""
    try:
        # Imported here so that a Ctrl-C during the import is as quiet as any other.
        from granules_apps.commands.group import granules

        granules(prog_name="granules")
    except KeyboardInterrupt:
        sys.exit(130)
