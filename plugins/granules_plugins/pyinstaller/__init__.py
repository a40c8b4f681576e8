"""The hooks that let PyInstaller freeze a program which uses Granules. It finds them by itself."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
