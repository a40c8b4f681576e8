"""Runs before a frozen program's script, and runs a node in its place if that is what was started.

It waits until the script is about to begin, since a node needs the hooks of other libraries too,
and some of those come after this one. It shares the script's globals, and leaves no name there.
"""


def _install() -> None:
    import os
    import sys
    from types import FrameType

    def before_script(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        begins = event == "call" and code.co_name == "<module>" and frame.f_globals is globals()
        if begins and not os.path.basename(code.co_filename).startswith("pyi_rth_"):
            sys.setprofile(None)
            from granules_plugins.launchers.process import freeze_support

            freeze_support()

    sys.setprofile(before_script)


_install()
del _install
