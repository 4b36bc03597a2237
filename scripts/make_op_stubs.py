"""Write the type stubs by which editors complete `build.` and `op.`, and type checkers catch a misspelled op.

python scripts/make_op_stubs.py
"""

import keyword
from pathlib import Path

from optihost.ops import signatures
from optihost.ops.signatures import Signature

PACKAGE = Path(__file__).resolve().parent.parent / "optihost"
_HEAD = "# Written by scripts/make_op_stubs.py from the table of ops. Do not edit.\n\n"


def _method(signature: Signature) -> str:
    """Names and the number of inputs are checked. Their types are not, since the builder converts so many."""
    named = dict.fromkeys(["name", "after", *(name for name in signature.attr_types if not keyword.iskeyword(name))])
    taken = {"self", *keyword.kwlist, *named}
    inputs = [f"{each.name}{'_' * (each.name in taken)}: object" for each in signature.inputs]
    parameters = ["self", *inputs, "/", "*", *(f"{name}: object = ..." for name in named)]
    parameters += ["**attrs: object"] if signature.attr_types.keys() - named.keys() else []
    return f"    def {signature.name}({', '.join(parameters)}) -> Value: ...\n"


def stubs() -> dict[Path, str]:
    names = [name for name in signatures.table() if name.isidentifier() and not keyword.iskeyword(name)]
    ops = [each for name in names if not name.startswith("__") and (each := signatures.standard(name))]
    builder = "from optihost.ir.graph.handles import Value\n\nclass OpMethods:\n"
    patterns = (
        "from collections.abc import Callable\nfrom typing import TypeAlias\n\n"
        "from optihost.patterns.syntax import Op\n\n_Maker: TypeAlias = Callable[..., Op]\n\nclass OpNames:\n"
    )
    return {
        PACKAGE / "ir/graph/op_methods.pyi": _HEAD + builder + "".join(map(_method, ops)),
        PACKAGE / "patterns/op_names.pyi": _HEAD + patterns + "".join(f"    {each.name}: _Maker\n" for each in ops),
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
        print(f"wrote {path}")
