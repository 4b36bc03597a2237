"""Worker processes, for code that may crash or hang, and what runs in them: native plugins and Grappler."""

from optihost.pipeline.workers.native import run_grappler as run_grappler

__all__ = ["run_grappler"]
