"""Variables, tables and summaries. What a resource variable holds is left unknown: it can be assigned any shape."""

from optihost.ops.facts import Fact, Shape
from optihost.ops.registry import Attrs, declare, shape_rule
from optihost.ops.traits import Trait

declare(Trait.VARIABLE, "Variable", "VariableV2", "VarHandleOp")


@shape_rule(
    *("ApplyAdadelta", "ApplyAdagrad", "ApplyAdam", "ApplyFtrl", "ApplyGradientDescent", "ApplyMomentum"),
    *("ApplyRMSProp", "Assign", "AssignAdd", "AssignSub", "ScatterAdd", "ScatterSub", "ScatterUpdate"),
)
def _like_variable(attrs: Attrs, variable: Fact, *_: Fact) -> Shape:
    return variable.shape if attrs.get("validate_shape", True) else None


@shape_rule(
    *("HashTableV2", "HistogramSummary", "IsVariableInitialized", "LookupTableSizeV2", "MergeSummary"),
    *("ScalarSummary", "VarHandleOp", "VarIsInitializedOp"),
)
def _scalar(attrs: Attrs, *_: Fact) -> Shape:
    return ()
