"""The build ships what `warming.run_every_kernel` calls, so that must be every kernel, as it is really called."""

import importlib
import re

import pytest
from support import ROOT

import optihost
from optihost import warming
from optihost.kernels import jit, sources

PACKAGES = {"optihost": "optihost", "optimizers": "optihost_optimizers"}


def all_kernels():
    for folder, package in PACKAGES.items():
        for path in (ROOT / folder).rglob("*.py"):
            if re.search(r"@(\w+\.)*kernel\b|= kernel\(", path.read_text()):
                name = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
                found = vars(importlib.import_module(name.removesuffix(".__init__"))).values()
                yield from (each for each in found if isinstance(each, jit.Kernel))


def calls_of(work):
    """Each kernel that the work calls, with the kinds of its arguments. Nothing is compiled."""
    calls = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "is_compiled", lambda size: True)
        patch.setattr(jit.Kernel, "_entry", lambda self, kinds, rows: calls.add((self, kinds)))
        for each in all_kernels():
            patch.setattr(each, "_entries", {})
        work()
    return calls


@pytest.fixture(scope="module")
def shipped():
    return calls_of(warming.run_every_kernel)


def test_every_kernel_is_shipped(shipped):
    kernels = set(all_kernels())
    assert len(kernels) > 30
    missing = [each.__name__ for each in kernels - {each for each, _ in shipped}]
    assert not missing, "extend run_every_kernel in optihost/warming.py, so that it calls these"


def test_every_kernel_can_be_cached(shipped):
    assert not [
        each.__name__ for each, kinds in shipped if None in kinds or not sources.source_of(each._function).digest
    ]


def test_other_graphs_call_them_with_the_same_kinds_of_arguments(shipped):
    def work():
        for text in ("", "x: float32<2>", "x: float32<?, 2>; y = Tanh(x); z = Mul(y, 1.0); w = Identity(z, ^y)"):
            optihost.optimize(bytearray(optihost.Graph.parse(text).to_bytes()), serialize_each=True).to_bytes()
        for target in ("tensorflow", "tflite", "onnx"):
            optihost.optimize(optihost.api.demo_model(), target=target).to_bytes()

    assert not [(each.__name__, kinds) for each, kinds in calls_of(work) - shipped]
