import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(300)
def test_without_a_compiler_the_wheel_is_plain_and_needs_nothing_of_the_checkout(tmp_path):
    build = sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT
    run(*build, env=os.environ | {"CC": "no-such-compiler", "GRANULES_BUILD": ""})
    (wheel,) = tmp_path.glob("*-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        folders = {name.split("/")[0] for name in archive.namelist() if "dist-info" not in name}
        assert "granules/host/dashboard/page/index.html" in archive.namelist()
    assert folders == {"granules", "granules_apps", "granules_plugins", "granules_transports"}

    run(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", wheel, env=clean)
    # The dependencies are borrowed, and come after the wheel's packages on the path.
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (tmp_path / "words.txt").write_text("to be or not to be")
    # Source that hid one package there would meet the compiled modules of another.
    where = run(python, "-c", "import granules; print(granules.__file__)", cwd=ROOT, env=clean)
    assert Path(where.strip()).is_relative_to(packages)
    command = python.with_name("granules"), "wordcount", "words.txt", "--json"
    counts = json.loads(run(*command, cwd=tmp_path, env=clean))
    assert "plain Python" in run(command[0], "--version", env=clean)
    assert counts == {"to": 2, "be": 2, "or": 1, "not": 1}


def test_where_hyperscan_has_no_wheel_grep_says_so_in_one_line(host):
    process = host("""
        import sys
        from granules_apps.cli import main

        sys.modules["hyperscan"] = None
        sys.argv[1:] = "grep", "x", "script.py"
        main()
    """)
    (line,) = process.communicate()[1].splitlines()
    assert "grep needs hyperscan" in line and process.returncode == 2
