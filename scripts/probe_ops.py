"""Write which ops share memory, raise, limit the rank or lose digits, by trying the installed TensorFlow's CPU kernels.

python scripts/probe_ops.py

The inputs come from tests/host/ops, where a test holds the table to the same probes. An op that is not in the table
gets the careful answers.
"""

import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 120


def main() -> None:
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
    sys.path.insert(0, str(ROOT / "tests/host"))
    from ops.probes import PROBED, probe

    lines = ",\n".join(f"{json.dumps(op)}: {json.dumps(probe(op, ROUNDS))}" for op in PROBED)
    (ROOT / "optihost/ops/probed.json").write_text(f'{{"ops": {{\n{lines}\n}}}}\n')
    print(f"{len(PROBED)} ops in optihost/ops/probed.json")


if __name__ == "__main__":
    main()
