"""A wheel that is built from the sdist brings the kernels' machine code, and works where it could not be made."""

import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from support import ROOT, environment

RUN = """
import gc, sys
sys.path.insert(0, sys.argv[1])
import optihost
from optihost import warming
from optihost.kernels import jit
assert optihost.__file__.startswith(sys.argv[1])
warming.run_every_kernel()
kernels = [each for each in gc.get_objects() if type(each) is jit.Kernel]
print(sorted({bool(each._entries) for each in kernels}), "numba" in sys.modules)
"""


def python(*arguments, cwd, **variables):
    command, env = [sys.executable, "-c", *map(str, arguments)], environment(**variables)
    done = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    for name in ("optihost", "optimizers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    python("import setup; setup.build_sdist('dist')", cwd=folder)
    with tarfile.open(*folder.glob("dist/*")) as archive:
        archive.extractall(folder / "unpacked", filter="data")
    [source] = folder.glob("unpacked/*")
    return source


def install(source, folder, **variables):
    said = python(f"import setup; setup.build_wheel({str(folder)!r})", cwd=source, **variables)
    [wheel] = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return wheel, said


def test_a_wheel_has_every_kernel_and_runs_them_without_numba(unpacked_sdist, tmp_path):
    wheel, said = install(unpacked_sdist, tmp_path, NUMBA_DISABLE_JIT="1", OPTIHOST_JIT="never")
    assert "could not be compiled" not in said and not wheel.name.endswith("-any.whl")
    ran = python(RUN, tmp_path / "site", cwd=tmp_path, OPTIHOST_JIT="always", NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert ran == "[True] False\n"


def test_a_build_that_cannot_compile_still_installs(unpacked_sdist, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('broken')")
    _, said = install(unpacked_sdist, tmp_path, PYTHONPATH=str(tmp_path))
    assert "could not be compiled" in said
    ran = python(RUN, tmp_path / "site", cwd=tmp_path, OPTIHOST_JIT="auto", NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert ran == "[False] False\n"
