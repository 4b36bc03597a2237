"""What has become of a signature in an optimizer's hands."""

from collections.abc import Collection

from optihost.errors import InputError
from optihost.ir.graph.handles import Node
from optihost.ir.graph.model_editor import SignatureEditor
from optihost.models.wording import listed


def has_new_ends(signature: SignatureEditor) -> bool:
    return any(dict(ends) != ends.original for ends in signature._ends)


def only_adds_outputs(signature: SignatureEditor) -> bool:
    inputs, outputs = signature._ends
    return dict(inputs) == inputs.original and outputs.original.items() <= dict(outputs).items()


def check(name: str, signature: SignatureEditor, supplied: Collection[Node]) -> None:
    """Raise InputError unless a request can be answered. `supplied` are the placeholders that no request has to feed."""
    if not signature.outputs:
        raise InputError(f"it left the signature {name!r} with no output")
    if not all(value.node.is_alive for ends in signature._ends for value in ends.values()):
        raise InputError(f"it removed a node that the signature {name!r} takes or gives")
    if len(set(signature.inputs.values())) < len(signature.inputs) and has_new_ends(signature):
        raise InputError(f"two inputs of the signature {name!r} are one placeholder. To rename one, pop the old key")
    keys = {value.node: key for key, value in signature._ends[0].original.items()}
    for node in signature._nodes():
        if node.op == "Placeholder" and node not in supplied:
            raise InputError(
                f"the outputs of the signature {name!r} need {keys.get(node, node.name)!r}, which is not among its "
                "inputs. Put it in signature.inputs, or give its users another value with graph.reroute"
            )


def described(name: str, signature: SignatureEditor) -> str:
    taken, given = (listed(list(ends)) or "nothing" for ends in signature._ends)
    return f"The signature {name} now takes {taken} and gives {given}."
