"""optihost: a Grappler-style optimizer and plugin host for TensorFlow graphs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optihost import composites as composites
    from optihost.analysis.branches import Branches as Branches
    from optihost.analysis.closure import closure as closure
    from optihost.analysis.cost import Cost as Cost
    from optihost.analysis.cost import NodeCost as NodeCost
    from optihost.analysis.effects import Effect as Effect
    from optihost.analysis.effects import Effects as Effects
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
    from optihost.formats.attrs import FunctionRef as FunctionRef
    from optihost.formats.attrs import ShapeAttr as ShapeAttr
    from optihost.formats.dtypes import DType as DType
    from optihost.formats.protos import FunctionDef as FunctionDef
    from optihost.formats.protos import GraphDef as GraphDef
    from optihost.formats.tensors import Array as Array
    from optihost.formats.tensors import Tensor as Tensor
    from optihost.graph.builder import Builder as Builder
    from optihost.graph.calls import Call as Call
    from optihost.graph.calls import CallGraph as CallGraph
    from optihost.graph.calls import Family as Family
    from optihost.graph.functions import Function as Function
    from optihost.graph.graph import Graph as Graph
    from optihost.graph.handles import Node as Node
    from optihost.graph.handles import Value as Value
    from optihost.graph.inlining import Inliner as Inliner
    from optihost.graph.library import Library as Library
    from optihost.graph.partition import Partition as Partition
    from optihost.graph.regions import Region as Region
    from optihost.graph.variables import Variable as Variable
    from optihost.hooks import Alternative as Alternative
    from optihost.hooks import Optimizer as Optimizer
    from optihost.hooks import Phase as Phase
    from optihost.hooks import hookimpl as hookimpl
    from optihost.ops.custom import CustomOp as CustomOp
    from optihost.ops.facts import Fact as Fact
    from optihost.ops.facts import Size as Size
    from optihost.ops.info import OpInfo as OpInfo
    from optihost.ops.info import op_info as op_info
    from optihost.ops.info import ops_with as ops_with
    from optihost.ops.signatures import Signature as Signature
    from optihost.ops.traits import Trait as Trait
    from optihost.pipeline.item import Item as Item
    from optihost.pipeline.options import Options as Options
    from optihost.profiling import profile as profile
    from optihost.profiling.results import Profile as Profile
    from optihost.profiling.results import Share as Share
    from optihost.reporting.report import PassRecord as PassRecord
    from optihost.reporting.report import Report as Report
    from optihost.targets.preferences import Preference as Preference
    from optihost.targets.profile import TargetProfile as TargetProfile
    from optihost.tuning import tune as tune
    from optihost.tuning.record import Attempt as Attempt
    from optihost.tuning.record import Tuning as Tuning
    from optihost.verification import Verification as Verification
    from optihost.verification import VerificationError as VerificationError
    from optihost.verification import verify as verify
    from optihost.warming import warmup as warmup
    from optihost.workers.native import run_grappler as run_grappler

# Each name is imported on first use, so that `optihost --help` loads neither NumPy nor protobuf.
_EXPORTS = {
    "analysis.cost": ("Cost", "NodeCost"),
    "analysis.branches": ("Branches",),
    "analysis.closure": ("closure",),
    "analysis.effects": ("Effect", "Effects"),
    "api": ("Result", "optimize"),
    "errors": ("Cancelled", "EditError", "InputError", "OptihostError", "OptihostWarning", "OptimizerError"),
    "exporting": ("ExportCallback", "export"),
    "formats.attrs": ("FunctionRef", "ShapeAttr"),
    "formats.dtypes": ("DType",),
    "formats.protos": ("FunctionDef", "GraphDef"),
    "formats.tensors": ("Array", "Tensor"),
    "graph.builder": ("Builder",),
    "graph.calls": ("Call", "CallGraph", "Family"),
    "graph.functions": ("Function",),
    "graph.library": ("Library",),
    "graph.graph": ("Graph",),
    "graph.handles": ("Node", "Value"),
    "graph.inlining": ("Inliner",),
    "graph.partition": ("Partition",),
    "graph.regions": ("Region",),
    "graph.variables": ("Variable",),
    "hooks": ("Alternative", "Optimizer", "Phase", "hookimpl"),
    "ops.custom": ("CustomOp",),
    "ops.facts": ("Fact", "Size"),
    "ops.info": ("OpInfo", "op_info", "ops_with"),
    "ops.signatures": ("Signature",),
    "ops.traits": ("Trait",),
    "pipeline.item": ("Item",),
    "pipeline.options": ("Options",),
    "reporting.report": ("PassRecord", "Report"),
    "targets.preferences": ("Preference",),
    "targets.profile": ("TargetProfile",),
    "profiling": ("profile",),
    "profiling.results": ("Profile", "Share"),
    "tuning": ("tune",),
    "tuning.record": ("Attempt", "Tuning"),
    "warming": ("warmup",),
    "workers.native": ("run_grappler",),
    "verification": ("Verification", "VerificationError", "verify"),
}
_SUBMODULES = ("composites", "kernels", "patterns", "shapes", "testing", "tf", "transform")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"optihost.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("optihost")
        if name not in _HOMES:
            raise AttributeError(f"module 'optihost' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"optihost.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
