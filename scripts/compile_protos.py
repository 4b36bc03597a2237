"""Compile protos/*.proto into the descriptor set that optihost ships. Needs grpcio-tools.

python scripts/compile_protos.py [OUT]
"""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent


def main(out: Path) -> int:
    sources = sorted(path.name for path in (ROOT / "protos").glob("*.proto"))
    folders = [f"-I{ROOT / 'protos'}", f"-I{files('grpc_tools') / '_proto'}"]
    return int(protoc.main(["protoc", *folders, "--include_imports", f"--descriptor_set_out={out}", *sources]))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "optihost/io/formats/descriptors.pb"))
