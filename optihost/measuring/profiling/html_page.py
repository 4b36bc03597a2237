"""A profile as one self-contained HTML page. The page draws only what is in view, so any size of graph stays usable.

page/dagre.min.js is release 3.1.5 of the npm package @dagrejs/dagre, unchanged. Its licence is beside it, and in each page.
"""

import base64
import hashlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optihost.errors import printable

if TYPE_CHECKING:
    from optihost.measuring.profiling.results import Profile

_TABLE_ROWS = 200


def page(profile: "Profile") -> str:
    def text(name: str) -> str:
        return Path(__file__).with_name("page").joinpath(name).read_text(encoding="utf-8")

    library = text("dagre.min.js.LEGAL.txt") + re.sub(r"//# sourceMappingURL=.*", "", text("dagre.min.js"))
    scripts = [library, text("scopes.js") + text("graph.js") + text("main.js")]
    allowed = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(each.encode()).digest()).decode()}'" for each in scripts
    )
    # Without "<", no name from a model can end the element that holds the data.
    data = json.dumps(list(map(_data, profile._both())), separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src {allowed}">
<title>optihost profile</title><style>{text("style.css")}</style></head><body>
{text("body.html")}<script type="application/json" id="data">{data}</script>
{"".join(f"<script>{each}</script>" for each in scripts)}
</body></html>
"""


def _data(profile: "Profile") -> dict[str, Any]:
    ops = {op: number for number, op in enumerate(dict.fromkeys(node.op for node in profile.nodes))}
    nodes = [
        [
            printable(node.name),
            ops[node.op],
            round(node.seconds or 0, 9),
            round(node.flops),
            round(node.bytes),
            node._inputs,
            printable(node.was),
        ]
        for node in profile.nodes
    ]
    tables = {
        name: [share._data(False) | {"name": printable(share.name)} for share in shares[:_TABLE_ROWS]]
        for name, shares in (("by_op", profile.by_op()), ("by_layer", profile.by_layer()))
    }
    tables["matches"] = [
        vars(each) | {"ops": list(map(printable, each.ops))} for each in profile._matches[:_TABLE_ROWS]
    ]
    return profile._summary() | tables | {"ops": list(map(printable, ops)), "nodes": nodes}
