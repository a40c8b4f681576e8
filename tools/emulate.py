"""Tests the plain wheel on another platform's Python: Windows under Wine, or ARM under qemu.

    python tools/emulate.py {windows,arm} FOLDER [PYTEST ARGUMENTS]

`tox -e windows` and `tox -e arm` call this. FOLDER keeps that Python from one run to the next.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = "3.12"
LIBRARIES = [
    "confluent-kafka", "hypothesis", "joblib", "nats-py", "paho-mqtt", "pandas",
    "prometheus-client", "pyarrow", "pytest", "pytest-timeout", "pytest-xdist", "scipy",
]  # fmt: skip
MICROMAMBA = {"micromamba": "see https://mamba.readthedocs.io"}


class Windows:
    programs = MICROMAMBA | {"wine": "on Debian, apt install wine wine64"}
    conda = "--platform", "win-64"
    wheels = "x86_64-pc-windows-msvc"
    # Later versions of the first two need a DLL that Wine 8 lacks.
    libraries = "cryptography<43", "pydantic<2.7", "fastapi", "httpx"
    suites = (
        "tests/behaviour tests/plugins/datasets tests/host/recovery "
        "tests/host/dashboard/test_sampling.py tests/host/dashboard/test_serving.py"
    )

    def __init__(self, folder):
        self.home = folder / "python"
        self.site = self.home / "Lib/site-packages"
        self.python = "wine", self.home / "python.exe"
        self.variables = {
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            # No .NET, browser or menu entries. numpy crashes on Wine's own C library.
            "WINEDLLOVERRIDES": "mscoree=;mshtml=;winemenubuilder.exe=;ucrtbase=n,b",
            "WINEPATH": f"Z:{self.home}/Library/bin".replace("/", "\\"),
        }

    def adapt(self):
        (self.home / "DLLs/_wmi.pyd").unlink()  # `platform` would ask Wine what it cannot answer
        run("wine", "wineboot", "--init", env=os.environ | self.variables)


class Arm:
    programs = MICROMAMBA | {"qemu-aarch64-static": "on Debian, apt install qemu-user-static"}
    conda = "--platform", "linux-aarch64", "sysroot_linux-aarch64>=2.28"
    wheels = "aarch64-manylinux_2_28"
    libraries = ("polars",)
    suites = "tests/behaviour"

    def __init__(self, folder):
        self.home = folder / "python"
        self.site = self.home / f"lib/python{PYTHON}/site-packages"
        self.python = (self.home / "bin/emulated-python",)
        # Without this, qemu before 8.0 may deadlock when a process with threads starts another.
        self.variables = {"G_SLICE": "always-malloc"}

    def adapt(self):
        """The script passes for `sys.executable`, so that nodes start under qemu too."""
        (script,) = self.python
        qemu = shutil.which("qemu-aarch64-static")
        libraries = self.home / "aarch64-conda-linux-gnu/sysroot"
        found = f"LD_LIBRARY_PATH={self.home}/lib"  # pyarrow would miss the C++ library there
        python = self.home / f"bin/python{PYTHON}"
        words = qemu, "-L", libraries, "-E", found, "-0", script, python
        script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        script.chmod(0o755)


def run(*command, **options):
    """Shows a step's output only if it fails. Wine's services would hold a pipe open."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        if subprocess.run(command, **streams, **options).returncode:
            log.seek(0)
            sys.exit(f"{log.read()}\nThis failed: {shlex.join(map(str, command))}")


def set_up(target):
    ready = target.home / "ready"
    if not ready.exists():
        print(f"Setting up Python {PYTHON} in {target.home}", flush=True)
        shutil.rmtree(target.home, ignore_errors=True)
        create = "micromamba", "create", "--yes", "--prefix", target.home
        run(*create, "--override-channels", "-c", "conda-forge", *target.conda, f"python={PYTHON}")
        target.adapt()
        ready.touch()


def install(target):
    with tempfile.TemporaryDirectory() as folder:
        build = sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", folder
        run(*build, cwd=ROOT, env=os.environ | {"GRANULES_BUILD": "plain"})
        run(
            *(sys.executable, "-m", "uv", "pip", "install", "--target", target.site),
            *("--python-platform", target.wheels, "--python-version", PYTHON),
            *("--only-binary", ":all:", "--reinstall-package", "granules"),
            *(*Path(folder).glob("*.whl"), *LIBRARIES, *target.libraries),
        )


def test(target, arguments):
    """`testpaths` counts only if the arguments name no test. -P keeps the clone off the path."""
    options = "-rfEs", "-o", f"testpaths={target.suites}", "-o", "timeout=600"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # Under Wine, Python's standard streams fail on a terminal or a file, but work on a pipe.
    with subprocess.Popen(
        [*target.python, "-P", "-m", "pytest", *options, *arguments],
        cwd=ROOT,
        env=inherited | target.variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as pytest:
        while output := pytest.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return pytest.returncode


def main(name, folder, *arguments):
    target = {"windows": Windows, "arm": Arm}[name](Path(folder).resolve())
    missing = [f"{p} ({cure})" for p, cure in target.programs.items() if not shutil.which(p)]
    if missing:
        sys.exit(f"The {name} tests need {' and '.join(missing)} on the PATH.")
    set_up(target)
    install(target)
    return test(target, arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
