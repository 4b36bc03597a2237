"""Write the table of op signatures and attribute defaults from the installed TensorFlow, and its CPU kernels beside it.

python scripts/make_op_table.py [OUT]
"""

import json
import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import kernels, test_ops

from optihost import DType


def cpu_kernels(ops: set[str]) -> dict[str, list[dict[str, str]]]:
    """For each op, the types that its kernels take. Kernels that differ in one attribute alone are listed as one."""
    found: dict[str, list[dict[str, frozenset[int]]]] = {}
    registered = [kernel for kernel in kernels.get_all_registered_kernels().kernel if not kernel.label]
    own = {kernel.op for kernel in registered if kernel.device_type == "CPU"}
    for kernel in registered:
        # A kernel for DEFAULT serves any device that has none of its own.
        if kernel.op in ops and kernel.device_type == ("CPU" if kernel.op in own else "DEFAULT"):
            types = {each.name: frozenset(each.allowed_values.list.type) for each in kernel.constraint}
            found.setdefault(kernel.op, []).append({name: types[name] for name in sorted(types) if types[name]})
    table = {}
    for op, listed in sorted(found.items()):
        for attr in sorted({name for kernel in listed for name in kernel}):
            joined: dict[tuple, dict[str, frozenset[int]]] = {}
            for kernel in listed:
                others = tuple((name, None if name == attr else types) for name, types in kernel.items())
                first = joined.setdefault(others, kernel)
                if attr in kernel:
                    first[attr] |= kernel[attr]
            listed = list(joined.values())
        named = [{name: " ".join(DType.of(t).name for t in sorted(types)) for name, types in k.items()} for k in listed]
        table[op] = [json.loads(text) for text in sorted(set(map(json.dumps, named)))]
    return table


def main(out: Path) -> None:
    registry = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList()))
    table = op_def_pb2.OpList()
    for op in sorted(registry.op, key=lambda op: op.name):
        # The wheel registers the ops of TensorFlow's own tests, under names such as "A" that a user's op may have.
        if getattr(getattr(test_ops, op.name, None), "__module__", None) == test_ops.__name__:
            continue
        for part in (op, *op.input_arg, *op.output_arg, *op.attr):
            part.ClearField("description")
        op.ClearField("summary")
        op.ClearField("deprecation")
        table.op.append(op)
    out.write_bytes(table.SerializeToString(deterministic=True))
    listed = cpu_kernels({op.name for op in table.op})
    lines = ",\n".join(f"{json.dumps(op.name)}: {json.dumps(listed.get(op.name, []))}" for op in table.op)
    out.with_name("cpu_kernels.json").write_text(f'{{"ops": {{\n{lines}\n}}}}\n')
    print(f"{len(table.op)} ops of TensorFlow {tf.__version__} in {out}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parent.parent / "optihost/ops/table.pb")
