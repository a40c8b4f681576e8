"""Compiles the hot modules with mypyc when a wheel is built. Their source is in the wheel too.

Where that fails, as it does without a C compiler, the wheel is plain Python. `GRANULES_BUILD` may
insist on `compiled` or `plain`. An editable install is plain, so that edits take effect, and so is
one for a Python without the GIL, whose atomic steps compiled code relies on.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SETUP = """
from mypyc.build import mypycify
from setuptools import setup

flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
modules = mypycify(flags + {files}, opt_level="2", debug_level="0", group_name="granules.engine")
setup(name="granules", packages=[], ext_modules=modules)
"""


class CompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        wanted = os.environ.get("GRANULES_BUILD", "")
        if wanted not in ("", "compiled", "plain"):
            raise ValueError(f"GRANULES_BUILD is 'compiled' or 'plain', not {wanted!r}")
        suits = version != "editable" and not sysconfig.get_config_var("Py_GIL_DISABLED")
        if wanted == "plain" or not (suits or wanted):
            return
        try:
            built = self.compile(Path(self.scratch.name))
        except subprocess.CalledProcessError as error:
            if wanted:
                raise RuntimeError(f"mypyc failed:\n{error.stdout}") from None
            self.app.display_warning(f"{error.stdout}\nGranules is built as plain Python.")
            return
        build_data.update(pure_python=False, infer_tag=True)
        for path in built.rglob(f"*{sysconfig.get_config_var('EXT_SUFFIX')}"):
            build_data["force_include"][str(path)] = path.relative_to(built).as_posix()

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()

    def compile(self, scratch):
        for package in self.build_config.packages:
            shutil.copytree(Path(self.root, package), scratch / Path(package).name)
        # mypyc compiles by the types that it finds, so it sees no other installed package.
        for name in "attr", "attrs":
            shutil.copytree(Path(find_spec(name).origin).parent, scratch / name)
        found = [path for pattern in self.config["modules"] for path in scratch.glob(pattern)]
        names = {path.relative_to(scratch).as_posix() for path in found if path.stem != "__init__"}
        files = sorted(names - set(self.config["except"]))
        (scratch / "setup.py").write_text(SETUP.format(files=files))
        subprocess.run(
            [sys.executable, "setup.py", "build_ext", "--build-lib", "built"],
            cwd=scratch,
            check=True,
            errors="replace",  # a compiler's messages may be in any encoding
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return scratch / "built"
