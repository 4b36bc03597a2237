"""Tools for plugin authors: dumps, diffs, bisection, reports and scaffolding."""
