"""Run TensorFlow's own Grappler passes, in a worker process.

It needs TensorFlow, and runs only when named. Grappler keeps its own promises and not optihost's: it may regroup
arithmetic, and its result depends on TensorFlow's version. A crash in it is only this optimizer's failure.

Flags: --set grappler.passes=arithmetic
Before:
    x = Placeholder(dtype=float32)
    a = Neg(x)
    b = Neg(a)
    y = Tanh(b)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

import difflib
from dataclasses import dataclass
from typing import Any, Literal

import optihost
from optihost import Item, Preference

PASSES = (
    *("pruning", "function", "constfold", "shape", "arithmetic", "common_subgraph_elimination", "dependency", "loop"),
    *("remap", "layout", "memory", "debug_stripper", "pin_to_host", "scoped_allocator"),
    *("auto_mixed_precision", "auto_mixed_precision_cpu", "auto_mixed_precision_onednn_bfloat16"),
)


@dataclass(frozen=True)
class Options:
    passes: tuple[str, ...] = ()
    """Grappler's passes to run, in order. With none, those that it runs by default."""
    iterations: Literal[1, 2] = 2
    """How many times Grappler goes through them."""
    cpu_layout: Literal["keep", "nchw_to_nhwc", "nhwc_to_nchw"] = "keep"
    """The conversion that the `layout` pass makes in a graph without a GPU."""
    memory: Literal[
        "manual", "swapping_heuristics", "recomputation_heuristics", "scheduling_heuristics", "heuristics"
    ] = "manual"
    """How the `memory` pass chooses what to swap, recompute or reorder. "manual" follows the nodes' own hints."""

    def __post_init__(self) -> None:
        for name in self.passes:
            if name not in PASSES:
                near = [each for each in PASSES if name in each or each in name][:3]
                near = difflib.get_close_matches(name, PASSES) or near
                hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"It has: {', '.join(PASSES)}."
                raise ValueError(f"Grappler has no pass {name!r}. {hint}")


def optihost_optimize(graph_buf: bytes, item: Item, options: Options) -> bytes | None:
    config: dict[str, Any] = {
        "meta_optimizer_iterations": "ONE" if options.iterations == 1 else "TWO",
        "memory_optimization": options.memory.upper(),
    }
    if options.cpu_layout != "keep":
        config["cpu_layout_conversion"] = options.cpu_layout.upper()
    if not item.profile.wants(Preference.CPU_KERNELS) and not options.passes:
        config["remapping"] = "OFF"  # only TensorFlow reads the fused ops that it makes
    return optihost.run_grappler(graph_buf, item, options.passes, config)
