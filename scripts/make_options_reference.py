"""Writes the tables of options in docs/cli.md, from their declarations in optihost/pipeline/options.py."""

import re
from pathlib import Path

from optihost.cli.flags import describe
from optihost.pipeline.options import RECORDS, Declaration, Type, declarations, flag_of

PAGE = Path(__file__).parents[1] / "docs/cli.md"


def _row(name: str, declared: Declaration) -> str:
    value = "\\|".join(declared.choices) or declared.metavar
    flag = "" if declared.type is Type.PYTHON else f"`{flag_of(name)}{f' {value}' if value else ''}`"
    return f"| {flag} | `{name}` | {describe(name)} |"


def _table(record: type) -> str:
    rows = (_row(name, declared) for name, declared in declarations(record).items())
    return "\n".join([f"| {record.__doc__} | Key | |", "|---|---|---|", *rows])


def page() -> str:
    tables = "\n\n".join(map(_table, RECORDS))
    between_marks = r"(?s)(?<=<!-- generated -->\n\n).*(?=\n\n<!-- end of generated -->)"
    return re.sub(between_marks, lambda _: tables, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
