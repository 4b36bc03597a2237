"""The bits by which kernels tell what is safe: whether an op is pure, how it routes values, what it may overwrite."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from optihost.io.formats.attrs import FunctionRef, functions_in
from optihost.io.formats.dtypes import DType
from optihost.kernels import tables as t
from optihost.ops.info import traits_of_op
from optihost.ops.signatures import Signature, table
from optihost.ops.traits import Trait

_ROUTERS = {
    "Switch": t.SWITCH,
    "_SwitchN": t.SWITCH,
    "Merge": t.MERGE,
    "_XlaMerge": t.MERGE,
    "Enter": t.ENTER,
    "Exit": t.EXIT,
    "NextIteration": t.NEXT_ITERATION,
    "LoopCond": 0,
    "ControlTrigger": 0,
}
_ENTRIES = {"Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "_Arg", "_DeviceArg"}

# Ops that their signatures call stateless, though they check, draw, communicate, read files or mark a boundary.
_NOT_PURE = re.compile(
    r"_Mkl(?!NativeFused(MatMul|Conv2D|DepthwiseConv2dNative)$|(BatchMatMulV2|Einsum|Softmax|LayerNorm|Swish)$)"
    r"|_?(Xla|TPU|DTensor|Debug|Sdca|Risc|Inplace|Barrier|Fractional(Avg|Max)Pool$|Send|Recv"
    r"|Infeed|Outfeed|TensorArray|Stack(Close|Push|Pop)|ParallelConcat|CudnnRNN|Relayout|Copy|ScopedAllocator)"
    r"|.*(Dataset|TPUEmbedding|Initialization$)"
    r"|(Abort|CheckPinned|ComputeAccidentalHits|EnsureShape|FakeParam|GenerateVocabRemapping|GuaranteeConst"
    r"|MatchingFiles|MlirPassthroughOp|PyFuncStateless|ReadFile|ImmutableConst)$"
)
_COMMUNICATES = re.compile(r"_?(Collective|Nccl|TPUReplicate|CrossReplicaSum$|AllToAll$|(Host)?(Send|Recv)$)")
_HARMLESS = re.compile(
    r"(ReadVariableOp|_ReadVariablesOp|VarHandleOp|VariableShape|VarIsInitializedOp|ResourceGather|ResourceGatherNd"
    r"|HashTableV2|LookupTable(Find|Size|Export)V2|Random(Uniform|UniformInt|StandardNormal|Shuffle)|TruncatedNormal)$"
)
_ASSIGNS = re.compile(r"Assign|(Sparse)?Apply|Scatter|CountUpTo|StridedSliceAssign")
_ORDER_MATTERS = {DType.string, DType.complex64, DType.complex128}
_MAY_NAME_FUNCTIONS = (FunctionRef, tuple)

# These put a node in a replicated or compiled cluster, choose its kernel, or ask for it to be left alone.
_SPECIAL_ATTRS = re.compile(
    r"_(tpu_|TPU_|xla_compile_id|xla_compile_device|xla_outside|replication_info|XlaSharding|scoped_allocator|kernel$"
    r"|grappler_do_not_remove|grappler_do_not_dedup|class$|layout$|mesh$)"
)


def may_commute(op: str) -> bool:
    """Whether an op of this name can be commutative. A plugin may declare any name that is not TensorFlow's so."""
    return op not in table() or Trait.COMMUTATIVE in traits_of_op(op)


def traits_of(signature: Signature | None, attrs: Mapping[str, Any], is_function: bool) -> int:
    """The TRAITS bits for an op with these attributes, defaults included."""
    traits = t.CALLS if is_function else 0
    for name, value in attrs.items():
        if isinstance(value, _MAY_NAME_FUNCTIONS) and next(functions_in(value), None):
            traits |= t.CALLS
        if name == "_kernel" and value == "MklNameChangeOp" and signature and signature.name.startswith("_Mkl"):
            continue  # such an op has no other kernel, so this chooses nothing
        if signature and (signature.name, name) in (
            ("Reshape", "_grappler_do_not_remove"),
            ("_MklQuantizeV2", "_kernel"),
        ):
            traits |= t.OWN_GRADIENT  # like a node with its own gradient, it is opaque but its shape can be inferred
        elif name.startswith("_"):
            traits |= t.SPECIAL if _SPECIAL_ATTRS.match(name) else 0
        elif not (signature is None or is_function or name in signature.attr_types):
            traits |= t.SPECIAL
    # Passes look after the two ops that exist to carry a gradient's name: a call and IdentityN.
    if "_gradient_op_type" in attrs and not traits & t.CALLS and not (signature and signature.name == "IdentityN"):
        traits |= t.OWN_GRADIENT
    if signature is None:
        return traits | t.UNKNOWN | t.SHARES
    if is_function:
        return traits | t.SHARES | _reference(signature)
    traits |= _op_traits(signature)
    op = signature.name
    if op == "Enter" and attrs.get("is_constant") is True:
        return traits | t.MERGEABLE
    if traits & t.CALLS and traits & t.PURE:
        return traits & ~(t.PURE | t.MERGEABLE | t.FALLIBLE)
    if traits & t.PURE:
        dtype = attrs.get("T") if isinstance(attrs.get("T"), DType) else None
        traits |= t.COMMUTATIVE if Trait.COMMUTATIVE in signature.traits and dtype not in _ORDER_MATTERS else 0
    return traits


def _reference(signature: Signature) -> int:
    return t.REFERENCE if any(argument.is_ref for argument in signature.outputs) else 0


@functools.lru_cache(maxsize=1024)
def _op_traits(signature: Signature) -> int:
    """The bits that do not depend on attributes."""
    op, traits = signature.name, _reference(signature)
    traits |= t.SHARES if Trait.SHARES_MEMORY in signature.traits else 0
    traits |= t.IGNORES_ELEMENTS if op == "Identity" or Trait.MEASURES in signature.traits else 0
    if op.removeprefix("Ref") in _ROUTERS:
        return traits | t.ROUTES | _ROUTERS[op.removeprefix("Ref")] | (t.MERGEABLE if op == "Switch" else 0)
    if signature.proto.is_distributed_communication or _COMMUNICATES.match(op):
        return traits | t.COMMUNICATES
    if op in _ENTRIES:
        return traits | t.ENTRY
    if op.startswith("Inplace") or op == "_ParallelConcatUpdate":
        traits |= t.IN_PLACE | t.WRITES
    if _HARMLESS.match(op):
        return traits | t.HARMLESS
    takes_ref = any(argument.is_ref for argument in signature.inputs)
    if takes_ref and _ASSIGNS.match(op):
        traits |= t.WRITES
    gives_nothing = not signature.outputs and op != "NoOp"
    if signature.is_stateful or takes_ref or traits & t.REFERENCE or gives_nothing or _NOT_PURE.match(op):
        return traits
    return traits | t.PURE | t.MERGEABLE | (t.FALLIBLE if Trait.CAN_RAISE in signature.traits else 0)
