"""A kernel gives the same answer however it runs, and its cache may be in any state."""

import functools
import itertools
import os
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest
import support

from optihost.kernels import compiling, jit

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
    return len(np.zeros(scaled(len(values), 1)))

@kernel
def untyped(values):
    return int(repr(object)[:0] + "3")
"""
CHILD = (
    "import runpy, sys, numpy; print(runpy.run_path(sys.argv[1])['first'](numpy.int32([7])), 'numba' in sys.modules)"
)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_BOUNDSCHECK", raising=False)
    for name, value in {"mode": "always", "is_eager": False, "loads": False, "interpreted": 0.0}.items():
        monkeypatch.setattr(jit._state, name, value)
    (tmp_path / "mine.py").write_text(SOURCE)
    return str(tmp_path / "mine.py")


@pytest.fixture
def compiles(monkeypatch):
    names, real = [], compiling.machine_code_of

    def noted(source, kinds):
        names.append(source.function.__name__)
        return real(source, kinds)

    monkeypatch.setattr(compiling, "machine_code_of", noted)
    return names


def test_machine_code_does_what_python_does(source, monkeypatch):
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
    assert runpy.run_path(source)["first"](np.int32([7, 8])) == 8


@pytest.mark.parametrize(
    ("imports", "use", "values"),
    [
        ("from limits import LIMIT", "LIMIT", (1, 3)),
        ("import limits", "limits.LIMIT", (1, 3)),
        ("from limits import LIMIT", "LIMIT[0]", ((1, 2), (3, 2))),
        ("from limits import LIMIT", "LIMIT[0]", (np.int32([1]), np.int32([3]))),
        ("from limits import LIMIT\n@helper\ndef f(): return LIMIT", "f()", (1, 3)),
        ("from limits import LIMIT\n@helper\ndef f(n=LIMIT): return n", "f()", (1, 3)),
        ("from limits import LIMIT\nf = (lambda n: helper(lambda: n))(LIMIT)", "f()", (1, 3)),
        ("from limits import LIMIT", "sum([LIMIT for _ in range(1)])", (1, 3)),
        ("import enum, limits\nKind = enum.IntEnum('Kind', {'A': limits.LIMIT})", "Kind.A.value", (1, 3)),
    ],
)
def test_a_cached_kernel_follows_its_constants(source, tmp_path, monkeypatch, imports, use, values):
    (tmp_path / "mine.py").write_text(f"{SOURCE}\n{imports}\n@kernel\ndef limit(values): return {use}")
    found = []
    for value in values:
        monkeypatch.setitem(sys.modules, "limits", types.ModuleType("limits"))
        sys.modules["limits"].LIMIT = value
        found.append(runpy.run_path(source)["limit"](np.int32([7])))
    assert found == [1, 3]


def test_code_is_not_cached_under_a_constant_that_has_changed_since(source, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(f"{SOURCE}\nLIMIT = np.int32([1])\n@kernel\ndef limit(values): return LIMIT[0]")
    monkeypatch.setattr(jit._state, "mode", "auto")
    monkeypatch.setattr(jit._state, "loads", True)
    module = runpy.run_path(source)
    module["limit"](np.int32([7]))  # it is looked for on disk, and interpreted
    module["LIMIT"][0] = 3
    monkeypatch.setattr(jit._state, "mode", "always")
    assert [each["limit"](np.int32([7])) for each in (module, runpy.run_path(source))] == [3, 1]


def test_an_edit_leaves_other_kernels_cached(source, compiles, tmp_path):
    for text in (SOURCE, "# Lines move.\n" + SOURCE.replace("value * factor", "value + factor")):
        (tmp_path / "mine.py").write_text(text)
        assert runpy.run_path(source)["first"](np.int32([7])) == 7
    assert compiles == ["first"]


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize("what", ["cache/*", "cache/*/*"])
@pytest.mark.parametrize("expose", [lambda path: path.chmod(0o775), lambda path: path.chmod(0o757), give_away])
def test_code_that_another_user_can_write_is_not_run(source, compiles, tmp_path, what, expose):
    runpy.run_path(source)["first"](np.int32([7]))
    expose(*tmp_path.glob(what))
    assert runpy.run_path(source)["first"](np.int32([7])) == 7
    assert compiles == ["first", "first"]


def test_the_cache_works_under_a_generous_umask(source, compiles):
    before = os.umask(0)
    try:
        assert [runpy.run_path(source)["first"](np.int32([7])) for _ in range(2)] == [7, 7]
    finally:
        os.umask(before)
    assert compiles == ["first"]


def test_a_middling_graph_uses_the_cache_but_never_waits_for_a_compile(source, compiles, monkeypatch):
    runpy.run_path(source)["first"](np.int32([7]))
    monkeypatch.setattr(jit._state, "mode", "auto")
    first = runpy.run_path(source)["first"]
    for values, loaded in ((np.int32([7]), 0), (np.int32([7] * jit.LOAD_FROM), 1), (np.int64([7] * 50_000), 1)):
        assert (first(values), len(first._entries)) == (7, loaded)
    assert compiles == ["first"]


@pytest.fixture
def slow_clock(source, monkeypatch):
    """Each interpreted call seems to take a millisecond."""
    monkeypatch.setattr(jit._state, "mode", "auto")
    monkeypatch.setattr(jit, "time", types.SimpleNamespace(thread_time=itertools.count(0, 0.001).__next__))


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_kernel_is_compiled_once_interpreting_has_cost_as_much(source, compiles, slow_clock, is_bound):
    total, pair = (module := runpy.run_path(source))["total"], module["Pair"](np.uint8([0]), np.zeros((1, 2), np.int64))
    arguments = np.int32([4]), pair
    call = total._bound(1, *arguments) if is_bound else functools.partial(total, *arguments)
    assert {call(2, 1) for _ in range(40)} == {(6, True)} and not compiles
    assert {call(2, 1) for _ in range(400)} == {(6, True)} and compiles == ["total"]
    assert total._interpreted < 0.2


def test_one_huge_call_is_compiled_at_once(source, compiles, slow_clock):
    assert runpy.run_path(source)["first"](np.full(jit.COMPILE_FROM, 7)) == 7
    assert compiles == ["first"]


def test_what_numba_refuses_is_interpreted_unless_compiling_was_asked_for(source, monkeypatch, caplog):
    with pytest.raises(compiling.CannotCompile):
        runpy.run_path(source)["untyped"](np.int32([7]))
    monkeypatch.setattr(jit._state, "mode", "auto")
    untyped = runpy.run_path(source)["untyped"]
    assert [untyped(np.zeros(jit.COMPILE_FROM)) for _ in range(2)] == [3, 3]
    assert caplog.text.count("cannot compile the kernel untyped") == 1


FORBID_EXECUTABLE_MEMORY = "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) and exit(77)"  # PR_SET_MDWE


@pytest.mark.skipif(sys.platform != "linux", reason="it calls prctl")
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("obstacle", [FORBID_EXECUTABLE_MEMORY, "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'"])
def test_where_machine_code_may_not_run_kernels_are_interpreted(source, obstacle, is_cached):
    if is_cached:
        runpy.run_path(source)["first"](np.int32([7]))
    program = f"{obstacle}\nfrom optihost.kernels import jit\njit.read_mode()\n{CHILD}\nassert jit._state.interpreted"
    env = support.environment(OPTIHOST_JIT="always")
    done = subprocess.run([sys.executable, "-c", program, source], env=env, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this Linux cannot forbid executable memory")
    assert (done.returncode, done.stdout) == (0, "7 False\n"), done.stderr


def test_two_first_compiles_at_once_and_then_no_numba(source):
    command, env = [sys.executable, "-c", CHILD, source], support.environment(OPTIHOST_JIT="always")
    command[2] = "from optihost.kernels import jit; jit.read_mode(); " + CHILD
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for _ in range(2)]
    assert [each.communicate()[0].split()[0] for each in both] == [b"7", b"7"]
    assert subprocess.check_output(command, env=env).split() == [b"7", b"False"]
