"""Native `TF_InitGraph` plugins and the `grappler` optimizer, both in workers that load TensorFlow."""

import importlib.util
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import CORPUS, ROOT, cli, lines, own_messages, tf_run
from support.manual import blocks

import optihost
from optihost import Graph
from optihost.pipeline import plugins
from optihost.pipeline.workers import abi

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("tensorflow") and shutil.which("g++") and sys.platform == "linux"),
    reason="needs Linux, TensorFlow and g++",
)

# One library for many cases, since each costs a start of TensorFlow: a node's name says what it is to do.
MOODY = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "tensorflow/c/experimental/grappler/grappler.h"
#define SAYS(word) memmem(in->data, in->length, word, strlen(word))

static void list(const char* title, const TF_GrapplerItem* item, TF_Status* status, bool fetch) {
  int count; size_t size, lengths[20]; char* names[20]; char storage[999];
  (fetch ? TF_GetFetchNodesListSize : TF_GetNodesToPreserveListSize)(item, &count, &size, status);
  (fetch ? TF_GetFetchNodesList : TF_GetNodesToPreserveList)(item, names, lengths, count, storage, size, status);
  for (int i = 0; i < count; ++i) fprintf(stderr, "%s %.*s\n", title, (int)lengths[i], names[i]);
}

static void optimize(void*, const TF_Buffer* in, const TF_GrapplerItem* item, TF_Buffer* out, TF_Status* status) {
  fprintf(stderr, "pid %d\n", getpid());
  if (SAYS("do_abort")) abort();
  while (SAYS("do_hang")) sleep(1);
  if (SAYS("do_refuse")) return TF_SetStatus(status, TF_INTERNAL, "not today");
  list("fetch", item, status, true);
  list("keep", item, status, false);
  char* data = (char*)memcpy(malloc(in->length), in->data, in->length);
  for (char* at; (at = (char*)memmem(data, in->length, "old_", 4));) memcpy(at, "new_", 4);
  for (char* at; (at = (char*)memmem(data, in->length, "\x12\x03Sin", 5));) memcpy(at + 2, "Cos", 3);
  *out = {data, in->length, [](void* data, size_t) { free(data); }};
}

void INIT(TP_OptimizerRegistrationParams* params, TF_Status* status) {
  params->device_type = "GPU";
  params->optimizer->optimize_func = optimize;
  params->optimizer_configs->common_subgraph_elimination = TF_TriState_Off;
  params->optimizer_configs->shape_optimization = TF_TriState_On;
  FAULT;
}
"""


def tensorflow_folder():
    return Path(importlib.util.find_spec("tensorflow").submodule_search_locations[0])


def build(folder, name, init="TF_InitGraph", fault=""):
    (folder / "moody.cc").write_text(MOODY)
    flags = [f"-I{tensorflow_folder()}/include", f"-DINIT={init}", f"-DFAULT={fault}"]
    subprocess.run(["g++", "-shared", "-fPIC", *flags, folder / "moody.cc", "-o", folder / name], check=True)
    return folder / name


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"), "libmoody.so")


def chain(middle):
    return Graph.parse(f"x = Placeholder(dtype=float32)\n{middle} = Exp(x)\ny = Tanh({middle})")


def on_gpu(graph, library, **options):
    return optihost.optimize(graph, **{"plugins": [library], "device_type": "GPU", "passes": []} | options)


def test_the_manuals_commands_build_the_example_and_it_changes_a_graph(tmp_path):
    _, commands = blocks("native.md", "sh")[0]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    Graph.parse("x = Placeholder(dtype=float32)\na = Relu(x)\nb = Sin(a)\ny = Relu(b)").save(tmp_path / "model.pb")
    prelude = f'python() {{ "{sys.executable}" "$@"; }}; optihost() {{ python -P -m optihost "$@"; }}\n'
    done = subprocess.run(["sh", "-ec", prelude + commands], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, own_messages(done.stderr)) == (0, "")
    assert lines(Graph.load(tmp_path / "out.pb"))[1:] == ["a = Relu6(x)", "b = Sin(a)", "y = Relu(b)"]


def test_it_gets_the_real_item_and_one_worker_serves_many_runs(moody, capsys):
    graph = Graph.parse("""
        raw = Placeholder(dtype=float32)
        x = Exp(raw)
        kept = Neg(raw)
        y = Tanh(x)
    """)
    for _ in range(2):
        result = on_gpu(graph, moody, inputs=["x"], outputs=["y:0"], preserve=["kept"])
    said = own_messages(capsys.readouterr().err).splitlines()
    assert {line for line in said if "pid" not in line} - {"keep raw"} == {"fetch y", "keep x", "keep y", "keep kept"}
    assert len([line for line in said if "pid" in line]) == 2
    assert len({line for line in said if "pid" in line}) == 1
    assert result.to_bytes() == graph.to_bytes()
    assert [record.status for record in result.report.passes] == ["unchanged"]


def test_only_the_plugins_own_changes_remain(moody):
    text = """
        x = Placeholder(dtype=float32)
        old_name = Exp(x)
        m = MatMul(old_name, x, _class=["loc:@x"]) @ "/cpu:0"
        y = PartitionedCall(m, f=&f)
        def f(a: float32):
            old_r = Sin(a)
            return old_r
        def uncalled(a: float32):
            r = Neg(a)
            return r
    """
    result = on_gpu(Graph.parse(text), moody)
    assert lines(result.graph) == lines(Graph.parse(text.replace("old_", "new_").replace("Sin", "Cos")))
    assert b"placement" not in result.to_bytes()


def test_its_device_type_and_wishes_are_honoured_and_the_users_choice_wins(moody):
    graph = Graph.parse("x = Placeholder(dtype=float32)\na = Sin(x)\nb = Sin(x)\ny = Atan2(a, b)")
    assert on_gpu(graph, moody, passes=None).graph.op_counts()["Cos"] == 2
    assert on_gpu(graph, moody, passes=None, enable=["merge_duplicates"]).graph.op_counts()["Cos"] == 1
    with pytest.warns(optihost.OptihostWarning, match="'libmoody' was skipped: it is for GPU"):
        assert optihost.optimize(graph, plugins=[moody]).graph.op_counts()["Sin"] == 1
    assert plugins.load(moody)[0].description.disables == ("merge_duplicates",)


def test_a_bad_status_is_its_failure_and_can_be_rolled_back(moody):
    with pytest.raises(optihost.OptimizerError, match=r"'libmoody' failed: .*not today"):
        on_gpu(chain("do_refuse"), moody)
    with pytest.warns(optihost.OptihostWarning, match="not today.*rolled back"):
        assert on_gpu(chain("do_refuse"), moody, keep_going=True).to_bytes() == chain("do_refuse").to_bytes()


def test_cancelling_ends_a_hang_and_its_process(moody, capsys):
    cancel = threading.Event()

    class Timer:
        def optihost_before_pass(self):
            threading.Timer(0.5, cancel.set).start()

    on_gpu(chain("fine"), moody)
    worker = re.search(r"pid (\d+)", capsys.readouterr().err)[1]
    with pytest.raises(optihost.Cancelled):
        on_gpu(chain("do_hang"), moody, plugins=[moody, Timer()], cancel=cancel)
    assert not Path("/proc", worker).exists()


def test_an_abort_is_exit_1_with_its_name_and_no_output(moody, tmp_path):
    chain("do_abort").save(tmp_path / "in.pb")
    done = cli("optimize", "in.pb", "-o", "out.pb", "--plugin", moody, "--device-type", "GPU", cwd=tmp_path)
    assert done.returncode == 1
    assert "error: optimizer 'libmoody' failed: its worker process crashed with SIGABRT" in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["in.pb"]


def test_a_missing_symbol_or_file_is_exit_2(tmp_path):
    chain("fine").save(tmp_path / "in.pb")
    build(tmp_path, "libother.so", init="Other")
    for name, message in [
        ("libother.so", "does not export TF_InitGraph"),
        ("libothr.so", "Did you mean 'libother.so'"),
    ]:
        done = cli("optimize", "in.pb", "-o", "out.pb", "--plugin", name, cwd=tmp_path)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
        assert message in done.stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("params->device_type = 0", "must set params->device_type"),
        ("params->optimizer->optimize_func = 0", "must set params->optimizer->optimize_func"),
        ('TF_SetStatus(status, TF_UNAVAILABLE, "no licence")', "refused to register.*no licence"),
        (None, "cannot be loaded as a shared library"),
    ],
)
def test_a_bad_registration_is_named(tmp_path, fault, message):
    library = tmp_path / "libbad.so"
    if fault:
        build(tmp_path, library.name, fault=fault)
    else:
        library.write_text("not a library")
    with pytest.raises(optihost.InputError, match=message):
        on_gpu(chain("fine"), library)


def test_without_tensorflow_the_extra_is_named(moody, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for options in ({"plugins": [moody]}, {"passes": ["grappler"]}):
        with pytest.raises(optihost.InputError, match=re.escape("optihost[tensorflow]")):
            optihost.optimize(chain("fine"), **options)
    with pytest.raises(optihost.InputError, match=re.escape("optihost[tensorflow]")), optihost.tf.activate():
        pytest.fail("the block ran")


def test_the_tables_agree_with_the_header_the_built_ins_and_the_manual():
    header = (tensorflow_folder() / "include/tensorflow/c/experimental/grappler/grappler.h").read_text()
    manual = (ROOT / "docs/native.md").read_text()
    assert tuple(re.findall(r"^  TF_TriState (\w+);", header, re.MULTILINE)) == abi.TOGGLES
    declared = re.findall(r"\b(TF_\w+)\((?!TP_Optimizer\w*,)", re.sub("//.*", "", header))
    assert [name for name in (*declared, *abi.TOGGLES) if f"`{name}`" not in manual] == []
    rows = dict(re.findall(r"(?m)^\| `([a-z_]+)` \| ((?:`[a-z_]+`(?:, )?)+) \|$", manual))
    for field in abi.TOGGLES:
        turned_off = {plugin.name for plugin in plugins.builtins() if field in plugin.description.roles}
        assert turned_off == set(re.findall(r"\w+", rows.get(field, ""))), field
    assert {role for plugin in plugins.builtins() for role in plugin.description.roles} <= {
        *abi.TOGGLES,
        *optihost.Role,
    }


# The `grappler` optimizer


def grappler(graph, **settings):
    return optihost.optimize(graph, passes=["grappler"], outputs=["y"], settings={"grappler": settings}).graph


def test_grappler_runs_only_when_named_and_only_the_chosen_passes():
    graph = Graph.parse("x = Placeholder(dtype=float32)\nc = Exp(0.0)\na = Neg(x)\nb = Neg(a)\ny = Atan2(b, c)")
    assert "grappler" not in [record.name for record in optihost.optimize(graph).report.passes]
    assert grappler(graph, passes="constfold").op_counts().keys() == {"Placeholder", "Const", "Neg", "Atan2"}
    everything = grappler(graph)
    assert everything.op_counts().keys() == {"Placeholder", "Const", "Atan2"}
    assert not any(node.device for node in everything)
    assert tf_run(everything, {"x": 2.0}, ["y"]) == tf_run(graph, {"x": 2.0}, ["y"])


def test_grappler_leaves_a_fed_constant_unfolded():
    result = optihost.optimize(
        Graph.parse("c = Const(dtype=float32, value=1.0)\ny = Neg(c)"), passes=["grappler"], inputs=["c"]
    )
    assert tf_run(result, {"c": 5.0}, ["y"]) == [-5]


def convolution(layout):
    text = f"""
        x = Placeholder(dtype=float32, shape=<1, 4, 4, 4>)
        c = Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME", data_format="{layout}")
        y = Tanh(c)
    """
    return Graph.parse(text, w=np.random.default_rng(0).normal(size=(2, 2, 4, 4)).astype(np.float32))


def test_grapplers_layout_pass():
    result = grappler(convolution("NCHW"), passes="layout", cpu_layout="nchw_to_nhwc")
    assert result["c"].attrs["data_format"] == "NHWC"
    settings = {"grappler.passes": "layout"}
    for_gpu = optihost.optimize(convolution("NCHW"), passes=["grappler"], settings=settings, device_type="GPU").graph
    assert for_gpu["c"].attrs["data_format"] == "NHWC"
    assert not any(node.device for node in (*result, *for_gpu))


def test_grapplers_mixed_precision_pass():
    result = grappler(convolution("NHWC"), passes="auto_mixed_precision_cpu")
    assert "Cast" in result.op_counts()
    feeds = {"x": np.full((1, 4, 4, 4), 0.1, np.float32)}
    np.testing.assert_allclose(tf_run(result, feeds, ["y"]), tf_run(convolution("NHWC"), feeds, ["y"]), atol=0.02)


def test_grapplers_memory_pass():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32, shape=<2>)
        a = Relu(x, _recompute_hint=0)
        b = Exp(a)
        gradients/c = Neg(b)
        gradients/d = Mul(gradients/c, a)
        y = Identity(gradients/d)
    """)
    assert grappler(graph, passes="memory").op_counts()["Relu"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"passes": "layot"}, "no pass 'layot'. Did you mean 'layout'"),
        ({"passes": "mixed_precision"}, "Did you mean 'auto_mixed_precision'"),
        ({"memory": "all"}, "must be manual or"),
    ],
)
def test_a_misspelled_grappler_setting_is_an_error(settings, message):
    with pytest.raises(optihost.InputError, match=message):
        grappler(chain("fine"), **settings)


def test_an_abort_in_grappler_is_only_its_failure():
    trap = CORPUS.parent / "traps/name_collision.pbtxt"
    if not trap.exists():
        pytest.skip("needs a graph that makes Grappler abort, beside OPTIHOST_CORPUS")
    with pytest.raises(optihost.OptimizerError, match=r"'grappler' failed: its worker process crashed with SIGABRT: ."):
        grappler(trap)
