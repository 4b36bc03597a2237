"""Read what the source says about a name, and set it as Markdown. An attribute's docstring stands under its assignment."""

import ast
import functools
import inspect
import itertools
import re
import sys
from types import ModuleType


@functools.cache
def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def _targets(statement: ast.stmt) -> list[str]:
    """The names that a statement defines. For `self.name = ...`, that is `name`."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Assign(targets=[ast.Tuple(elts=targets)]) | ast.Assign(targets=targets):
            return [ast.unparse(each).removeprefix("self.") for each in targets]
        case ast.AnnAssign(target=target):
            return [ast.unparse(target).removeprefix("self.")]
    return []


def _read(body: list[ast.stmt]) -> dict[str, str]:
    found: dict[str, str] = {}
    for statement, following in itertools.zip_longest(body, body[1:]):
        match statement, following:
            case ast.FunctionDef() | ast.ClassDef() as defined, _:
                text = ast.get_docstring(defined) or ""
            case _, ast.Expr(value=ast.Constant(value=str(written))):
                text = inspect.cleandoc(written)
            case _:
                text = ""
        for name in _targets(statement):
            found[name] = found.get(name) or text
    return found


def of_module(module: ModuleType) -> dict[str, str]:
    """The text for each name that a module defines, in the order of the source. It is empty where there is none."""
    return _read(_tree(module).body)


def of_members(kind: type) -> dict[str, str]:
    """The same for a class's public members, with those that its constructor sets and those of its bases in optihost."""
    found: dict[str, str] = {}
    for owner in reversed(kind.__mro__):
        if not str(owner.__module__).startswith("optihost"):
            continue
        for defined in _tree(sys.modules[owner.__module__]).body:
            if isinstance(defined, ast.ClassDef) and defined.name == owner.__name__:
                for method in defined.body:
                    if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                        found |= _read([each for each in method.body if isinstance(each, ast.Expr) or _sets_self(each)])
                found |= {name: text or found.get(name, "") for name, text in _read(defined.body).items()}
    return {name: text for name, text in found.items() if name.isidentifier() and not name.startswith("_")}


def _sets_self(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign) and ast.unparse(statement).startswith("self.")


def of_constants(module: ModuleType, group: str) -> dict[str, str]:
    """The comment beside each constant in the block of lines that starts with the comment `group`."""
    block = inspect.getsource(module).split(f"\n# {group}\n")[1].split("\n\n")[0]
    return {line.split()[0]: line.partition("  # ")[2] for line in block.splitlines()}


def as_markdown(text: str) -> str:
    """Docstrings are plain text, in which x*y*z is a product and not emphasis."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda found: found[1] or f"\\{found[2]}", text)


def table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
