"""Whether a node can raise, given what is known of its inputs. One that can, and that has control users, is a check."""

from collections.abc import Callable

from optihost.io.formats.dtypes import DType
from optihost.ir.store.store import Store
from optihost.kernels import tables as c
from optihost.ops import registry
from optihost.ops.facts import Fact
from optihost.ops.info import causes_of_errors
from optihost.ops.traits import Trait


def can_raise(store: Store, fact: Callable[[int, int], Fact], node: int) -> bool:
    """False only if no run raises here, or if every run does: static shapes that do not fit check nothing."""
    form = store.form_of(node)
    if form.signature is None or store.view.nodes[node, c.FLAGS] & (c.MALFORMED | c.SEALED) or form.traits & c.SPECIAL:
        return True
    if Trait.CAN_RAISE not in form.signature.traits:
        return False
    inputs = [fact(*source) for source in store.sources(node)]
    proof = registry.find_proof(form.op)
    if proof is not None:
        try:
            return not proof(form.attrs, *inputs)
        except (registry.Unfoldable, ValueError, IndexError):
            return True
    causes = causes_of_errors(form.op)
    if causes is None:
        return True
    by_value = any(_kind(run.dtype) in causes.get(run.label, "") for run in form.inputs or ())
    return by_value or any(each.static_shape is None for each in inputs)


def _kind(dtype: DType) -> str:
    return "float" if dtype.is_float else "integer" if dtype.is_integer else "other"
