"""Write since which GraphDef version each op and attribute exists, from the wheels of old TensorFlow releases.

python scripts/make_op_history.py WHEEL...

Give the first release of each version that matters: several releases share one GraphDef version. Nothing is
installed or run. The ops are read from each wheel's generated Python wrappers.
"""

import json
import re
import sys
import zipfile
from pathlib import Path

from optihost.ops import signatures
from optihost.ops.info import NEWEST

OUT = Path(__file__).resolve().parent.parent / "optihost/ops/history.json"
_CALL = re.compile(r'(?:apply_op|_apply_op_helper)\(\s*"(\w+)",([^()]*)\)')


def read(wheel: Path) -> tuple[int, dict[str, set[str]]]:
    """A release's GraphDef version, and the arguments that the wrapper of each of its ops passes."""
    ops: dict[str, set[str]] = {}
    with zipfile.ZipFile(wheel) as archive:
        [header, *_] = (name for name in archive.namelist() if name.endswith("core/public/version.h"))
        [version] = re.findall(rb"#define TF_GRAPH_DEF_VERSION +(\d+)", archive.read(header))
        for name in archive.namelist():
            if re.search(r"python/ops/gen_\w+\.py$", name):
                for op, arguments in _CALL.findall(archive.read(name).decode()):
                    ops[op] = set(re.findall(r"(\w+)=", arguments))
    return int(version), ops


def main(wheels: list[Path]) -> None:
    releases = sorted(map(read, wheels), key=lambda release: release[0])
    history = {}
    for op in signatures.table():
        having = [(0 if ops is releases[0][1] else version, ops[op]) for version, ops in releases if op in ops]
        if not having:
            continue
        signature = signatures.standard(op)
        history[op] = entry = {"": having[0][0]}
        # A wrapper does not name the attributes that follow from its inputs.
        inferred = {name for a in signature.inputs for name in (a.type_attr, a.number_attr, a.type_list_attr)}
        for attr in sorted(signature.attr_types.keys() - inferred):
            spellings = {attr, f"{attr}_"}
            since = next((version for version, given in having if spellings & given), NEWEST)
            if since > entry[""]:
                entry[attr] = since
    lines = ",\n".join(f"{json.dumps(op)}: {json.dumps(entry)}" for op, entry in history.items())
    OUT.write_text(f'{{"versions": {[version for version, _ in releases]}, "ops": {{\n{lines}\n}}}}\n')
    print(f"{len(history)} ops in {OUT}")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
