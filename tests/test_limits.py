"""Tiny files that claim a great deal. Each runs in a process with little memory, and must be done or refused."""

import resource
import sys

import pytest
import support

from optihost import Graph
from optihost.io.formats import wire

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a memory cap that the kernel enforces")

X = "x = Placeholder(dtype=float32)\n"


def capped(graph, tmp_path, *flags):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    (tmp_path / "in.pb").write_bytes(support.as_bytes(graph))
    env = {"OPENBLAS_NUM_THREADS": "1", "OPTIHOST_JIT": "never"}
    done = support.cli("optimize", "in.pb", "-o", "out.pb", *flags, cwd=tmp_path, preexec_fn=cap, env=env)
    assert "Traceback" not in done.stderr
    return done


def stays_small(graph, tmp_path):
    done = capped(graph, tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.pb").stat().st_size < (tmp_path / "in.pb").stat().st_size + 2048


@pytest.mark.parametrize("values", [[], [1.0], [1.0, 2.0]])
def test_huge_constants(values, tmp_path):
    graph = Graph.parse(
        X
        + """
a = Const(1.0)
b = Const(1.0)
root = Sqrt(a)
total = Sum(root, [0, 1])
product = MatMul(x, b)
scaled = Mul(product, 3.0)
y = AddN(scaled, total, a)"""
    ).to_proto()
    for node in graph.node:
        if node.name in "ab":
            tensor = node.attr["value"].tensor
            tensor.float_val[:] = values
            tensor.tensor_shape.dim.extend([type(tensor.tensor_shape).Dim(size=20_000)] * 2)
    stays_small(graph, tmp_path)


def test_recipes_for_huge_tensors(tmp_path):
    text = "f = Fill([100000, 100000], 1.0)\nt = Tile([1.0, 2.0], [1000000000])\ng = Exp(f)\n"
    text += "".join(f"r{i} = Range({i}.0, {i + 4_000_000}.0, 1.0)\n" for i in range(150))
    stays_small(X + text + f"y = AddN(x, g, t, {', '.join(f'r{i}' for i in range(150))})", tmp_path)


def test_a_node_that_claims_a_billion_outputs(tmp_path):
    stays_small(X + "s = Split(0, x, num_split=1000000000)\ny = Neg(s:5, T=float32)", tmp_path)


def test_recursive_functions(tmp_path):
    text = """
y = PartitionedCall(x, f=&ping, Tout=[float32])
def ping(a: float32):
    r = PartitionedCall(a, f=&pong, Tout=[float32])
    return r
def pong(a: float32):
    r = PartitionedCall(a, f=&ping, Tout=[float32])
    s = Neg(r)
    return s"""
    stays_small(X + text, tmp_path)


def doubling(levels):
    text = X + f"y = f{levels}(x)\ndef f0(a: float32):\n r = Tanh(a)\n s = Sin(r)\n return s\n"
    for level in range(1, levels + 1):
        text += f"def f{level}(a: float32):\n b = f{level - 1}(a)\n c = f{level - 1}(b)\n return c\n"
    return text


def test_calls_that_double_at_each_level(tmp_path):
    stays_small(doubling(40), tmp_path)
    done = capped(doubling(40), tmp_path, "--set", "inline_functions.all=true")
    assert done.returncode == 2 and "would add more than 1,000,000 nodes" in done.stderr


def test_attributes_nested_too_deeply(tmp_path):
    value = b""
    for _ in range(2000):
        value = wire.field(10, wire.field(2, wire.field(1, b"k") + wire.field(2, value)))
    node = wire.field(1, b"y") + wire.field(2, b"Op") + wire.field(5, wire.field(1, b"f") + wire.field(2, value))
    text = b"node { " + b'attr { key: "k" value { func { ' * 2000
    for content in (wire.field(1, node), text):
        assert capped(content, tmp_path).returncode == 2
