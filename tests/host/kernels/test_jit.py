"""A kernel gives the same answer however it runs, and its cache may be in any state."""

import ctypes
import platform
import runpy
import subprocess
import sys

import numba
import numpy as np
import pytest
import support
from llvmlite import binding

from optihost.kernels import code_cache, compiling, jit, linking, machine_code

SOURCE = """
from typing import NamedTuple
import numpy as np
from optihost.kernels import helper, kernel

class Pair(NamedTuple):
    rows: np.ndarray
    table: np.ndarray

@helper
def scaled(value, factor=2):
    return value * factor

@kernel
def total(values, pair, step, is_doubled=True):
    found = 0
    for index in range(len(values)):
        pair.table[pair.rows[index], 1] = scaled(values[index]) if is_doubled else scaled(index, factor=1)
        found += scaled(values[index], 3) // step
    return found, found > 0

@kernel
def first(values):
    return values[0]

@kernel
def allocates(values):
    return len(np.zeros(len(values)))
"""
CHILD = (
    "import runpy, sys, numpy; print(runpy.run_path(sys.argv[1])['first'](numpy.int32([7])), 'numba' in sys.modules)"
)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_BOUNDSCHECK", raising=False)
    for name, value in {"mode": "always", "compiled": False, "loaded": False}.items():
        monkeypatch.setattr(jit._state, name, value)
    (tmp_path / "mine.py").write_text(SOURCE)
    return str(tmp_path / "mine.py")


@pytest.fixture
def compiles(monkeypatch):
    names, real = [], compiling.machine_code_of
    monkeypatch.setattr(compiling, "machine_code_of", lambda f, kinds: names.append(f.__name__) or real(f, kinds))
    return names


@pytest.mark.parametrize("needs_llvm", [False, True])
def test_machine_code_does_what_python_does(source, monkeypatch, needs_llvm):
    if needs_llvm:
        monkeypatch.setattr(linking, "link", lambda *_: None)
    module = runpy.run_path(source)
    values = np.frombuffer(np.int32([2**30, -5, 9]).tobytes(), np.int32)  # read-only, and it overflows 32 bits
    found = {}
    for mode in ("never", "always"):
        monkeypatch.setattr(jit._state, "mode", mode)
        pairs = [module["Pair"](np.uint8([2, 0, 1]), np.zeros((3, 2), np.int64)) for _ in range(2)]
        results = module["total"](values, pairs[0], 2), module["total"](values, pairs[1], step=-2, is_doubled=False)
        found[mode] = results, [pair.table.tolist() for pair in pairs]
    assert found["always"] == found["never"]
    assert [type(each) for each in found["always"][0][0]] == [int, bool]
    assert len(module["total"]._entries) == 1
    with pytest.raises(RuntimeError, match="kernel total raised"):
        module["total"](values, pairs[0], 0)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="LLVM links the code elsewhere")
def test_linking_patches_addresses_and_leaves_outside_symbols_to_llvm():
    def linked(text):
        found = linking.link(machine_code.target_machine().emit_object(binding.parse_assembly(text)), "f")
        return found and ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(found)

    look_up = linked("""
        @table = internal constant [3 x i64] [i64 5, i64 6, i64 7]
        define internal i64 @first(i64 %index) noinline nounwind {
          %place = getelementptr i64, ptr @table, i64 %index
          %value = load i64, ptr %place
          ret i64 %value
        }
        define i64 @f(i64 %index) nounwind {
          %value = call i64 @first(i64 %index)
          ret i64 %value
        }""")
    assert [look_up(index) for index in range(3)] == [5, 6, 7]
    assert not linked("declare i64 @g()  define i64 @f() nounwind { %value = call i64 @g()  ret i64 %value }")
    assert not linked("@n = global i64 0  define void @f(i64 %value) nounwind { store i64 %value, ptr @n  ret void }")


def test_numba_still_compiles_without_its_runtime(source):
    """That takes its private option `_nrt`. If numba ignored it, kernels would still run, but none could be cached."""
    module = runpy.run_path(source)
    pair = module["Pair"](np.uint8([0]), np.zeros((1, 2), np.int64))
    kinds, _ = machine_code.describe((np.int32([1]), pair, 1, True))
    assert compiling.machine_code_of(module["total"].__wrapped__, kinds) is not None
    with pytest.raises(numba.TypingError, match="zeros"):  # an allocation needs the runtime
        numba.njit([(numba.int32[::1],)], **compiling._BARE)(module["allocates"].__wrapped__)


def test_what_cannot_stand_alone_runs_in_numba(source):
    module = runpy.run_path(source)
    assert module["allocates"](np.int32([1, 2])) == 2
    assert module["first"](np.int32([1, 2, 3])[::-2]) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_cache_is_rebuilt(source, compiles, tmp_path, damage):
    assert runpy.run_path(source)["first"](np.int32([7])) == 7
    [file] = tmp_path.glob("cache/*/*")
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        assert runpy.run_path(source)["first"](np.int32([7])) == 7
    assert compiles == ["first", "first"]


def test_a_cache_that_cannot_be_written(source, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert runpy.run_path(source)["first"](np.int32([7])) == 7


def test_an_edit_is_noticed(source, tmp_path):
    assert runpy.run_path(source)["first"](np.int32([7, 8])) == 7
    (tmp_path / "mine.py").write_text(SOURCE.replace("values[0]", "values[1]"))
    code_cache._digest.cache_clear()  # as in a new process
    assert runpy.run_path(source)["first"](np.int32([7, 8])) == 8


def test_a_middling_graph_uses_the_cache_but_never_waits_for_a_compile(source, compiles, monkeypatch):
    runpy.run_path(source)["first"](np.int32([7]))
    monkeypatch.setattr(jit._state, "mode", "auto")
    monkeypatch.setattr(code_cache, "is_warm", code_cache.is_warm.__wrapped__)
    first = runpy.run_path(source)["first"]
    for values, loaded in ((np.int32([7]), 0), (np.int32([7] * jit.LOAD_FROM), 1), (np.int64([7] * jit.LOAD_FROM), 1)):
        assert (first(values), len(first._entries)) == (7, loaded)
    assert compiles == ["first"]


def test_two_first_compiles_at_once_and_then_no_numba(source):
    command, env = [sys.executable, "-c", CHILD, source], support.environment(OPTIHOST_JIT="always")
    command[2] = "from optihost.kernels import jit; jit.read_mode(); " + CHILD
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for _ in range(2)]
    assert [each.communicate()[0].split()[0] for each in both] == [b"7", b"7"]
    assert subprocess.check_output(command, env=env).split() == [b"7", b"False"]
