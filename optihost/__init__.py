"""optihost: a Grappler-style optimizer and plugin host for TensorFlow graphs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optihost import composites as composites
    from optihost.api import Result as Result
    from optihost.api import optimize as optimize
    from optihost.errors import Cancelled as Cancelled
    from optihost.errors import EditError as EditError
    from optihost.errors import InputError as InputError
    from optihost.errors import OptihostError as OptihostError
    from optihost.errors import OptihostWarning as OptihostWarning
    from optihost.errors import OptimizerError as OptimizerError
    from optihost.exporting import ExportCallback as ExportCallback
    from optihost.exporting import export as export
    from optihost.hooks import Alternative as Alternative
    from optihost.hooks import Optimizer as Optimizer
    from optihost.hooks import Phase as Phase
    from optihost.hooks import Quantization as Quantization
    from optihost.hooks import Role as Role
    from optihost.hooks import hookimpl as hookimpl
    from optihost.io.formats.attrs import FunctionRef as FunctionRef
    from optihost.io.formats.attrs import ShapeAttr as ShapeAttr
    from optihost.io.formats.dtypes import DType as DType
    from optihost.io.formats.protos import FunctionDef as FunctionDef
    from optihost.io.formats.protos import GraphDef as GraphDef
    from optihost.io.formats.tensors import Array as Array
    from optihost.io.formats.tensors import Tensor as Tensor
    from optihost.ir.analysis.closure import closure as closure
    from optihost.ir.analysis.effects import Effect as Effect
    from optihost.ir.graph.branches import Branches as Branches
    from optihost.ir.graph.builder import Builder as Builder
    from optihost.ir.graph.calls import Call as Call
    from optihost.ir.graph.calls import CallGraph as CallGraph
    from optihost.ir.graph.calls import Family as Family
    from optihost.ir.graph.cost import Cost as Cost
    from optihost.ir.graph.cost import NodeCost as NodeCost
    from optihost.ir.graph.edit import Edit as Edit
    from optihost.ir.graph.effects import Effects as Effects
    from optihost.ir.graph.frames import Frame as Frame
    from optihost.ir.graph.frames import LoopVariable as LoopVariable
    from optihost.ir.graph.functions import Function as Function
    from optihost.ir.graph.graph import Graph as Graph
    from optihost.ir.graph.handles import Node as Node
    from optihost.ir.graph.handles import Value as Value
    from optihost.ir.graph.identities import origin as origin
    from optihost.ir.graph.identities import readers as readers
    from optihost.ir.graph.inlining import Inliner as Inliner
    from optihost.ir.graph.library import Library as Library
    from optihost.ir.graph.model_editor import ModelEditor as ModelEditor
    from optihost.ir.graph.model_editor import SignatureEditor as SignatureEditor
    from optihost.ir.graph.partition import Partition as Partition
    from optihost.ir.graph.regions import Region as Region
    from optihost.ir.graph.variables import Variable as Variable
    from optihost.measuring.profiling import profile as profile
    from optihost.measuring.profiling.results import Profile as Profile
    from optihost.measuring.profiling.results import Share as Share
    from optihost.measuring.tuning import tune as tune
    from optihost.ops.custom import CustomOp as CustomOp
    from optihost.ops.equations import Equation as Equation
    from optihost.ops.facts import Fact as Fact
    from optihost.ops.facts import Size as Size
    from optihost.ops.info import OpInfo as OpInfo
    from optihost.ops.info import op_info as op_info
    from optihost.ops.info import ops_with as ops_with
    from optihost.ops.signatures import Signature as Signature
    from optihost.ops.targets.preferences import Preference as Preference
    from optihost.ops.targets.profile import TargetProfile as TargetProfile
    from optihost.ops.traits import Trait as Trait
    from optihost.pipeline.item import Item as Item
    from optihost.pipeline.options import Options as Options
    from optihost.pipeline.reporting.report import PassRecord as PassRecord
    from optihost.pipeline.reporting.report import Report as Report
    from optihost.pipeline.reporting.rules import RuleRecord as RuleRecord
    from optihost.pipeline.reporting.tuning import Attempt as Attempt
    from optihost.pipeline.reporting.tuning import Tuning as Tuning
    from optihost.pipeline.workers.native import run_grappler as run_grappler
    from optihost.verification import Verification as Verification
    from optihost.verification import VerificationError as VerificationError
    from optihost.verification import verify as verify
    from optihost.warming import warmup as warmup

# Each name is imported on first use, so that `optihost --help` loads neither NumPy nor protobuf.
# The imports above, which only type checkers run, say where it lives.
with open(__file__, encoding="utf-8") as _source:
    _HOMES = {words[3]: words[1] for words in map(str.split, _source) if words[::2][:3] == ["from", "import", "as"]}
_SUBMODULES = ("composites", "kernels", "patterns", "shapes", "testing", "tf", "transform")

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES.keys() - _SUBMODULES)

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"optihost.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("optihost")
        if name not in _HOMES:
            raise AttributeError(f"module 'optihost' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
