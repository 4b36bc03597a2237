"""Lists the rules of the built-in optimizers that run without being named, from their sources."""

import re
from pathlib import Path

import optihost_optimizers
from optihost_optimizers.schedule import SCHEDULE

_NAMED = re.compile(r'(?:\brule=|\.rewrite\()"(\w+)"')
_DECORATED = re.compile(r"^@rule\(.*?^def (\w+)", re.MULTILINE | re.DOTALL)


def _runs_by_default(path):
    return any(each.default and each.module.endswith(f".{path.parent.name}.{path.stem}") for each in SCHEDULE)


def never_fired(fired):
    """`fired` holds names such as "prune.cut_at_feed". A shared module's rule may fire under any optimizer's name."""
    missing, bare = [], {name.partition(".")[2] for name in fired}
    for path in sorted(Path(optihost_optimizers.__file__).parent.glob("*/*.py")):
        is_shared, source = path.stem.startswith("_"), path.read_text()
        if is_shared or _runs_by_default(path):
            for rule in dict.fromkeys(_NAMED.findall(source) + _DECORATED.findall(source)):
                if not (rule in bare if is_shared else f"{path.stem}.{rule}" in fired):
                    missing.append(f"{path.stem}.{rule}")
    return missing
