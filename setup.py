"""The build: setuptools, with one more step that compiles the kernels into a wheel. pyproject.toml has all else.

This file is also the build's backend, so that only a wheel asks for numba. An sdist and an editable install have no
machine code.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import setuptools
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.build_py import build_py

# The collector takes an eighth of numba's time, and this process is short.
_COMPILE = """
import gc, sys
gc.disable()
sys.path.insert(0, sys.argv[1])
from optihost import warming
warming.run_every_kernel()
"""


def get_requires_for_build_wheel(config_settings=None):
    """Compiling runs the package, to see which types of array each kernel gets."""
    return tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]


class BuildWithKernels(build_py):
    def run(self):
        super().run()
        if self.editable_mode:
            return
        shipped = Path(self.build_lib, "optihost", "kernels", "compiled")
        shutil.rmtree(shipped, ignore_errors=True)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "OPTIHOST_"))}
        with tempfile.TemporaryDirectory() as cache:
            env |= {"NUMBA_CACHE_DIR": cache, "OPTIHOST_JIT": "always"}
            done = subprocess.run([sys.executable, "-B", "-c", _COMPILE, os.path.abspath(self.build_lib)], env=env)
            for made in Path(cache).iterdir():
                shutil.copytree(made, shipped, dirs_exist_ok=True)
        if done.returncode or not shipped.exists():
            self.warn("Some kernels could not be compiled. optihost works without them, but more slowly.")


class ForThisPlatform(setuptools.Distribution):
    def has_ext_modules(self):
        """The code is for this system and architecture, and is found by this Python's bytecode. The wheel's tag says so."""
        return True


if __name__ == "__main__":
    setuptools.setup(cmdclass={"build_py": BuildWithKernels}, distclass=ForThisPlatform)
