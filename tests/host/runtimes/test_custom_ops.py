"""A graph with custom ops runs: by their references, their evaluate functions, their regions or a library's kernels."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import cli

import optihost
from optihost import CustomOp, Graph, testing
from optihost.cli import cli as commands
from optihost.patterns import op, rule, rules, var
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()

UNARY = {"inputs": ["x: T"], "outputs": ["y: T"], "attrs": ["T: type"], "pure": True}
SWISH = "x = Placeholder(dtype=float32, shape=<?, 3>)\ns = Sigmoid(x)\nm = Mul(x, s)\ny = Neg(m)"
RIGHT = {
    "reference": lambda build, attrs, x: build.Mul(x, build.Sigmoid(x)),
    "evaluate": lambda attrs, x: x / (1 + np.exp(-x)),
}
WRONG = {"reference": lambda build, attrs, x: build.Relu(x), "evaluate": lambda attrs, x: np.maximum(x, 0)}
PLUGIN = """
import optihost
from optihost.patterns import op, rule, rules, var

def optihost_ops():
    def reference(build, attrs, x):
        return build.Mul(build.Mul(x, {factor}), build.Sigmoid(x))
    return [optihost.CustomOp("Fused", ["x: T"], ["y: T"], ["T: type"], pure=True, reference=reference)]

@rule(op.Mul(var.x, op.Sigmoid(var.x)))
def fuse(build, x):
    return build.Fused(x)

optihost_optimize = rules(fuse)
"""


@rule(op.Mul(var.x, op.Sigmoid(var.x)))
def fuse(build, x):
    return build.Fused(x)


class Fuser:
    optihost_optimize = staticmethod(rules(fuse))

    def __init__(self, **parts):
        self._parts = parts

    def optihost_ops(self):
        return [CustomOp("Fused", **UNARY, **self._parts)]


@pytest.mark.parametrize("part", ["reference", "evaluate"])
def test_verification_runs_the_declared_stand_in(part):
    result = optihost.optimize(Graph.parse(SWISH), plugins=[Fuser(**{part: RIGHT[part]})], verify=True)
    assert "Fused" in result.graph.op_counts() and result.verification.status == "passed"
    assert any(part in note for note in result.verification.notes)
    with pytest.raises(optihost.VerificationError, match="element"):
        optihost.optimize(Graph.parse(SWISH), plugins=[Fuser(**{part: WRONG[part]})], verify=True)


def test_an_op_with_no_way_to_run_fails_with_advice():
    with pytest.raises(optihost.VerificationError, match="--op-library, or a reference"):
        optihost.optimize(Graph.parse(SWISH), plugins=[Fuser()], verify=True)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda build, attrs, x: build.Cast(x, DstT=optihost.DType.int32), r"gives \(int32\), not \(float32\)"),
        (lambda build, attrs, x: None, "should return a Value"),
        (lambda build, attrs, x: attrs["size"], "KeyError.*test_custom_ops.py"),
        (lambda build, attrs, x: build.Fused(x), "built from itself"),
    ],
)
def test_a_faulty_reference_is_named(reference, message):
    with pytest.raises(optihost.OptihostError, match=f"Fused.*{message}"):
        optihost.optimize(Graph.parse(SWISH), plugins=[Fuser(reference=reference)], verify=True)


def test_shapes_come_from_the_reference_even_through_another_custom_op():
    flip = CustomOp("Flip", **UNARY, reference=lambda build, attrs, x: build.Transpose(x, [1, 0]))
    outer = CustomOp("Outer", **UNARY, reference=lambda build, attrs, x: build.ExpandDims(build.Flip(x), 0))
    text = "x = Placeholder(dtype=float32, shape=<?, 3>)\ny = Outer(x)"
    graph = Graph.parse(text, [flip, outer])
    assert graph["y"].output.shape == (1, 3, graph["x"].output.shape[0])
    plain = text.replace("y = Outer(x)", "t = Transpose(x, [1, 0])\ny = ExpandDims(t, 0)")
    assert optihost.verify(Graph.parse(plain), graph).status == "passed"


def test_an_op_that_holds_a_region_runs_as_that_region():
    engine = CustomOp("Engine", ["x: float"], ["y: float"], ["body: func"], region="body")
    head = "x = Placeholder(dtype=float32, shape=<?, 3>)\n"
    held = head + "y = Engine(x, body=&f)\ndef f(a: float32):\n    r = Exp(a)\n    return r"
    assert optihost.verify(Graph.parse(head + "y = Exp(x)"), Graph.parse(held, [engine])).status == "passed"
    with pytest.raises(optihost.VerificationError):
        optihost.verify(Graph.parse(head + "y = Sin(x)"), Graph.parse(held, [engine]))


@pytest.mark.parametrize("part", ["reference", "evaluate"])
def test_a_saved_model_with_custom_ops_goes_through_both_loaders(part, tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def serve(x):
        return (x := x * module.weight) * tf.sigmoid(x)

    tf.saved_model.save(module, str(tmp_path), serve)
    result = optihost.optimize(tmp_path, plugins=[Fuser(**{part: RIGHT[part]})], verify=True)
    assert "Fused" in result.graph.op_counts()
    assert [output.status for output in result.verification.outputs] == ["passed", "passed"]


def test_conformance_compares_numbers_by_the_reference():
    assert testing.check_conformance(Fuser(reference=RIGHT["reference"]), SWISH)
    with pytest.raises(AssertionError, match="the example itself"):
        testing.check_conformance(Fuser(reference=WRONG["reference"]), SWISH)


def test_the_commands_use_references(tmp_path, monkeypatch):
    def run(words):
        return CliRunner().invoke(commands, words.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    Graph.parse(SWISH).save("in.pb")
    Path("right.py").write_text(PLUGIN.format(factor=1.0))
    Path("wrong.py").write_text(PLUGIN.format(factor=2.0))
    assert run("optimize in.pb -o out.pb --plugin right.py --isolate --verify").exit_code == 0
    assert run("verify in.pb out.pb --plugin right.py").exit_code == 0
    assert run("verify in.pb out.pb --plugin wrong.py").exit_code == 1
    found = run("bisect in.pb --plugin wrong.py")
    assert found.exit_code == 1 and "fuse" in found.output and Path("reproducer/inputs.npz").exists()


LIBRARY = r"""
#include <stdlib.h>
#include <string.h>
#include "tensorflow/c/experimental/grappler/grappler.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void compute(void*, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* x;
  TF_GetInput(context, 0, &x, status);
  int64_t dims[] = {TF_Dim(x, 0)};
  TF_Tensor* y = TF_AllocateOutput(context, 0, TF_FLOAT, dims, 1, TF_TensorByteSize(x), status);
  for (int i = 0; i < dims[0]; ++i) ((float*)TF_TensorData(y))[i] = -((float*)TF_TensorData(x))[i];
  TF_DeleteTensor(x), TF_DeleteTensor(y), TF_DeleteStatus(status);
}

extern "C" void TF_InitKernel() {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("Ngt");
  TF_OpDefinitionBuilderAddInput(op, "x: T");
  TF_OpDefinitionBuilderAddOutput(op, "negated: T");
  TF_OpDefinitionBuilderAddAttr(op, "T: {float}");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder("Ngt", TF_NewKernelBuilder("Ngt", "CPU", nullptr, compute, nullptr), status);
}

static void optimize(void*, const TF_Buffer* in, const TF_GrapplerItem*, TF_Buffer* out, TF_Status*) {
  char* data = (char*)memcpy(malloc(in->length), in->data, in->length);
  for (char* at; (at = (char*)memmem(data, in->length, "\x12\x03Neg", 5));) memcpy(at + 2, "Ngt", 3);
  *out = {data, in->length, [](void* data, size_t) { free(data); }};
}

void TF_InitGraph(TP_OptimizerRegistrationParams* params, TF_Status*) {
  params->device_type = "CPU";
  params->optimizer->optimize_func = optimize;
}
"""
LATER = """
import optihost

def optihost_describe():
    return optihost.Optimizer(order=2000)

def optihost_optimize(item):
    item.figure("output", item.lookup("Ngt").outputs[0].name)
"""


@pytest.mark.skipif(not (shutil.which("g++") and sys.platform == "linux"), reason="needs Linux and g++")
def test_a_librarys_own_kernels_run(tmp_path):
    (tmp_path / "ngt.cc").write_text(LIBRARY)
    (tmp_path / "later.py").write_text(LATER)
    compile = ["g++", "-shared", "-fPIC", f"-I{tf.sysconfig.get_include()}", "ngt.cc", "-o", "libngt.so"]
    subprocess.run(compile, check=True, cwd=tmp_path)
    source, result = tmp_path / "in.pb", tmp_path / "out.pb"
    Graph.parse("x = Placeholder(dtype=float32, shape=<?>)\nn = Neg(x)\ny = Exp(n)").save(source)
    plugins = ["--plugin", "./libngt.so", "--plugin", "later.py"]
    done = cli("optimize", source, "-o", result, *plugins, "--verify", "--report", "report.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert "Ngt" in report["after"]["ops"] and report["verification"]["status"] == "passed"
    assert report["figures"] == {"output": "negated"}
    with pytest.raises(optihost.VerificationError, match="not registered"):
        optihost.verify(source, result)
    assert optihost.verify(source, result, op_libraries=tmp_path / "libngt.so").status == "passed"
    for name, message in (("absent.so", "no such file"), ("later.py", "cannot be loaded")):
        with pytest.raises(optihost.InputError, match=message):
            optihost.verify(source, result, op_libraries=[tmp_path / name])
