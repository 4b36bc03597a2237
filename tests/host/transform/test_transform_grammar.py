"""The list of transforms, the two commands' flags, and the Python functions' arguments."""

import re

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, as_bytes, cli, lines
from support.old_tools import new, old

import optihost
from optihost import Graph, InputError, OptihostWarning
from optihost.cli import cli as commands
from optihost.pipeline.plan import Catalog
from optihost.transform import TransformGraph, grammar, names, optimize_for_inference

GRAPH = """
    x = Placeholder(dtype=float32, shape=<?, 3>)
    copy = Identity(x)
    y = Tanh(copy)
"""


def parsed(text):
    return [(call.name, call.arguments) for call in grammar.parse(text)]


def test_quoted_and_repeated_arguments_and_line_breaks():
    text = '\n a(op=Identity, op=Check.x/y-1\n shape="1,2, 3" m="")\tb\\\n c() d ( k = "\\"" , )\r\n'
    assert parsed(text) == [
        ("a", {"op": ["Identity", "Check.x/y-1"], "shape": ["1,2, 3"], "m": [""]}),
        ("b", {}),
        ("c", {}),
        ("d", {"k": ['\\"']}),
    ]


@pytest.mark.parametrize(
    ("text", "place", "problem"),
    [
        ("fold_constants\n  remove_nodes(op)", "line 2, column 18", "expected '=' after 'op', but found ')'"),
        ("remove_nodes(op=Identity", "line 1, column 13", "never closed"),
        ('insert_logging(message="a)', "line 1, column 24", "quote is never closed"),
        ("strip_unused_nodes(shape=1,2,3)", "line 1, column 29", "double quotes"),
        ("remove_device, fold_constants", "line 1, column 14", "a transform's name"),
        ("remove_nodes(op=)", "line 1, column 17", "a value"),
        ("remove_device fold_constant", "line 1, column 15", "Did you mean 'fold_constants'"),
        (" round_weights(num_steps=many)", "line 1, column 2", "must be an integer"),
        ("round_weights(num_steps=0)", "line 1, column 1", "at least 1"),
        ("round_weights(num_steps=2, num_steps=3)", "line 1, column 1", "takes one num_steps"),
        ("remove_device(ignore_errors=perhaps)", "line 1, column 1", "true or false"),
        ("strip_unused_nodes(type=flaot)", "line 1, column 1", "not a type"),
        ("set_device(device=gpu0)", "line 1, column 1", "not a device"),
        ("quantize_nodes", "line 1, column 1", "not supported. For a smaller file use quantize_weights"),
        ("freeze_requantization_ranges(min_percentile=5)", "line 1, column 1", "not supported"),
        ("sparsify_gather", "line 1, column 1", "not supported"),
    ],
)
def test_an_error_points_at_its_place(text, place, problem):
    with pytest.raises(InputError) as raised:
        new(GRAPH, ["x"], ["y"], text)
    first, shown, caret = str(raised.value).split("\n")
    line, column = map(int, re.findall(r"\d+", place))
    assert place in first and problem in first
    assert shown[caret.index("^") :] == text.split("\n")[line - 1][column - 1 :]


WORDS = [*names.OPTIMIZERS, "op=", "shape=", "name=", "type=", "device=", "ignore_errors=", "true", "-1", "Tanh", "T"]
WORDS += ["attribute_name=", "num_steps=", "9" * 5000, *"()\",= \n\\'\0\ud800"]


@pytest.mark.filterwarnings("ignore::optihost.OptihostWarning")
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=10).map("".join))
def test_any_text_gives_a_graph_or_a_pointed_error(text):
    try:
        names.stages(grammar.parse(text), Catalog(), print)
    except InputError as error:
        assert str(error).startswith("transforms, line ") and str(error).endswith("^")


def test_the_old_tool_drops_an_unclosed_transform_in_silence():
    assert "copy" in Graph(old(GRAPH, ["x"], ["y"], "remove_nodes(op=Identity"))


@pytest.mark.parametrize(
    "failing",
    [
        "remove_nodes(ignore_errors=true)",
        "round_weights(num_steps=x, ignore_errors=True)",
        "remove_attribute(attribute_name=T, ignore_errors=true)",
        "quantize_nodes(ignore_errors=true)",
    ],
)
def test_ignore_errors_skips_only_that_transform(failing):
    with pytest.warns(OptihostWarning, match=failing.partition("(")[0]):
        result = new(GRAPH, ["x"], ["y"], f"{failing} remove_nodes(op=Identity)")
    assert result.to_bytes() == new(GRAPH, ["x"], ["y"], "remove_nodes(op=Identity)").to_bytes()
    with pytest.raises(InputError):
        new(GRAPH, ["x"], ["y"], re.sub("(?i)=true", "=false", failing))


def test_an_unknown_argument_is_a_warning():
    with pytest.warns(OptihostWarning, match="Did you mean 'if_default'"):
        assert new(GRAPH, ["x"], ["y"], "set_device(device=/cpu:0, is_default=true)")["y"].device == "/cpu:0"


def test_the_functions_return_the_callers_class_and_leave_its_graph_alone():
    import tensorflow as tf

    for kind in (tf.compat.v1.GraphDef, optihost.GraphDef):
        original = kind.FromString(as_bytes(GRAPH))
        for result in (
            TransformGraph(
                input_graph_def=original, inputs=["x"], outputs=["y:0"], transforms=["remove_nodes(op=Identity)"]
            ),
            optimize_for_inference(original, ["x"], ["y"], tf.float32.as_datatype_enum),
        ):
            assert type(result) is kind and [node.name for node in result.node] == ["x", "y"]
        assert len(original.node) == 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    Graph.parse(GRAPH).save(tmp_path / "in.pb")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


TRANSFORM = [
    "transform",
    "--in_graph=~/in.pb",
    "--inputs",
    "x",
    "--outputs=y",
    "--transforms=remove_nodes(op=Identity)",
]
INFERENCE = ["optimize_for_inference", "--input", "in.pb", "--input_names=x", "--output_names", "y"]


@pytest.mark.parametrize(
    ("arguments", "is_text"),
    [
        ([*TRANSFORM, "--out_graph=out.pbtxt"], False),
        ([*TRANSFORM, "--output_as_text", "--out_graph", "out.pb"], True),
        ([*TRANSFORM, "--out_graph=out.pb", "--output_as_text=true"], True),
        ([*TRANSFORM, "--out-graph=out.pb", "--output_as_text=False"], False),
        ([*INFERENCE, "--output=out.pbtxt", "--placeholder_type_enum=1", "--toco_compatible=True"], False),
        ([*INFERENCE, "--frozen_graph", "--output=out.pb"], False),
        ([*INFERENCE, "--frozen_graph", "False", "--output=out.pb"], True),
    ],
)
def test_the_flag_and_not_the_suffix_picks_the_format(folder, arguments, is_text):
    result = CliRunner().invoke(commands, arguments)
    assert result.exit_code == 0, result.output
    [written] = folder.glob("out.*")
    assert written.read_bytes().startswith(b"node {") == is_text
    assert lines(Graph.load(written))[1:] == ["y = Tanh(x)"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*TRANSFORM, "--out_graph=out.pb", "--transforms= "], "at least one"),
        ([*TRANSFORM, "--out_graph=out.pb", "--outputs=z"], "'z' is not in the graph"),
        ([*TRANSFORM, "--out_graph=out.pb", "--transforms=remove_nodes"], "needs the argument op"),
        ([*INFERENCE, "--output=out.pb", "--placeholder_type_enum=float"], "DataType numbers"),
        ([*INFERENCE, "--output=out.pb", "--placeholder_type_enum=1,3"], "2 types for 1 inputs"),
        ([*INFERENCE, "--output=out.pb", "--placeholder_type_enum=999"], "DataType numbers"),
        ([*INFERENCE, "--output=out.pb", "--placeholder_to_const_names=x"], "NAME=VALUE"),
    ],
)
def test_bad_usage_leaves_the_output_as_it_was(folder, arguments, cause):
    (folder / "out.pb").write_bytes(b"earlier")
    result = CliRunner().invoke(commands, arguments)
    assert (result.exit_code, (folder / "out.pb").read_bytes()) == (2, b"earlier")
    assert cause in result.output


def test_graphs_may_be_at_urls(folder):
    pytest.importorskip("fsspec")
    for source, destination in (("in.pb", "memory://transform/a.pb"), ("memory://transform/a.pb", "out.pb")):
        arguments = [*TRANSFORM, f"--in_graph={source}", f"--out_graph={destination}"]
        assert CliRunner().invoke(commands, arguments).exit_code == 0
    assert len(Graph.load("out.pb")) == 2


def test_the_real_command(folder):
    done = cli(*TRANSFORM, "--out_graph=out.pb")
    assert done.returncode == 0 and "wrote out.pb" in done.stdout


def test_the_migration_page_lists_every_transform():
    page = (ROOT / "docs/migration.md").read_text()
    assert [name for name in names.OPTIMIZERS if f"`{name}`" not in page] == []
